"""Writes the benchmark nets as prototxt: `python3 nets.py FOLDER`.

Each takes `data` and `label` from an Input layer and ends in its loss.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

XAVIER = 'type: "xavier"'
MSRA = 'type: "msra"'
FASTER_BIAS = "param { lr_mult: 1 } param { lr_mult: 2 }"
UNDECAYED_BIAS = "param { lr_mult: 1 decay_mult: 1 } param { lr_mult: 2 decay_mult: 0 }"


def gaussian(std: float) -> str:
    return f'type: "gaussian" std: {std}'


class Builder:
    """Appends layers. Each reads `top`, the latest blob, which a branch sets back."""

    def __init__(self, name: str, shape: list[int], rates: str) -> None:
        self.rates = rates
        self.top = "data"
        dims = " ".join(f"dim: {length}" for length in shape)
        shapes = f"input_param {{ shape {{ {dims} }} shape {{ dim: {shape[0]} }} }}"
        self.lines = [f'name: "{name}"', f'layer {{ name: "data" type: "Input" top: "data" top: "label" {shapes} }}']

    def layer(self, name: str, kind: str, body: str = "", bottoms: list[str] | None = None, top: str = "") -> str:
        inputs = " ".join(f'bottom: "{bottom}"' for bottom in bottoms or [self.top])
        self.top = top or name
        self.lines.append(f'layer {{ name: "{name}" type: "{kind}" {inputs} top: "{self.top}" {body} }}')
        return self.top

    def in_place(self, name: str, kind: str, body: str = "") -> str:
        return self.layer(name, kind, body, top=self.top)

    def conv(
        self, name: str, outputs: int, size: int, filler: str,
        stride: int = 1, pad: int = 0, group: int = 1, bias: float | None = 0,
    ) -> str:  # fmt: skip
        """`bias` is the bias's first value, or None for no bias."""
        geometry = f"num_output: {outputs} kernel_size: {size} stride: {stride} pad: {pad} group: {group}"
        biases = "bias_term: false" if bias is None else f"bias_filler {{ value: {bias} }}"
        rates = "" if bias is None else self.rates
        return self.layer(name, "Convolution", f"{rates} convolution_param {{ {geometry} weight_filler {{ {filler} }} {biases} }}")

    def dense(self, name: str, outputs: int, filler: str, bias: float = 0) -> str:
        body = f"num_output: {outputs} weight_filler {{ {filler} }} bias_filler {{ value: {bias} }}"
        return self.layer(name, "InnerProduct", f"{self.rates} inner_product_param {{ {body} }}")

    def pool(self, name: str, method: str, size: int, stride: int, pad: int = 0) -> str:
        return self.layer(name, "Pooling", f"pooling_param {{ pool: {method} kernel_size: {size} stride: {stride} pad: {pad} }}")

    def relu(self, name: str) -> str:
        return self.in_place(name, "ReLU")

    def lrn(self, name: str) -> str:
        return self.layer(name, "LRN", "lrn_param { local_size: 5 alpha: 0.0001 beta: 0.75 }")

    def dropout(self, name: str, ratio: float) -> str:
        return self.in_place(name, "Dropout", f"dropout_param {{ dropout_ratio: {ratio} }}")

    def loss(self, name: str = "loss", top: str = "", weight: float = 1) -> Builder:
        self.layer(name, "SoftmaxWithLoss", f"loss_weight: {weight}", [self.top, "label"], top)
        return self


def lenet(batch: int) -> Builder:
    net = Builder("LeNet", [batch, 1, 28, 28], FASTER_BIAS)
    for stage, outputs in ((1, 20), (2, 50)):
        net.conv(f"conv{stage}", outputs, 5, XAVIER)
        net.pool(f"pool{stage}", "MAX", 2, 2)
    net.dense("ip1", 500, XAVIER)
    net.relu("relu1")
    net.dense("ip2", 10, XAVIER)
    return net.loss()


def cifar10_quick(batch: int) -> Builder:
    net = Builder("CIFAR10_quick", [batch, 3, 32, 32], FASTER_BIAS)
    net.conv("conv1", 32, 5, gaussian(0.0001), pad=2)
    net.pool("pool1", "MAX", 3, 2)
    net.relu("relu1")
    for stage, outputs in ((2, 32), (3, 64)):
        net.conv(f"conv{stage}", outputs, 5, gaussian(0.01), pad=2)
        net.relu(f"relu{stage}")
        net.pool(f"pool{stage}", "AVE", 3, 2)
    net.dense("ip1", 64, gaussian(0.1))
    net.dense("ip2", 10, gaussian(0.1))
    return net.loss()


