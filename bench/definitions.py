"""The nets in `nets/` and in architectures.py, at any batch size.

Each has a layer on each line. The first is an Input layer with `data` and `label`, and the last is the loss.
"""

from __future__ import annotations

import re
from pathlib import Path

import architectures

# The batch of each net, by device.
TRAINING = {
    "lenet": {"gpu": 64, "cpu": 64},
    "cifar10_quick": {"gpu": 100, "cpu": 100},
    "alexnet": {"gpu": 256, "cpu": 16},
    "googlenet": {"gpu": 128, "cpu": 8},
    "resnet50": {"gpu": 64, "cpu": 8},
}
INFERENCE = dict.fromkeys(["googlenet", "resnet50", "mobilenet"], {"gpu": 64, "cpu": 1})

# Two nets of each kind of architecture, and their batches in training.
FAMILIES = {
    "plain": {"vgg16": {"gpu": 64, "cpu": 4}, "vgg11_bn": {"gpu": 64, "cpu": 4}},
    "residual": {"resnet18": {"gpu": 128, "cpu": 8}, "resnet50": TRAINING["resnet50"]},
    "grouped": {"resnext50": {"gpu": 64, "cpu": 8}, "regnetx_800mf": {"gpu": 128, "cpu": 8}},
    "depthwise": {"mobilenet": {"gpu": 128, "cpu": 8}, "mobilenet_v2": {"gpu": 128, "cpu": 8}},
    "concat": {"densenet121": {"gpu": 64, "cpu": 8}, "squeezenet": {"gpu": 128, "cpu": 8}},
    "encoder-decoder": {"unet": {"gpu": 32, "cpu": 4}, "linknet": {"gpu": 64, "cpu": 4}},
}
FAMILY_NETS = {name: batches for family in FAMILIES.values() for name, batches in family.items()}

# GoogLeNet's auxiliary classifiers, which only training has.
AUXILIARY = ('layer { name: "loss1/', 'layer { name: "loss2/')


def lines(name: str, batch: int, inference: bool = False) -> list[str]:
    file = Path(__file__).parent / "nets" / f"{name}.prototxt"
    text = architectures.text(name) if name in architectures.NETS else file.read_text()
    text = re.sub(r"shape \{ dim: \d+", f"shape {{ dim: {batch}", text)
    return [line for line in text.splitlines() if not (inference and line.startswith(AUXILIARY))]


def classifier(name: str, shape: list[int]) -> str:
    """A net for inference on an input of this shape, without its loss."""
    layers = lines(name, shape[0], inference=True)[:-1]
    dims = " ".join(f"dim: {size}" for size in shape)
    layers[1] = f'layer {{ name: "data" type: "Input" top: "data" input_param {{ shape {{ {dims} }} }} }}'
    return "\n".join(layers) + "\n"


def write(folder: Path, name: str, batch: int, inference: bool = False) -> Path:
    path = folder / f"{'inference' if inference else 'training'}-{batch}" / f"{name}.prototxt"
    # A peer may be reading it.
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        text = "\n".join(lines(name, batch, inference)) + "\n"
        # In inference an untrained BatchNorm normalises nothing, and msra's gain makes residual sums outgrow fp16.
        path.write_text(text.replace('type: "msra"', 'type: "xavier"') if inference else text)
    return path
