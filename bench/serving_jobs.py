"""The jobs of jobs.py that start from arrays: one caller, many callers, changing sizes, and memory."""

from __future__ import annotations

import os
from pathlib import Path

from cpu_tables import CpuTables
from process import Failed, Run
from report import Report, heading, row
from sides import HERE, Deployed, Sides

# ResNet-50's, by device.
BATCH = {"gpu": 64, "cpu": 8}

TINY_NET = """
layer { name: "data" type: "Input" top: "data" input_param { shape { dim: 1 dim: 3 dim: 8 dim: 8 } } }
layer { name: "a" type: "Convolution" bottom: "data" top: "a" convolution_param { num_output: 4 kernel_size: 3 pad: 1 } }
layer { name: "relu" type: "ReLU" bottom: "a" top: "a" }
layer { name: "mean" type: "Pooling" bottom: "a" top: "mean" pooling_param { pool: AVE global_pooling: true } }
"""

# All of such a heap is resident from the start, so that any growth is the library's.
FIXED_HEAP = ["-Xms64m", "-Xmx64m", "-XX:+AlwaysPreTouch"]
# As in a service that has run for a while: the results' arrays do not land on pages that were never touched.
WARM_HEAP = ["-Xms256m", "-Xmx256m", "-XX:+AlwaysPreTouch"]


class ServingJobs:
    def __init__(self, sides: Sides, folder: Path, report: Report, device: str, threads: int, seconds: float) -> None:
        self.sides = sides
        self.folder = folder
        self.report = report
        self.device = device
        self.seconds = seconds
        self.models = CpuTables(sides, folder, report, threads, layouts=[])

    def ours(self, job: str, model: Deployed, device: str, *jvm_flags: str) -> Run:
        arguments = [job, device, model.definition, model.weights, self.seconds]
        run = self.sides.run("java", *jvm_flags, "org.ferrocaffe.bench.TimeServing", *arguments)
        self.report.note(run)
        return run

    def pretrained(self, name: str) -> Deployed:
        folder = Path(os.environ.get("FERROCAFFE_SHARED", "../shared"), "pretrained", name)
        if not folder.is_dir():
            raise Failed(f"{folder} is missing; name the folder above `pretrained` in FERROCAFFE_SHARED")
        return self.models.pretrained(folder)

    def array(self) -> None:
        batch = BATCH[self.device]
        figures = self.ours("array", self.models.classifier("resnet50", batch)[0], self.device).figures
        heading("Net (batch)", "`predict` from a `float[]`", "The resident pass", "Times as long")
        row(f"resnet50 ({batch})", figures["ms"], figures["resident_ms"], figures["ms"] / figures["resident_ms"])

    def callers(self) -> None:
        batch = BATCH[self.device]
        figures = self.ours("callers", self.models.classifier("resnet50", batch)[0], self.device).figures
        resident = 1e3 * batch / figures["resident_ms"]
        heading("resnet50", "Images a second", "Of the resident rate", "Mean batch", "Median", "99th percentile")
        row("The resident pass", resident, "", batch, figures["resident_ms"], "")
        latencies = [figures["median_ms"], figures["p99_ms"]]
        row("64 threads, single images", figures["rate"], f"{figures['rate'] / resident:.0%}", figures["batch"], *latencies)
        row("One thread, futures", figures["async_rate"], f"{figures['async_rate'] / resident:.0%}", batch, "", "")

    def pyramid(self) -> None:
        figures = self.ours("pyramid", self.pretrained("mtcnn_pnet"), self.device, *WARM_HEAP).figures
        heading("Net", "Twelve scales of 1152x648", "With `predictInto`", "A known size near 180x110", "A new one", "More")
        times = [figures[name] for name in ("ms", "into_ms", "known_ms", "new_ms")]
        row("mtcnn_pnet", *times, f"{figures['new_ms'] - figures['known_ms']:.2f}")

    def memory(self) -> None:
        model = self.pretrained("wechat_qr_detect")
        heading("wechat_qr_detect, 32 threads on the CPU", "Peak MiB", "MiB after closing")
        for job, label in (("predictors", "A predictor each"), ("server", "One server")):
            run = self.ours(job, model, "cpu")
            row(label, run.mib, run.figures["closed_mib"])
        exported = self.folder / "detector.onnx"
        self.sides.run("ferrocaffe", "export", "-model", model.definition, "-weights", model.weights, exported)
        peer = self.sides.run(self.sides.inference_python, HERE / "serving_peers.py", exported, *model.input_arguments())
        self.report.note(peer)
        row("ONNX Runtime, one session", peer.mib, "")

    def million(self) -> None:
        model = Deployed(self.folder / "tiny.prototxt", self.folder / "tiny.caffemodel", Path(), [])
        model.definition.write_text(TINY_NET)
        self.sides.write_weights(model)
        figures = self.ours("million", model, self.device, *FIXED_HEAP).figures
        heading("Requests of 1,024 sizes", *(f"{figures['requests'] * fifth / 5:,.0f}" for fifth in range(1, 6)))
        row("Resident MiB", *(figures[f"mib_{fifth}"] for fifth in range(1, 6)))