def alexnet(batch: int) -> Builder:
    net = Builder("AlexNet", [batch, 3, 227, 227], UNDECAYED_BIAS)
    # outputs, size, stride, pad, group
    stages = [(96, 11, 4, 0, 1), (256, 5, 1, 2, 2), (384, 3, 1, 1, 1), (384, 3, 1, 1, 2), (256, 3, 1, 1, 2)]
    for stage, (outputs, size, stride, pad, group) in enumerate(stages, 1):
        net.conv(f"conv{stage}", outputs, size, gaussian(0.01), stride, pad, group, 0 if stage in (1, 3) else 0.1)
        net.relu(f"relu{stage}")
        if stage in (1, 2):
            net.lrn(f"norm{stage}")
        if stage in (1, 2, 5):
            net.pool(f"pool{stage}", "MAX", 3, 2)
    for stage in (6, 7):
        net.dense(f"fc{stage}", 4096, gaussian(0.005), 0.1)
        net.relu(f"relu{stage}")
        net.dropout(f"drop{stage}", 0.5)
    net.dense("fc8", 1000, gaussian(0.01))
    return net.loss()


# The outputs of 1x1, 3x3_reduce, 3x3, 5x5_reduce, 5x5 and pool_proj.
INCEPTIONS = {
    "3a": (64, 96, 128, 16, 32, 32),
    "3b": (128, 128, 192, 32, 96, 64),
    "4a": (192, 96, 208, 16, 48, 64),
    "4b": (160, 112, 224, 24, 64, 64),
    "4c": (128, 128, 256, 24, 64, 64),
    "4d": (112, 144, 288, 32, 64, 64),
    "4e": (256, 160, 320, 32, 128, 128),
    "5a": (256, 160, 320, 32, 128, 128),
    "5b": (384, 192, 384, 48, 128, 128),
}


