"""The rows of the GPU's tables."""

from __future__ import annotations

from dataclasses import dataclass

import definitions

# The most important comes first.
TITLES = {"tf32": "Training in TF32", "inference": "Inference in fp16 and TF32", "bf16": "Training in bf16"}


@dataclass(frozen=True)
class Case:
    table: str
    net: str
    batch: int
    precision: str

    @property
    def is_inference(self) -> bool:
        return self.table == "inference"

    @property
    def title(self) -> str:
        return f"{self.net} ({self.batch}, {self.precision})" if self.is_inference else f"{self.net} ({self.batch})"

    @property
    def family(self) -> str:
        return next((family for family, nets in definitions.FAMILIES.items() if self.net in nets), "classic")


def training(precision: str) -> list[Case]:
    nets = definitions.FAMILY_NETS | definitions.TRAINING
    return [Case(precision, name, batches["gpu"], precision) for name, batches in nets.items()]


CASES = [
    *training("tf32"),
    *(
        Case("inference", name, batch, precision)
        for batch, precision in ((1, "fp16"), (64, "fp16"), (64, "tf32"))
        for name in ("resnet50", "mobilenet_v2")
    ),
    *training("bf16"),
]
