"""Times writing a net's input, a forward pass and reading its output: from Python, from Java, and in real pycaffe.

`caffe` must be Ferrocaffe's for the interpreter that runs this. Real pycaffe is timed only on the CPU.
"""

from __future__ import annotations

import array
import math
import random
import re
import sys
from pathlib import Path

import definitions
from process import Command
from report import Report, heading, row
from sides import HERE, Deployed, Sides

BATCHES = {"lenet": [1, 64], "cifar10_quick": [100], "alexnet": [1], "googlenet": [1], "resnet50": [1], "mobilenet": [1]}


def deployed(sides: Sides, folder: Path, name: str, batch: int) -> Deployed:
    """A benchmark net without its label and its loss, with weights from its fillers and a random input."""
    lines = definitions.lines(name, batch, inference=True)[:-1]
    dims = re.findall(r"shape \{(.*?)\}", lines[1])[0]
    lines[1] = f'layer {{ name: "data" type: "Input" top: "data" input_param {{ shape {{{dims}}} }} }}'
    shape = [int(size) for size in re.findall(r"\d+", dims)]
    model = Deployed(folder / "net.prototxt", folder / "net.caffemodel", folder / "input.f32", shape)
    model.definition.write_text("\n".join(lines) + "\n")
    model.input.write_bytes(array.array("f", (random.gauss(0, 1) for _ in range(math.prod(shape)))).tobytes())
    sides.write_weights(model)
    return model


def measure(sides: Sides, device: str, nets: list[str], folder: Path, report: Report) -> None:
    has_pycaffe = bool(sides.caffe) and device == "cpu"
    heading("Net (batch)", "From Python", "From Java", "Ratio", *(["pycaffe", "Ratio"] if has_pycaffe else []))
    cases = [(name, batch) for name in nets for batch in BATCHES[name]]
    for name, batch in cases:
        with report.attempting(name):
            model = deployed(sides, folder, name, batch)
            arguments = [device, model.definition, model.weights, model.input]
            script = [HERE / "time_pycaffe.py", *arguments]
            commands: list[Command] = [[sys.executable, *script], ["java", "org.ferrocaffe.bench.TimeForward", *arguments]]
            if has_pycaffe:
                # -I hides our `caffe` from it.
                commands.append([f"{sides.caffe}/bin/python", "-I", *script])
            ours, *peers = sides.side_by_side(*commands)
            row(f"{name} ({batch})", ours.ms, *(cell for peer in peers for cell in report.against(ours, peer, [])))
