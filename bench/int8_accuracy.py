"""Compares int8 with fp32 on timm's trained models, for Ferrocaffe and for ONNX Runtime's static quantisation.

    int8_accuracy.py PHOTOS

Half of the photos in the folder calibrate both sides, and the other half judges them. Each photo gives several crops.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import cpu_peers
import cv2
import numpy
import onnxruntime
import timm_models
from architectures import SIZE
from report import heading, row

# The crops of each half.
CALIBRATION = 100
JUDGED = 400


def write_crops(photos: list[Path], count: int, folder: Path) -> Any:
    """Returns them as the net's input."""
    folder.mkdir()
    random, crops = numpy.random.default_rng(1), []
    for index in range(count):
        photo = cv2.imread(str(photos[index % len(photos)]))
        side = int(min(photo.shape[:2]) * random.uniform(0.6, 1))
        top, left = (random.integers(size - side + 1) for size in photo.shape[:2])
        crop = cv2.resize(photo[top : top + side, left : left + side][:, :: random.choice([1, -1])], (SIZE, SIZE))
        cv2.imwrite(str(folder / f"{index:04}.png"), crop)
        crops.append((crop[..., ::-1] - timm_models.MEAN).transpose(2, 0, 1)[None])
    return numpy.array(crops)


def ferrocaffe(command: str, definition: Path, weights: Path, *arguments: object) -> Any:
    preprocessing = [] if command == "export" else ["-rgb", "-mean", ",".join(map(str, timm_models.MEAN)), "-json"]
    words = ["ferrocaffe", command, "-model", definition, "-weights", weights, *preprocessing, *arguments]
    return json.loads(subprocess.run(list(map(str, words)), check=True, stdout=subprocess.PIPE).stdout or "null")


def our_scores(definition: Path, weights: Path, photos: Path) -> Any:
    results = ferrocaffe("classify", definition, weights, "-top_k", 1000, photos)
    return numpy.array(
        [[found["score"] for found in sorted(result["classes"], key=lambda found: found["index"])] for result in results]
    )


def peer_scores(model: Path, inputs: Any) -> Any:
    options = onnxruntime.SessionOptions()
    # Without VNNI its products would saturate.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return numpy.concatenate([session.run(None, {"data": image})[0] for image in inputs])


def agreement(exact: Any, rough: Any) -> list[str]:
    return [f"{(exact.argmax(1) == rough.argmax(1)).mean():.1%}", f"{numpy.linalg.norm(rough - exact) / numpy.linalg.norm(exact):.2%}"]


def main(photos: list[Path], folder: Path) -> None:
    calibration = write_crops(photos[::2], CALIBRATION, folder / "calibration")
    judged = write_crops(photos[1::2], JUDGED, folder / "judged")
    definition, weights, int8 = folder / "net.prototxt", folder / "fp32.caffemodel", folder / "int8.caffemodel"
    heading("Model", "Layers in int8", "Same class", "Error of the scores", "ONNX Runtime's same class", "Its error")
    for name in timm_models.MODELS:
        timm_models.write(name, definition, weights)
        layers = ferrocaffe("quantize", definition, weights, folder / "calibration", int8)["layers"]
        exact, ours = (our_scores(definition, file, folder / "judged") for file in (weights, int8))
        ferrocaffe("export", definition, weights, folder / "fp32.onnx")
        cpu_peers.quantize_onnx(folder / "fp32.onnx", folder / "int8.onnx", calibration)
        theirs = peer_scores(folder / "int8.onnx", judged)
        row(name, f"{sum(layer['int8'] for layer in layers)} of {len(layers)}", *agreement(exact, ours), *agreement(exact, theirs))
    print(f"\nONNX Runtime {onnxruntime.__version__}; {JUDGED} crops of {len(photos) // 2} photos")


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_dir():
        sys.exit(__doc__)
    found = sorted(path for path in Path(sys.argv[1]).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if len(found) < 2:
        sys.exit(f"{sys.argv[1]} holds fewer than two photos")
    with tempfile.TemporaryDirectory() as scratch:
        main(found, Path(scratch))
