"""The least work of a training pass, from a net's definition. `python3 bench/floors.py` prints it at the GPU's batches.

Only Convolution, Deconvolution and InnerProduct count: every other layer could run within one of them. Each makes three
products: forward, the input's gradient and the weights' gradient.

Arithmetic: three times the forward multiply-adds, of two operations each.
Bytes: in each product, arrays the size of the input, of the output and of the weights cross memory once each. The net's
own input needs no gradient, so its readers make two such crossings. A cache that holds whole arrays can beat this floor.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import definitions
from report import heading, row

# The channels and the side of one square image.
Shape = tuple[int, int]


@dataclass(frozen=True)
class Floors:
    gflop: float
    gb: float


@dataclass(frozen=True)
class Product:
    """A layer's sizes for one image."""

    inputs: int
    outputs: int
    weights: int
    multiply_adds: int
    reads_data: bool


def setting(layer: str, name: str, default: int = 0) -> int:
    found = re.search(rf"\b{name}: (\d+)", layer)
    return int(found[1]) if found else default


def top_shape(kind: str, layer: str, bottoms: list[Shape]) -> Shape:
    channels, side = bottoms[0]
    filters, kernel = setting(layer, "num_output"), setting(layer, "kernel_size")
    stride, pad = setting(layer, "stride", 1), setting(layer, "pad")
    if kind == "Convolution":
        return filters, (side + 2 * pad - kernel) // stride + 1
    if kind == "Deconvolution":
        return filters, (side - 1) * stride + kernel - 2 * pad
    if kind == "InnerProduct":
        return filters, 1
    if kind == "Pooling":
        return channels, 1 if "global_pooling: true" in layer else math.ceil((side + 2 * pad - kernel) / stride) + 1
    if kind == "Concat":
        return sum(channels for channels, _ in bottoms), side
    return channels, side


def products(name: str) -> Iterator[Product]:
    _, first, *layers = definitions.lines(name, 1)
    _, channels, side, *_ = map(int, re.findall(r"dim: (\d+)", first))
    shapes = {"data": (channels, side), "label": (1, 1)}
    for layer in layers:
        kind, top = (re.findall(rf'\b{field}: "(.*?)"', layer)[0] for field in ("type", "top"))
        bottoms = re.findall(r'\bbottom: "(.*?)"', layer)
        channels, side = shapes[bottoms[0]]
        filters, top_side = shapes[top] = top_shape(kind, layer, [shapes[bottom] for bottom in bottoms])
        if kind in ("Convolution", "Deconvolution", "InnerProduct"):
            weights = channels * filters * setting(layer, "kernel_size", side) ** 2 // setting(layer, "group", 1)
            positions = (side if kind == "Deconvolution" else top_side) ** 2
            yield Product(channels * side**2, filters * top_side**2, weights, weights * positions, bottoms == ["data"])


def training(name: str, batch: int, element_bytes: int = 4) -> Floors:
    layers = list(products(name))
    operations = 3 * 2 * batch * sum(layer.multiply_adds for layer in layers)
    elements = sum((2 if layer.reads_data else 3) * (batch * (layer.inputs + layer.outputs) + layer.weights) for layer in layers)
    return Floors(operations / 1e9, elements * element_bytes / 1e9)


def main() -> None:
    heading("Training (batch)", "GFLOP", "GB, at 4 bytes")
    for name, batches in (definitions.TRAINING | definitions.FAMILY_NETS).items():
        floors = training(name, batches["gpu"])
        row(f"{name} ({batches['gpu']})", floors.gflop, floors.gb)


if __name__ == "__main__":
    main()
