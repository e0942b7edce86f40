"""Measures all GPU figures of docs/performance.md in one run, beside torch.compile with CUDA graphs.

PyTorch compiles its nets side by side, which takes minutes on 16 cores. Meanwhile one process at a time has the card, to
choose its kernels and to be timed. Rows are printed as they arrive, and in order at the end. GFLOP and GB are the floors
of floors.py. Ferrocaffe starts on an empty cache, unless FERROCAFFE_CACHE_DIR names one.
"""

from __future__ import annotations

import json
import os
import random
import struct
from pathlib import Path

import definitions
from gpu_cases import CASES, TITLES
from gpu_comparison import Comparison
from report import Report
from sides import Sides

PARTS = [*TITLES, "start", "update", "lmdb", "cifar-scala"]


class GpuTables:
    def __init__(self, sides: Sides, folder: Path, report: Report) -> None:
        self.sides = sides.with_environment(FERROCAFFE_CACHE_DIR=os.environ.get("FERROCAFFE_CACHE_DIR") or folder / "cache")
        self.folder = folder
        self.report = report

    def measure(self, parts: list[str], nets: list[str] | None, cores: int) -> None:
        cases = [case for case in CASES if case.table in parts and (not nets or case.net in nets)]
        Comparison(cases, self.sides, self.folder, self.report).measure(cores)
        others = {"start": self.start, "update": self.update, "lmdb": self.lmdb, "cifar-scala": self.cifar_scala}
        for part, measure in others.items():
            if part in parts:
                print()
                with self.report.attempting(part):
                    measure()

    def start(self) -> None:
        net = definitions.write(self.folder, "resnet50", definitions.TRAINING["resnet50"]["gpu"])
        sides = self.sides.with_environment(FERROCAFFE_CACHE_DIR=self.folder / "start-cache")
        for state in ("cold", "warm"):
            ours = sides.time_net(net, "gpu", "tf32", inference=False).figures
            seconds = f"{ours['first_s']} s to the end of the first pass, {ours['warmup_s']} s to that of the fifth"
            print(f"ResNet-50 on a {state} cache: {seconds} ({ours['device']})", flush=True)

    def update(self) -> None:
        *layers, loss = definitions.lines("resnet50", definitions.TRAINING["resnet50"]["gpu"])
        # `Update` subtracts the whole gradient, which must not ruin the weights.
        layers.append(loss.replace("loss_weight: 1", "loss_weight: 1e-6"))
        solver = self.folder / "update.prototxt"
        solver.write_text(f'base_lr: 0.01 momentum: 0.9 lr_policy: "fixed" net_param {{ {" ".join(layers)} }}')
        ours = self.sides.java("bench.TimeUpdate", solver).figures
        by_hand = f"ForwardBackward takes {ours['apply_update_ms']} with ApplyUpdate, and {ours['update_ms']} with Update"
        print(f"ResNet-50's solver step takes {ours['ms']} ms; {by_hand}", flush=True)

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
        print(self.sides.java("examples.CifarForwardBackward", "after").stdout, end="", flush=True)
