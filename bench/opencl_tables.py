"""Measures the OpenCL back end on the first GPU, in fp32: inference beside OpenCV's DNN_TARGET_OPENCL, and training beside
our CUDA back end. A prediction takes its input from the host and brings its output back, on both sides.
"""

from __future__ import annotations

import array
import math
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import definitions
from process import Process, Run
from report import Report, heading, mean, row
from sides import HERE, Deployed, Sides, require_ready

PARTS = ["inference", "training"]
BATCHES = [1, 32]
IMAGE = [3, 224, 224]
TURNS = 5


def take_turns(process: Process) -> Run:
    for _ in range(TURNS):
        process.start_turn()
        require_ready(process)
    return process.finish()


class OpenClTables:
    def __init__(self, sides: Sides, folder: Path, report: Report) -> None:
        self.opencl, self.cuda = (sides.with_environment(FERROCAFFE_GPU_BACKEND=name) for name in ("opencl", "cuda"))
        self.folder = folder
        self.report = report
        self.image = array.array("f", (random.gauss(0, 1) for _ in range(math.prod(IMAGE)))).tobytes()

    def measure(self, parts: list[str]) -> None:
        for part, measure in (("inference", self.inference), ("training", self.training)):
            if part in parts:
                with self.report.attempting(part):
                    measure()

    def classifier(self, name: str, batch: int) -> Deployed:
        definition, weights, data = (self.folder / f"{name}-{batch}{suffix}" for suffix in (".prototxt", ".caffemodel", ".f32"))
        definition.write_text(definitions.classifier(name, [batch, *IMAGE]))
        data.write_bytes(self.image * batch)
        model = Deployed(definition, weights, data, [batch, *IMAGE])
        self.opencl.write_weights(model)
        self.opencl.run("ferrocaffe", "export", "-model", definition, "-weights", weights, weights.with_suffix(".onnx"))
        return model

    def start_opencv(self, model: Deployed) -> Process:
        arguments = [model.weights.with_suffix(".onnx"), self.opencl.passes, *model.input_arguments()]
        return self.opencl.start(self.opencl.inference_python, HERE / "opencl_peer.py", *arguments)

    def inference(self) -> None:
        """OpenCV's processes compile their kernels side by side. Then each side has the GPU to itself."""
        cases = [(name, batch) for batch in BATCHES for name in definitions.INFERENCE]
        with ThreadPoolExecutor() as pool:
            models = list(pool.map(lambda case: self.classifier(*case), cases))
        peers = [self.start_opencv(model) for model in models]
        try:
            for peer in peers:
                peer.wait_until_ready()
            heading("Inference (batch)", "OpenCL", "OpenCV", "Ratio")
            ratios: list[float] = []
            for (name, batch), model, peer in zip(cases, models, peers, strict=True):
                theirs = self.report.attempt(f"OpenCV's {name} ({batch})", partial(take_turns, peer))
                with self.report.attempting(f"{name} ({batch})"):
                    process = self.opencl.start(*self.opencl.predictor(model), "gpu")
                    require_ready(process)
                    ours = take_turns(process)
                    row(f"{name} ({batch})", ours.ms, *self.report.against(ours, theirs, ratios))
            row("Geometric mean", "", "", mean(ratios))
        finally:
            for peer in peers:
                peer.child.kill()

    def training(self) -> None:
        heading("Training (batch)", "OpenCL", "CUDA", "Ratio")
        ratios: list[float] = []
        for name, batches in definitions.TRAINING.items():
            net = definitions.write(self.folder, name, batches["gpu"])
            with self.report.attempting(name):
                ours = self.opencl.time_net(net, "gpu", "fp32", inference=False)
                cuda = self.report.attempt(f"{name} on CUDA", partial(self.cuda.time_net, net, "gpu", "fp32", inference=False))
                row(f"{name} ({batches['gpu']})", ours.ms, *self.report.against(ours, cuda, ratios))
        row("Geometric mean", "", "", mean(ratios))