def googlenet(batch: int, side_losses: bool = True) -> Builder:
    net = Builder("GoogleNet", [batch, 3, 224, 224], UNDECAYED_BIAS)

    def unit(scope: str, name: str, outputs: int, size: int) -> str:
        net.conv(f"{scope}/{name}", outputs, size, XAVIER, pad=size // 2, bias=0.2)
        return net.relu(f"{scope}/relu_{name}")

    def inception(scope: str, widths: tuple[int, ...]) -> None:
        source = net.top
        branches = [unit(scope, "1x1", widths[0], 1)]
        for size, reduced, outputs in ((3, widths[1], widths[2]), (5, widths[3], widths[4])):
            net.top = source
            unit(scope, f"{size}x{size}_reduce", reduced, 1)
            branches.append(unit(scope, f"{size}x{size}", outputs, size))
        net.top = source
        net.pool(f"{scope}/pool", "MAX", 3, 1, 1)
        branches.append(unit(scope, "pool_proj", widths[5], 1))
        net.layer(f"{scope}/output", "Concat", bottoms=branches)

    def side_loss(scope: str) -> None:
        trunk = net.top
        net.pool(f"{scope}/ave_pool", "AVE", 5, 3)
        unit(scope, "conv", 128, 1)
        net.dense(f"{scope}/fc", 1024, XAVIER, 0.2)
        net.relu(f"{scope}/relu_fc")
        net.dropout(f"{scope}/drop_fc", 0.7)
        net.dense(f"{scope}/classifier", 1000, XAVIER)
        net.loss(f"{scope}/loss", f"{scope}/{scope}", 0.3)
        net.top = trunk

    net.conv("conv1/7x7_s2", 64, 7, XAVIER, stride=2, pad=3, bias=0.2)
    net.relu("conv1/relu_7x7")
    net.pool("pool1/3x3_s2", "MAX", 3, 2)
    net.lrn("pool1/norm1")
    unit("conv2", "3x3_reduce", 64, 1)
    unit("conv2", "3x3", 192, 3)
    net.lrn("conv2/norm2")
    for module, widths in INCEPTIONS.items():
        if module.endswith("a"):
            net.pool(f"pool{int(module[0]) - 1}/3x3_s2", "MAX", 3, 2)
        inception(f"inception_{module}", widths)
        if side_losses and module in ("4a", "4d"):
            side_loss("loss1" if module == "4a" else "loss2")
    net.pool("pool5/7x7_s1", "AVE", 7, 1)
    net.dropout("pool5/drop_7x7_s1", 0.4)
    net.dense("loss3/classifier", 1000, XAVIER)
    return net.loss("loss3/loss3")


def resnet50(batch: int) -> Builder:
    net = Builder("resnet50", [batch, 3, 224, 224], UNDECAYED_BIAS)

    def normalise(suffix: str) -> str:
        net.in_place(f"bn{suffix}", "BatchNorm")
        return net.in_place(f"scale{suffix}", "Scale", "scale_param { bias_term: true }")

    def unit(suffix: str, outputs: int, size: int, stride: int = 1) -> str:
        net.conv(f"res{suffix}", outputs, size, MSRA, stride, size // 2, bias=None)
        return normalise(suffix)

    def bottleneck(block: str, width: int, stride: int) -> None:
        source = net.top
        shortcut = unit(f"{block}_branch1", 4 * width, 1, stride) if block.endswith("a") else source
        net.top = source
        net.relu(unit(f"{block}_branch2a", width, 1, stride) + "_relu")
        net.relu(unit(f"{block}_branch2b", width, 3) + "_relu")
        residual = unit(f"{block}_branch2c", 4 * width, 1)
        net.relu(net.layer(f"res{block}", "Eltwise", bottoms=[shortcut, residual]) + "_relu")

    net.conv("conv1", 64, 7, MSRA, stride=2, pad=3)
    normalise("_conv1")
    net.relu("conv1_relu")
    net.pool("pool1", "MAX", 3, 2)
    for stage, width, letters in ((2, 64, "abc"), (3, 128, "abcd"), (4, 256, "abcdef"), (5, 512, "abc")):
        for letter in letters:
            bottleneck(f"{stage}{letter}", width, 2 if letter == "a" and stage > 2 else 1)
    net.layer("pool5", "Pooling", "pooling_param { pool: AVE global_pooling: true }")
    net.dense("fc1000", 1000, XAVIER)
    return net.loss()


def mobilenet(batch: int) -> Builder:
    net = Builder("MobileNet", [batch, 3, 224, 224], UNDECAYED_BIAS)

    def unit(name: str, outputs: int, size: int, stride: int = 1, group: int = 1) -> None:
        net.conv(name, outputs, size, MSRA, stride, size // 2, group, bias=None)
        net.in_place(f"{name}/bn", "BatchNorm")
        net.in_place(f"{name}/scale", "Scale", "scale_param { bias_term: true }")
        net.relu(f"{name}/relu")

    widths = [32, 64, 128, 128, 256, 256, *[512] * 6, 1024, 1024]
    unit("conv0", widths[0], 3, 2)
    for block, (inputs, outputs) in enumerate(itertools.pairwise(widths), 1):
        unit(f"conv{block}/dw", inputs, 3, 2 if block > 1 and outputs > inputs else 1, inputs)
        unit(f"conv{block}/sep", outputs, 1)
    net.layer("pool", "Pooling", "pooling_param { pool: AVE global_pooling: true }")
    net.dense("fc", 1000, XAVIER)
    return net.loss()


@dataclass(frozen=True)
class Benchmark:
    build: Callable[[int], Builder]
    gpu_batch: int
    cpu_batch: int


NETS = {
    "lenet": Benchmark(lenet, 64, 64),
    "cifar10_quick": Benchmark(cifar10_quick, 100, 100),
    "alexnet": Benchmark(alexnet, 256, 16),
    "googlenet": Benchmark(googlenet, 128, 8),
    "resnet50": Benchmark(resnet50, 64, 8),
}

INFERENCE_NETS = {
    "googlenet": Benchmark(lambda batch: googlenet(batch, side_losses=False), 64, 1),
    "resnet50": Benchmark(resnet50, 64, 1),
    "mobilenet": Benchmark(mobilenet, 64, 1),
}


def write(name: str, benchmark: Benchmark, batch: int, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}.prototxt"
    path.write_text("\n".join(benchmark.build(batch).lines) + "\n")
    return path


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for net_name, net_benchmark in NETS.items():
        write(net_name, net_benchmark, net_benchmark.gpu_batch, Path(sys.argv[1]))
