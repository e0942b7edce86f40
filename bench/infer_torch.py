"""Times PyTorch's forward pass in evaluation mode, as bench_torch.py times training; it takes the same flags."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import bench_torch
import torch
from bench_torch import GPU, finish, median_ms
from prototxt_torch import Net


def measure(path: Path, mode: str, precision: str, layout: str, batch: int | None, wait: Callable[[], object]) -> dict[str, object]:
    device = "cuda" if GPU else "cpu"
    memory_format = torch.channels_last if layout == "nhwc" else torch.contiguous_format
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision != "fp32"
    net = Net(path).to(device, memory_format=memory_format).eval()
    shape = [batch or net.data_shape[0], *net.data_shape[1:]]
    data = torch.randn(shape, device=device).contiguous(memory_format=memory_format)
    label = torch.randint(10, shape[:1], device=device)
    model = torch.compile(net, dynamic=False) if mode == "compiled" else net

    def step() -> None:
        half = torch.float16 if precision == "fp16" else torch.bfloat16
        with torch.autocast(device, half, enabled=precision.endswith("16"), cache_enabled=False):
            model(data, label)

    median_ms(step, 0)
    result: dict[str, object] = {"net": path.stem, "batch": shape[0], "mode": mode, "precision": precision, "layout": layout}
    return result | finish(step, mode, wait)


if __name__ == "__main__":
    with torch.no_grad():
        bench_torch.main(measure)
