"""Measures Ferrocaffe on the CPU, called from Java, beside its peers.

All sides get the same number of threads. Memory is the peak resident size of a whole process, in MiB.

  training   forward and backward, against PyTorch and Caffe
  opencv     the models in FERROCAFFE_SHARED/pretrained on their stored inputs, against OpenCV 4
  onnx       three classifiers at batch 1, against ONNX Runtime on Ferrocaffe's export
  memory     training and ResNet-50 inference, against Caffe
  growth     time and memory at ten times the batch
  fp32       the nets of six families at batches 1 and 32, against ONNX Runtime and OpenVINO
  bf16       the same against OpenVINO, on a processor with AVX-512 BF16
  int8       the same against both on ONNX Runtime's quantisation, and against our own fp32
  large      ResNet-50 training at batch 64, against PyTorch; for many cores
  scaling    ResNet-50 training at batch 16 on 1, 2, 4... threads; for many cores
"""

from __future__ import annotations

import array
import json
import math
import os
import random
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import cpu_families
import definitions
from process import Failed, Run
from report import Report, heading, mean, row
from sides import Deployed, Sides

USUAL = ["training", "opencv", "onnx", "memory", "growth"]
TABLES = [*USUAL, "fp32", "bf16", "int8", "large", "scaling"]

IMAGE = [3, 224, 224]


