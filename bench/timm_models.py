"""Converts timm's trained ResNet-18 and MobileNetV2 to Caffe's files. The weights come from Hugging Face's hub."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
from architectures import CLASSES, SIZE, Builder

# What the models expect of RGB values from 0 to 255.
MEAN = numpy.array([123.675, 116.28, 103.53], "f")
DEVIATION = numpy.array([58.395, 57.12, 57.375], "f")


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number: int, payload: bytes) -> bytes:
    return varint(number << 3 | 2) + varint(len(payload)) + payload


class Converter(Builder):
    """Its input is RGB from 0 to 255, less the mean. The deviation goes into the first filter."""

    def __init__(self, weights: dict[str, Any]) -> None:
        super().__init__()
        self.weights = weights
        self.caffemodel = b""

    def store(self, kind: str, *blobs: Any) -> None:
        """For the latest layer of this kind."""
        index = max(at for at, layer in enumerate(self.layers) if f'type: "{kind}"' in layer)
        stored = (field(5, blob.astype("<f4").tobytes()) + field(7, field(1, b"".join(map(varint, blob.shape)))) for blob in blobs)
        self.caffemodel += field(100, field(1, f"{kind.lower()}{index + 1}".encode()) + b"".join(field(7, blob) for blob in stored))

    def unit(self, x: str, conv: str, norm: str, stride: int = 1) -> str:
        filters = self.weights[f"{conv}.weight"] / (DEVIATION[:, None, None] if x == "data" else 1)
        x = self.conv_norm(x, len(filters), filters.shape[2], stride, self.channels[x] // filters.shape[1])
        self.store("Convolution", filters)
        self.store("BatchNorm", self.weights[f"{norm}.running_mean"], self.weights[f"{norm}.running_var"], numpy.ones(1))
        self.store("Scale", self.weights[f"{norm}.weight"], self.weights[f"{norm}.bias"])
        return x

    def relu6(self, x: str) -> str:
        return self.layer("ReLU6", [x], in_place=True)

    def scores(self, x: str, name: str) -> None:
        self.dense(self.mean(x), CLASSES)
        self.store("InnerProduct", self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])


def resnet18(net: Converter) -> None:
    x = net.relu(net.unit("data", "conv1", "bn1", 2))
    x = net.layer("Pooling", [x], "pooling_param { pool: MAX kernel_size: 3 stride: 2 pad: 1 round_mode: FLOOR }")
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        shrinks = f"{block}.downsample.0.weight" in net.weights
        shortcut = net.unit(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
        x = net.relu(net.unit(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1))
        x = net.relu(net.add(shortcut, net.unit(x, f"{block}.conv2", f"{block}.bn2")))
    net.scores(x, "fc")


def mobilenet_v2(net: Converter) -> None:
    x = net.relu6(net.unit("data", "conv_stem", "bn1", 2))
    x = net.unit(net.relu6(net.unit(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1")), "blocks.0.0.conv_pw", "blocks.0.0.bn2")
    for stage, (depth, stride) in enumerate([(2, 2), (3, 2), (4, 2), (3, 1), (3, 2), (1, 1)], 1):
        for index in range(depth):
            block = f"blocks.{stage}.{index}"
            y = net.relu6(net.unit(x, f"{block}.conv_pw", f"{block}.bn1"))
            y = net.relu6(net.unit(y, f"{block}.conv_dw", f"{block}.bn2", 1 if index else stride))
            y = net.unit(y, f"{block}.conv_pwl", f"{block}.bn3")
            x = net.add(x, y) if index else y
    net.scores(net.relu6(net.unit(x, "conv_head", "bn2")), "classifier")


MODELS: dict[str, Callable[[Converter], None]] = {"resnet18.a1_in1k": resnet18, "mobilenetv2_100.ra_in1k": mobilenet_v2}


def write(name: str, definition: Path, weights: Path) -> None:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    net = Converter(load_file(hf_hub_download(f"timm/{name}", "model.safetensors")))
    MODELS[name](net)
    shape = f"shape {{ dim: 1 dim: 3 dim: {SIZE} dim: {SIZE} }}"
    definition.write_text("\n".join([f'layer {{ name: "data" type: "Input" top: "data" input_param {{ {shape} }} }}', *net.layers]))
    weights.write_bytes(net.caffemodel)
