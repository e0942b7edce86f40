"""Classifying photos and training on them, through the commands."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path

import definitions
from process import Failed, Run
from report import Report, heading, row
from sides import HERE, Sides

NETS = ["resnet50", "pooling"]
PHOTOS = 256
# Plans are made and tuned in the first passes.
WARM_BATCHES = 4
POOLING = [
    'name: "pooling"',
    'layer { name: "data" type: "Input" top: "data" top: "label" '
    "input_param { shape { dim: 64 dim: 3 dim: 224 dim: 224 } shape { dim: 64 } } }",
    'layer { name: "pool" type: "Pooling" bottom: "data" top: "pool" pooling_param { pool: AVE global_pooling: true } }',
    'layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "fc" inner_product_param { num_output: 1000 } }',
    'layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }',
]


def steady_rate(times: list[float], warm: int) -> float:
    """Events a second, after the first `warm`."""
    if len(times) <= warm or times[-1] <= times[warm - 1]:
        raise Failed(f"only {len(times)} steps were reported")
    return (len(times) - warm) / (times[-1] - times[warm - 1])


@dataclass(frozen=True)
class PhotoJobs:
    sides: Sides
    folder: Path
    report: Report
    device: str
    threads: int
    seconds: float
    has_torch: bool

    def peer(self, python: str, *arguments: object) -> Run:
        run = self.sides.run(python, HERE / "photo_peers.py", *arguments)
        self.report.note(run)
        return run

    @property
    def photos(self) -> Path:
        if not (self.folder / "photos").exists():
            self.peer(self.sides.inference_python, "write", self.folder / "photos", PHOTOS)
        return self.folder / "photos"

    @cached_property
    def opencv_folder(self) -> str:
        """PyTorch's interpreter borrows OpenCV from there, if it has none."""
        return self.sides.run(self.sides.inference_python, "-c", "import cv2; print(cv2.__path__[0])").stdout.strip()

    def decoding_rate(self) -> float:
        return self.peer(self.sides.inference_python, "decode", self.photos, self.threads, self.seconds).figures["rate"]

    def batch(self, net: str) -> int:
        return 64 if net == "pooling" else definitions.TRAINING[net][self.device]

    def lines(self, net: str) -> list[str]:
        return POOLING.copy() if net == "pooling" else definitions.lines(net, self.batch(net))

    def bound(self, job: str, net: str, decoder: str) -> tuple[str, float]:
        """What the job cannot outrun, and its rate."""
        if decoder == "cpu":
            return "OpenCV decodes", self.decoding_rate()
        if job == "train":
            path = self.write(f"{net}-resident.prototxt", self.lines(net))
            resident = self.sides.time_net(path, self.device, "tf32", inference=False)
            return "The resident pass", 1e3 * self.batch(net) / resident.ms
        run = self.peer(self.sides.torch_python, "decode_jpeg", self.photos, self.batch(net), self.seconds)
        return "torchvision decodes", run.figures["rate"]

    def table(self, job: str, nets: Iterable[str], rate_of: Callable[[PhotoJobs, str, int], float]) -> None:
        """`rate_of` runs a net on so many batches."""
        title = f"`{job}` on the {self.device.upper()}"
        heading(title, "Decoder", "Photos a second", "Bound", "Its rate", "Share", "DataLoader", "Ratio")
        for net in nets:
            peer = self.torch_rate(job, net)
            for decoder in ["cpu", "gpu"] if self.device == "gpu" else ["cpu"]:
                ours = replace(self, sides=self.sides.with_environment(FERROCAFFE_DECODER=decoder))
                with self.report.attempting(f"{job} {net}, decoded by the {decoder}"):
                    name, bound = self.bound(job, net, decoder)
                    expected = bound if self.device == "gpu" else rate_of(ours, net, WARM_BATCHES)
                    rate = rate_of(ours, net, max(WARM_BATCHES, math.ceil(self.seconds * expected / self.batch(net))))
                    row(net, decoder, rate, name, bound, f"{rate / bound:.0%}", *([peer, rate / peer] if peer else ["", ""]))

    def torch_rate(self, job: str, net: str) -> float | None:
        if not self.has_torch:
            return None
        path = self.write(f"{net}-torch.prototxt", self.lines(net))
        arguments = [self.photos, self.threads, self.seconds, path, self.opencv_folder]
        run = self.report.attempt(f"{job} {net} in PyTorch", partial(self.peer, self.sides.torch_python, job, *arguments))
        return run.figures["rate"] if run else None

    def write(self, name: str, lines: list[str]) -> Path:
        (self.folder / name).write_text("\n".join(lines) + "\n")
        return self.folder / name

    def solve(self, name: str, lines: list[str], settings: str, *flags: object) -> Run:
        net = json.dumps(str(self.write(f"{name}.prototxt", lines)))
        rule = 'base_lr: 1e-5 momentum: 0.9 lr_policy: "fixed" solver_mode: CPU'
        return self.sides.run("ferrocaffe", "train", "-solver", self.write(f"{name}.solver", [f"net: {net}", rule, settings]), *flags)

    @property
    def device_flags(self) -> list[object]:
        return ["-gpu", 0] if self.device == "gpu" else []

    @property
    def warm_batches(self) -> int:
        """By then the batches that were loaded during the first passes are used up."""
        return 3 * WARM_BATCHES if self.device == "gpu" else WARM_BATCHES

    def classify(self, nets: Iterable[str]) -> None:
        self.table("classify", nets, PhotoJobs.classifying_rate)

    def classifying_rate(self, net: str, batches: int) -> float:
        lines = self.lines(net)[:-1]
        lines[1] = 'layer { name: "data" type: "Input" top: "data" input_param { shape { dim: [1, 3, 224, 224] } } }'
        weights = self.folder / f"{net}_iter_0.caffemodel"
        if not weights.exists():
            self.solve(net, lines, "max_iter: 0")
        warm, count = (self.warm_batches * self.batch(net), (self.warm_batches + batches) * self.batch(net))
        sources = [self.photos] * (count // PHOTOS) + sorted(self.photos.iterdir())[: count % PHOTOS]
        flags = ["-model", self.folder / f"{net}.prototxt", "-weights", weights, "-mean", "104,117,123", *self.device_flags]
        process = self.sides.start("ferrocaffe", "classify", *flags, "-top_k", 1, *sources)
        times = [time.perf_counter() for line in process.child.stdout or [] if not line.startswith(" ")]
        process.finish()
        return steady_rate(times, warm)

    @property
    def database(self) -> Path:
        listed = self.write("list.txt", [f"{path.name} {index}" for index, path in enumerate(sorted(self.photos.iterdir()))])
        if not (self.folder / "photos_lmdb").exists():
            self.sides.run("ferrocaffe", "convert_imageset", "-encoded", f"{self.photos}/", listed, self.folder / "photos_lmdb")
        return self.folder / "photos_lmdb"

    def train(self, nets: Iterable[str]) -> None:
        self.table("train", nets, PhotoJobs.training_rate)

    def training_rate(self, net: str, batches: int) -> float:
        lines = self.lines(net)
        source = f"data_param {{ source: {json.dumps(str(self.database))} backend: LMDB batch_size: {self.batch(net)} }}"
        transform = "transform_param { crop_size: 224 mirror: true mean_value: [104, 117, 123] scale: 0.017 }"
        lines[1] = f'layer {{ name: "data" type: "Data" top: "data" top: "label" {transform} {source} }}'
        warm = self.warm_batches
        run = self.solve(f"{net}-fed", lines, f"max_iter: {warm + batches} display: 1 snapshot_after_train: false", *self.device_flags)
        stamps = [line.split()[1] for line in run.stderr.splitlines() if ", lr = " in line]
        times = [datetime.strptime(stamp, "%H:%M:%S.%f") for stamp in stamps]
        return self.batch(net) * steady_rate([(moment - times[0]).total_seconds() % 86400 for moment in times], warm)
