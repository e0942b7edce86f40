"""Writes what OpenCV 4 makes of `image.png` in the steps of SSD's AnnotatedData."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import cv2
import numpy as np

IMAGE = np.random.default_rng(1).integers(0, 256, (17, 23, 3), np.uint8)


def write(name: str, image: Any) -> None:
    cv2.imwrite(str(Path(__file__).with_name(f"{name}.png")), image)


def in_hsv(saturation: float, turn: int) -> Any:
    hsv = cv2.cvtColor(IMAGE, cv2.COLOR_BGR2HSV) * [1.0, saturation, 1] + [turn, 0, 0]
    return cv2.cvtColor(hsv.round().clip(0, 255).astype(np.uint8), cv2.COLOR_HSV2BGR)


write("image", IMAGE)
for method in "LINEAR", "AREA", "NEAREST", "CUBIC", "LANCZOS4":
    for height, width in (7, 9), (25, 10):
        write(f"{method}_{height}x{width}", cv2.resize(IMAGE, (width, height), interpolation=getattr(cv2, f"INTER_{method}")))
for mode, border in ("CONSTANT", cv2.BORDER_CONSTANT), ("MIRRORED", cv2.BORDER_REFLECT_101), ("REPEAT_NEAREST", cv2.BORDER_REPLICATE):
    write(mode, cv2.copyMakeBorder(IMAGE, 4, 5, 0, 0, border, value=(1, 2, 3)))
write("saturated", in_hsv(1.3, 0))
# One below the other.
write("hues", np.vstack([in_hsv(1, turn) for turn in range(-9, 10)]))
