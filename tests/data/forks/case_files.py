"""The files of a case, and OpenCV's result for one."""

from __future__ import annotations

import json
import struct
import tempfile
from pathlib import Path
from typing import Any

import cv2
import numpy as np

Array = Any
Shape = tuple[int, ...]
HERE = Path(__file__).parent


def layer(kind: str, bottoms: str = "x", settings: str = "", tops: str = "y") -> str:
    """A layer that is named after its first top."""
    blobs = [f'bottom: "{name}"' for name in bottoms.split()] + [f'top: "{name}"' for name in tops.split()]
    return f'layer {{\n  name: "{tops.split()[0]}" type: "{kind}" {" ".join(blobs)}\n  {settings}\n}}\n'.replace("\n  \n", "\n")


def field(number: int, content: bytes) -> bytes:
    def varint(value: int) -> bytes:
        return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)

    return varint(number << 3 | 2) + varint(len(content)) + content


def caffemodel(params: dict[str, Array]) -> bytes:
    """The keys are `layer/index`, and each size is below 128."""
    layers: dict[str, bytes] = {}
    for key, values in params.items():
        blob = field(7, field(1, bytes(values.shape))) + field(5, values.tobytes())
        layers[key.split("/")[0]] = layers.get(key.split("/")[0], b"") + field(7, blob)
    return b"".join(field(100, field(1, name.encode()) + blobs) for name, blobs in layers.items())


def safetensors(tensors: dict[str, Array], metadata: dict[str, str]) -> bytes:
    header: dict[str, Any] = {"__metadata__": metadata}
    body = b""
    for key, values in tensors.items():
        data = np.asarray(values, np.float32).tobytes()
        header[key] = {"dtype": "F32", "shape": list(values.shape), "data_offsets": [len(body), len(body) + len(data)]}
        body += data
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + body


def run_opencv(definition: str, inputs: dict[str, Array], params: dict[str, Array]) -> Array:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "net").write_text(definition)
        Path(folder, "weights").write_bytes(caffemodel({key: np.atleast_1d(values) for key, values in params.items()}))
        net = cv2.dnn.readNetFromCaffe(f"{folder}/net", f"{folder}/weights")
    for name, values in inputs.items():
        net.setInput(values, name)
    result = net.forward("y")
    # OpenCV pads the detections with rows of zeros.
    return result[:, :, result[0, 0].any(axis=1)] if "DetectionOutput" in definition else result


def inputs_of(given: dict[str, Array]) -> str:
    return "".join(
        layer("Input", "", f"input_param {{ shape {{ dim: {list(values.shape)} }} }}", key) for key, values in given.items()
    )


def write_case(
    name: str, definition: str, tensors: dict[str, Array], weights: dict[str, Array], peers: list[str], phase: str = "TEST"
) -> None:
    backward = any(key.startswith("input_diff/") for key in tensors)
    metadata = {"kind": "net", "phase": phase, "iterations": "1", "tolerance": "1e-4", "about": ", ".join(peers)}
    metadata["backward"] = "true" if backward else "false"
    folder = HERE / name
    folder.mkdir(exist_ok=True)
    if weights:
        metadata["weights"] = "weights.caffemodel"
        (folder / "weights.caffemodel").write_bytes(caffemodel(weights))
    (folder / "net.prototxt").write_text("force_backward: true\n" * backward + definition)
    (folder / "tensors.safetensors").write_bytes(safetensors(tensors, metadata))
