"""Measures how many digits the planner's rewrites lose beside PyTorch, on inputs that make sums cancel.

Each block runs in Ferrocaffe and in PyTorch in one precision. Both are compared with PyTorch in f64.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import h5py
import torch
import torch.nn.functional as F
from torch import Tensor

Blobs = dict[str, Tensor]
Weights = dict[str, list[Tensor]]

# An update this small changes no weight, and leaves the gradient times a power of two in the diff.
RATE = 2.0**-60
# A GPU runs its autotuned kernels from the second pass on.
PASSES = 3
EPS = 1e-5


@dataclass
class Block:
    """A few layers, written for both sides at once. Their last top is `y`."""

    name: str
    channels: int
    side: int
    trains: bool = True
    text: str = ""
    steps: list[Callable[[Blobs, Weights], None]] = field(default_factory=list)
    weights: Weights = field(default_factory=dict)

    def _add(self, kind: str, bottoms: str, top: str, settings: str, compute: Callable[..., Tensor]) -> str:
        name = f"{kind.lower()}{len(self.steps)}"
        listed = "".join(f'bottom: "{bottom}" ' for bottom in bottoms.split())
        self.text += f'layer {{ name: "{name}" type: "{kind}" {listed}top: "{top}" {settings} }}\n'

        def step(blobs: Blobs, weights: Weights) -> None:
            blobs[top] = compute(*(blobs[bottom] for bottom in bottoms.split()), *weights.get(name, []))

        self.steps.append(step)
        return name

    def convolve(self, bottom: str, top: str, shape: tuple[int, int, int], stride: int = 1, bias: bool = True) -> Block:
        """`shape` is filters, channels and kernel size. With one channel it is depthwise.

        Each filter has zero mean, so what channels share cancels.
        """
        filters, channels, size = shape
        groups = filters if channels == 1 else 1
        settings = f"num_output: {filters} kernel_size: {size} stride: {stride} pad: {size // 2} bias_term: {bias}"
        name = self._add(
            "Convolution", bottom, top, f"convolution_param {{ {settings} group: {groups} }}",
            lambda x, *own: F.conv2d(x, own[0], own[1] if bias else None, stride, size // 2, groups=groups),
        )  # fmt: skip
        values = torch.randn(filters, channels, size, size) / (channels * size * size) ** 0.5
        self.weights[name] = [values - values.mean((1, 2, 3), keepdim=True)] + [torch.randn(filters)] * bias
        return self

    def normalise(self, blob: str, channels: int) -> Block:
        def batch_norm(x: Tensor, mean: Tensor, variance: Tensor, _: Tensor) -> Tensor:
            return F.batch_norm(x, mean, variance, training=self.trains, momentum=1.0, eps=EPS)

        name = self._add("BatchNorm", blob, blob, "batch_norm_param { moving_average_fraction: 0 }", batch_norm)
        self.weights[name] = [torch.randn(channels), torch.rand(channels) + 0.01, torch.ones(1)]
        name = self._add(
            "Scale", blob, blob, "scale_param { bias_term: true }",
            lambda x, factor, offset: x * factor[:, None, None] + offset[:, None, None],
        )  # fmt: skip
        self.weights[name] = [torch.ones(channels), torch.zeros(channels)]
        return self

    def relu(self, blob: str) -> Block:
        self._add("ReLU", blob, blob, "", F.relu)
        return self

    def lrn(self, bottom: str, top: str) -> Block:
        self._add("LRN", bottom, top, "lrn_param { alpha: 1e-4 }", lambda x: F.local_response_norm(x, 5, 1e-4))
        return self

    def pool(self, bottom: str, top: str, method: str, size: int, stride: int) -> Block:
        pool = F.avg_pool2d if method == "AVE" else F.max_pool2d
        settings = f"pooling_param {{ pool: {method} kernel_size: {size} stride: {stride} }}"
        self._add("Pooling", bottom, top, settings, lambda x: pool(x, size, stride, ceil_mode=True))
        return self

    def concat(self, bottoms: str, top: str) -> Block:
        self._add("Concat", bottoms, top, "", lambda *parts: torch.cat(parts, 1))
        return self


def blocks() -> list[Block]:
    def widening(name: str, trains: bool) -> Block:
        return Block(name, 64, 56, trains).convolve("x", "a", (256, 64, 1), bias=False).normalise("a", 256)

    def followed_by(name: str, shape: tuple[int, int, int]) -> Block:
        first = Block(f"1x1, BatchNorm, ReLU, {name}", 64, 28).convolve("x", "a", (64, 64, 1), bias=False)
        return first.normalise("a", 64).relu("a").convolve("a", "y", shape)

    inception = Block("1x1 siblings, one strided", 64, 28).convolve("x", "a", (64, 64, 1))
    inception.convolve("a", "b", (32, 64, 1)).convolve("a", "c", (18, 64, 1)).concat("b c", "d")
    stem = Block("7x7 stem, LRN, pooling", 3, 112).convolve("x", "a", (64, 3, 7), stride=2)
    return [
        widening("1x1, BatchNorm, ReLU, pooling", True).relu("a").pool("a", "y", "AVE", 4, 4),
        widening("1x1, BatchNorm, pooling", True).pool("a", "y", "AVE", 4, 4),
        followed_by("3x3", (64, 64, 3)),
        followed_by("depthwise", (64, 1, 3)),
        widening("1x1, folded BatchNorm", False).relu("a").pool("a", "y", "AVE", 4, 4),
        inception.convolve("d", "y", (32, 50, 1), stride=2),
        stem.lrn("a", "b").pool("b", "y", "MAX", 3, 2),
        Block("two 3x3", 64, 28).convolve("x", "a", (64, 64, 3)).convolve("a", "y", (64, 64, 3)),
        Block("one 3x3", 64, 28, trains=False).convolve("x", "y", (64, 64, 3), bias=False),
        Block("one 5x5", 32, 28, trains=False).convolve("x", "y", (64, 32, 5), bias=False),
    ]


def inputs(batch: int, channels: int, side: int) -> Blobs:
    noise = torch.randn(batch, channels, side, side)
    shared = torch.randn(batch, 1, side, side).relu()
    outlier = noise.clone()
    outlier[0] += 30 * torch.randn(channels, 1, 1)
    return {
        "random": noise,
        **{f"correlated {spread}": shared + spread * torch.rand_like(noise) for spread in (1, 0.3, 0.1)},
        "offset": noise + 100 * torch.rand(channels, 1, 1),
        "scaled": noise * torch.logspace(-3, 3, channels)[:, None, None],
        "outlier": outlier,
    }


def measured(block: Block, gradients: Weights, weights: Weights) -> Blobs:
    first = next(iter(block.weights))
    results = dict(zip(("wgrad", "bias gradient"), gradients[first]))
    variances = [own[1] for name, own in weights.items() if name.startswith("batchnorm")]
    return results | dict(zip(["variance"], variances))


def in_torch(block: Block, x: Tensor, target: Tensor | None, device: str, precision: str) -> Blobs:
    torch.backends.cudnn.allow_tf32 = precision == "tf32"
    dtype = torch.float64 if precision == "fp64" else torch.float32
    weights = {name: [blob.to(device, dtype, copy=True) for blob in own] for name, own in block.weights.items()}
    first = next(iter(weights))
    learned = [blob.requires_grad_() for blob in weights[first]]
    blobs = {"x": x.to(device, dtype, memory_format=torch.channels_last)}
    with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
        for step in block.steps:
            step(blobs, weights)
    if target is None:
        return {"output": blobs["y"].detach()}
    loss = (blobs["y"] - target.to(device, dtype)).square().sum() / (2 * len(x))
    return measured(block, {first: list(torch.autograd.grad(loss, learned))}, weights)


def in_ferrocaffe(block: Block, x: Tensor, target: Tensor, device: str, precision: str) -> Blobs:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def run(*arguments: str) -> None:
            command = ["ferrocaffe", *arguments, "-weights", "start.h5", *(["-gpu", "0"] if device == "cuda" else [])]
            environment = {**os.environ, "FERROCAFFE_PRECISION": precision, "GLOG_minloglevel": "2"}
            subprocess.run(command, cwd=folder, env=environment, check=True)

        with h5py.File(folder / "data.h5", "w") as file:
            file["x"], file["target"] = x.numpy(), target.numpy()
        with h5py.File(folder / "start.h5", "w") as file:
            for layer, own in block.weights.items():
                for index, blob in enumerate(own):
                    file[f"data/{layer}/{index}"] = blob.numpy()
        (folder / "list.txt").write_text("data.h5\n")
        source = f'hdf5_data_param {{ source: "list.txt" batch_size: {len(x)} }}'
        text = f'layer {{ name: "data" type: "HDF5Data" top: "x" top: "target" {source} }}\n{block.text}'
        end = 'layer { name: "end" bottom: "y" bottom: "target" '
        if not block.trains:
            (folder / "net.prototxt").write_text(text + end + 'type: "HDF5Output" hdf5_output_param { file_name: "y.h5" } }')
            run("test", "-model", "net.prototxt", "-iterations", str(PASSES))
            with h5py.File(folder / "y.h5") as file:
                return {"output": torch.from_numpy(file["data"][-len(x) :])}
        (folder / "net.prototxt").write_text(text + end + 'type: "EuclideanLoss" top: "loss" }')
        (folder / "solver.prototxt").write_text(
            f'net: "net.prototxt" base_lr: {RATE} lr_policy: "fixed" max_iter: {PASSES} solver_mode: CPU '
            'snapshot_prefix: "end" snapshot_format: HDF5 snapshot_diff: true'
        )
        run("train", "-solver", "solver.prototxt")
        with h5py.File(folder / f"end_iter_{PASSES}.caffemodel.h5") as file:
            diffs, data = (
                {layer: [torch.from_numpy(file[f"{part}/{layer}/{i}"][()]) * factor for i in range(len(own))]
                 for layer, own in block.weights.items()}
                for part, factor in (("diff", 1 / RATE), ("data", 1))
            )  # fmt: skip
        return measured(block, diffs, data)


def error(actual: Tensor, exact: Tensor) -> float:
    return float((actual.to(exact) - exact).norm() / exact.norm())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="gpu" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precision", choices=["fp32", "tf32", "bf16"], help="tf32 on a GPU, fp32 on the CPU")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--blocks", nargs="*", type=int, help="their numbers, from 1; by default all")
    options = parser.parse_args()
    device = "cuda" if options.device == "gpu" else "cpu"
    precision = options.precision or ("tf32" if device == "cuda" else "fp32")
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(1)

    print(f"| Block, in {precision} | Input | Result | Ferrocaffe's error | PyTorch's | Ratio |\n|---|---|---|---|---|---|")
    for number, block in enumerate(blocks(), 1):
        if options.blocks and number not in options.blocks:
            continue
        torch.manual_seed(number)
        for kind, x in inputs(options.batch, block.channels, block.side).items():
            target = torch.randn(len(x), *in_torch(block, x[:2], None, device, "fp32")["output"].shape[1:])
            exact, peer = (in_torch(block, x, target if block.trains else None, device, at) for at in ("fp64", precision))
            for what, values in in_ferrocaffe(block, x, target, device, precision).items():
                own, peers = error(values, exact[what]), error(peer[what], exact[what])
                print(f"| {block.name} | {kind} | {what} | {own:.1e} | {peers:.1e} | {own / peers:.2f} |", flush=True)


if __name__ == "__main__":
    main()
