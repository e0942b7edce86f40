"""Times PyTorch's forward pass in evaluation mode, as bench_torch.py times training; it takes the same flags.

compiled is PyTorch at its best: the weights are cast once and frozen, which folds BatchNorm into them. Its input arrives
as Ferrocaffe's does, in f32 and NCHW, and is converted within the pass.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import bench_torch
import torch
import torch._inductor.config
from bench_torch import DEVICE, LAYOUTS, autocast, element_type, finish, median_ms, random_batch
from prototxt_torch import Net


def measure(path: Path, mode: str, precision: str, layout: str, batch: int | None) -> dict[str, object]:
    frozen = torch._inductor.config.freezing = mode == "compiled"
    kind = element_type(precision) if frozen else torch.float32
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision != "fp32"
    net = Net(path).to(kind, memory_format=LAYOUTS[layout]).to(DEVICE).eval()
    data, label = random_batch(net, batch, "nchw" if frozen else layout)

    def converting() -> torch.Tensor:
        return net(data.to(kind, memory_format=LAYOUTS[layout]), label)

    def eager() -> torch.Tensor:
        with autocast(precision):
            return net(data, label)

    step: Callable[[], object] = torch.compile(converting, dynamic=False) if frozen else eager
    median_ms(step, 0)
    result: dict[str, object] = {"net": path.stem, "batch": len(data), "mode": mode, "precision": precision, "layout": layout}
    return result | finish(step, mode)


if __name__ == "__main__":
    with torch.no_grad():
        bench_torch.main(measure)
