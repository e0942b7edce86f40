"""Times a training step of torchvision's SSD300 in TF32, channels last, on a batch that stays on the GPU.

    python3 ssd_torch.py BATCH eager compiled

`compiled` is torch.compile of the backbone and the heads. The loss loops over the images, and stays eager.
"""

from __future__ import annotations

import json
import sys

import torch
import torchvision
from bench_torch import median_ms

OBJECTS = 3


def measure(batch: int, mode: str) -> float:
    model = torchvision.models.detection.ssd300_vgg16(weights=None, weights_backbone=None, num_classes=21)
    model = model.to("cuda", memory_format=torch.channels_last).train()
    model.backbone.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous(memory_format=torch.channels_last))
    if mode == "compiled":
        model.backbone.compile(dynamic=False)
        model.head.compile(dynamic=False)
    images = list(torch.rand(batch, 3, 300, 300, device="cuda"))
    starts, sizes = 140 * torch.rand(batch, OBJECTS, 2, device="cuda"), 30 + 130 * torch.rand(batch, OBJECTS, 2, device="cuda")
    corners = torch.cat([starts, starts + sizes], 2)
    targets = [{"boxes": boxes, "labels": torch.randint(1, 21, (OBJECTS,), device="cuda")} for boxes in corners]
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9, weight_decay=5e-4, fused=True)

    def step() -> None:
        optimizer.zero_grad(set_to_none=True)
        losses = model(images, targets)
        (losses["classification"] + losses["bbox_regression"]).backward()
        optimizer.step()

    median_ms(step, 0)
    return median_ms(step, 1.5)


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    for mode in sys.argv[2:]:
        print(json.dumps({"mode": mode, "ms": round(measure(int(sys.argv[1]), mode), 2)}), flush=True)
