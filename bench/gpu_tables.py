"""Measures all GPU figures of docs/performance.md in one run, beside torch.compile with CUDA graphs.

PyTorch compiles its nets side by side, which takes a few minutes on 16 cores, and they all stay on the card: that needs
about 80 GiB. Then each net is timed alone, first PyTorch's and then Ferrocaffe's.
"""

from __future__ import annotations

import json
import os
import random
import struct
from dataclasses import dataclass
from pathlib import Path

import definitions
from process import Process, Run
from report import Report, heading, mean, row
from sides import Sides

TITLES = {"tf32": "Training in TF32", "bf16": "Training in bf16", "inference": "Inference in TF32"}
PARTS = [*TITLES, "start", "lmdb", "cifar-scala"]


@dataclass(frozen=True)
class Case:
    table: str
    net: str
    batch: int
    precision: str

    @property
    def is_inference(self) -> bool:
        return self.table == "inference"


CASES = [
    *(Case(table, name, batches["gpu"], table) for table in ("tf32", "bf16") for name, batches in definitions.TRAINING.items()),
    *(Case("inference", name, batch, "tf32") for batch in (1, 64) for name in definitions.INFERENCE),
]


class GpuTables:
    def __init__(self, sides: Sides, folder: Path, report: Report) -> None:
        self.sides = sides.with_environment(FERROCAFFE_CACHE_DIR=folder / "cache")
        self.folder = folder
        self.report = report

    def measure(self, parts: list[str]) -> None:
        self.compare([case for case in CASES if case.table in parts])
        for part, measure in (("start", self.start), ("lmdb", self.lmdb), ("cifar-scala", self.cifar_scala)):
            if part in parts:
                print()
                with self.report.attempting(part):
                    measure()

    def net(self, case: Case) -> Path:
        return definitions.write(self.folder, case.net, case.batch, case.is_inference)

    def time_ours(self, case: Case, sides: Sides) -> Run:
        return sides.time_net(self.net(case), "gpu", case.precision, case.is_inference)

    def start_peer(self, case: Case) -> Process:
        """PyTorch prepares in the background, and is timed in its turn."""
        # Otherwise each of its processes starts a compiler for every core.
        sides = self.sides.with_environment(TORCHINDUCTOR_COMPILE_THREADS=os.environ.get("TORCHINDUCTOR_COMPILE_THREADS", 4))
        command = sides.torch_timer(self.net(case), "compiled", case.precision, case.is_inference)
        return sides.start(*command, "--take-turns", self.folder / "turn")

    def compare(self, cases: list[Case]) -> None:
        peers: dict[Case, Process] = {}
        try:
            # The nets that take longest to compile come last in the list, and should get their turn first.
            for case in sorted(reversed(cases), key=lambda case: case.is_inference):
                peers[case] = self.start_peer(case)
            for peer in peers.values():
                peer.wait_until_ready()
            for table in dict.fromkeys(case.table for case in cases):
                heading(f"{TITLES[table]} (batch)", "Ferrocaffe", "PyTorch", "Ratio", "MiB", "PyTorch's MiB")
                ratios: list[float] = []
                for case in cases:
                    if case.table == table:
                        self.compare_one(case, peers[case], ratios)
                row("Geometric mean", "", "", mean(ratios), "", "")
        finally:
            for peer in peers.values():
                peer.child.kill()

    def compare_one(self, case: Case, peer: Process, ratios: list[float]) -> None:
        title = f"{case.net} ({case.batch})"
        peer.start_turn()
        theirs = self.report.attempt(f"PyTorch's {title} in {case.table}", peer.finish)
        with self.report.attempting(f"{title} in {case.table}"):
            ours = self.time_ours(case, self.sides)
            sizes = [ours.figures["mib"], theirs.figures["peak_mib"] if theirs else ""]
            row(title, f"{ours.ms:.3f}", *self.report.against(ours, theirs, ratios), *sizes)

    def start(self) -> None:
        case = Case("start", "resnet50", definitions.TRAINING["resnet50"]["gpu"], "tf32")
        sides = self.sides.with_environment(FERROCAFFE_CACHE_DIR=self.folder / "start-cache")
        for state in ("cold", "warm"):
            ours = self.time_ours(case, sides).figures
            seconds = f"{ours['first_s']} s to the end of the first pass, {ours['warmup_s']} s to that of the fifth"
            print(f"ResNet-50 on a {state} cache: {seconds} ({ours['device']})", flush=True)

    def lmdb(self) -> None:
        """LeNet's solver on one resident batch, and on an LMDB of random images."""
        count = 60_000
        batch = definitions.TRAINING["lenet"]["gpu"]
        images, labels, database, solver = (self.folder / name for name in ("images", "labels", "lmdb", "solver.prototxt"))
        images.write_bytes(struct.pack(">4I", 0x803, count, 28, 28) + random.randbytes(count * 28 * 28))
        labels.write_bytes(struct.pack(">2I", 0x801, count) + bytes(random.choices(range(10), k=count)))
        self.sides.run("ferrocaffe", "convert_mnist_data", images, labels, database)
        name, resident, *layers = definitions.lines("lenet", batch)
        source = f"data_param {{ source: {json.dumps(str(database))} backend: LMDB batch_size: {batch} }}"
        fed = f'layer {{ name: "data" type: "Data" top: "data" top: "label" transform_param {{ scale: 0.00390625 }} {source} }}'
        rule = 'base_lr: 0.01 momentum: 0.9 weight_decay: 0.0005 lr_policy: "inv" gamma: 0.0001 power: 0.75'
        times = []
        for first in (resident, fed):
            solver.write_text(f"{rule} net_param {{ {' '.join([name, first, *layers])} }}")
            times.append(self.sides.java("bench.TimeSolver", solver).ms)
        print(f"LeNet's solver: {times[0]} ms on resident data, {times[1]} ms from an LMDB: {times[0] / times[1]:.0%}", flush=True)

    def cifar_scala(self) -> None:
        print(self.sides.java("examples.CifarForwardBackward", "after").stdout, end="")