def in_turns(*measures: Callable[[], Run], rounds: int = 3) -> list[Run]:
    """Each side's median run of several. They take turns, since a shared host changes its speed within seconds."""
    turns = [[measure() for measure in measures] for _ in range(rounds)]
    return [sorted(runs, key=lambda run: run.ms)[rounds // 2] for runs in zip(*turns, strict=True)]


class CpuTables:
    def __init__(self, sides: Sides, folder: Path, report: Report, threads: int, layouts: list[str]) -> None:
        self.sides = sides.on_cpu(threads)
        self.folder = folder
        self.report = report
        self.threads = threads
        self.layouts = layouts

    def measure(self, tables: list[str], cases: cpu_families.Cases) -> None:
        for table in tables:
            with self.report.attempting(table):
                if table in cpu_families.PEERS:
                    cpu_families.measure(table, cases, self.sides, self.report, lambda *case: self.classifier(*case)[0])
                else:
                    getattr(self, table)()

    @cached_property
    def peak_gflops(self) -> float:
        peak = self.threads * self.sides.core_peak_gflops(self.folder)
        self.report.notes.add(f"the peak is {peak:.0f} GFLOP/s")
        return peak

    def share_of_peak(self, products: int, ms: float) -> str:
        try:
            return f"{2e-6 * products / ms / self.peak_gflops:.0%}"
        except Failed:
            return "unknown"

    def classifier(self, name: str, batch: int) -> tuple[Deployed, int]:
        """A benchmark net without its loss, with weights from its fillers and a random input; and its multiply-adds."""
        definition, weights, data = (self.folder / f"{name}-deploy{suffix}" for suffix in (".prototxt", ".caffemodel", ".f32"))
        definition.write_text(definitions.classifier(name, [batch, *IMAGE]))
        data.write_bytes(array.array("f", (random.gauss(0, 1) for _ in range(batch * math.prod(IMAGE)))).tobytes())
        model = Deployed(definition, weights, data, [batch, *IMAGE])
        return model, self.sides.write_weights(model)

    def pretrained(self, folder: Path) -> Deployed:
        stored = (folder / "tensors.safetensors").read_bytes()
        start = 8 + int.from_bytes(stored[:8], "little")
        tensor = next(tensor for name, tensor in json.loads(stored[8:start]).items() if name.startswith("input/"))
        data = self.folder / "input.f32"
        data.write_bytes(stored[start:][slice(*tensor["data_offsets"])])
        return Deployed(folder / "deploy.prototxt", folder / "weights.caffemodel", data, tensor["shape"])

    def against_torch(self, name: str, batch: int, ratios: list[float]) -> tuple[Run, list[object]]:
        """Our run of a training pass, and the first cells of its row."""
        net = definitions.write(self.folder, name, batch)
        ours = self.sides.train(net)
        torch = self.report.attempt(f"PyTorch's {name}", partial(self.sides.torch_training, net, self.layouts))
        share = self.share_of_peak(ours.figures["products"], ours.ms)
        return ours, [f"{name} ({batch})", ours.ms, share, *self.report.against(ours, torch, ratios)]

    def training(self) -> None:
        heading("Net (batch)", "Ferrocaffe", "Of the peak", "PyTorch", "Ratio", "Caffe", "Ratio")
        to_torch: list[float] = []
        to_caffe: list[float] = []
        for name, batches in definitions.TRAINING.items():
            ours, cells = self.against_torch(name, batches["cpu"], to_torch)
            net = definitions.write(self.folder, name, batches["cpu"])
            caffe = self.report.attempt(f"Caffe's {name}", partial(self.sides.caffe_training, net, min(self.sides.passes, 3)))
            row(*cells, *self.report.against(ours, caffe, to_caffe))
        row("Geometric mean", "", "", "", mean(to_torch), "", mean(to_caffe))

    def opencv(self) -> None:
        shared = Path(os.environ.get("FERROCAFFE_SHARED", "../shared"))
        folders = sorted(path.parent for path in shared.glob("pretrained/*/tensors.safetensors"))
        if not folders:
            raise Failed(f"{shared}/pretrained has no models; name the folder above it in FERROCAFFE_SHARED")
        heading("Model (input)", "Ferrocaffe", "OpenCV", "Ratio")
        ratios: list[float] = []
        for folder in folders:
            model = self.pretrained(folder)
            ours, theirs = self.sides.side_by_side(self.sides.predictor(model), self.sides.opencv(model))
            row(f"{folder.name} ({model.input_arguments()[1]})", ours.ms, *self.report.against(ours, theirs, ratios))
        row("Geometric mean", "", "", mean(ratios))

    def onnx(self) -> None:
        heading("Net (batch)", "Ferrocaffe", "Of the peak", "ONNX Runtime", "Ratio")
        for name in ("mobilenet", "googlenet", "resnet50"):
            model, products = self.classifier(name, 1)
            ours, theirs = self.sides.side_by_side(self.sides.predictor(model), self.sides.onnxruntime(model))
            row(f"{name} (1)", ours.ms, self.share_of_peak(products, ours.ms), *self.report.against(ours, theirs, []))

    def memory(self) -> None:
        heading("Training (batch)", "`ferrocaffe train`", "`caffe train`", "Ratio", "From Java", "Of that, blobs and plans")
        for name, batches in definitions.TRAINING.items():
            net = definitions.write(self.folder, name, batches["cpu"])
            ours, caffe = self.sides.solver_mibs(net)
            java = self.sides.train(net)
            self.report.note(java)
            row(f"{name} ({batches['cpu']})", ours, caffe, caffe / ours, java.mib, java.figures["held_mib"])
        row("A JVM that only prints its version", "", "", "", self.sides.run("java", "-version").mib, "")
        heading("Inference (batch)", "From Java", "`caffe test`", "Ratio")
        for batch in (1, 10):
            model = self.classifier("resnet50", batch)[0]
            ours = self.sides.side_by_side(self.sides.predictor(model))[0].mib
            caffe = self.sides.caffe_inference_mib(model)
            row(f"resnet50 ({batch})", ours, caffe, caffe / ours)

    def growth(self) -> None:
        heading("Training (batches)", "ms", "ms", "Growth", "MiB", "MiB", "Growth")
        for name, batch in (("cifar10_quick", 100), ("googlenet", 2), ("resnet50", 2)):
            files = [definitions.write(self.folder, name, size) for size in (batch, 10 * batch)]
            small, large = in_turns(*(partial(self.sides.train, file) for file in files))
            self.report.note(small)
            times = [small.ms, large.ms, large.ms / small.ms]
            row(f"{name} ({batch}, {10 * batch})", *times, small.mib, large.mib, large.mib / small.mib)

    def large(self) -> None:
        heading("Net (batch)", "Ferrocaffe", "Of the peak", "PyTorch", "Ratio")
        row(*self.against_torch("resnet50", 64, [])[1])

    def scaling(self) -> None:
        heading("Threads", "resnet50 (16)", "Speed-up")
        net = definitions.write(self.folder, "resnet50", 16)
        runs = []
        for threads in sorted({self.threads, *(2**power for power in range(self.threads.bit_length()))}):
            runs.append(replace(self.sides.on_cpu(threads), passes=1).train(net))
            self.report.note(runs[-1])
            row(threads, runs[-1].ms, runs[0].ms / runs[-1].ms)
