"""Measures all GPU figures of docs/performance.md in one run, beside torch.compile with CUDA graphs.

PyTorch compiles its nets side by side, which takes a few minutes on 16 cores, and they all stay on the card: that needs
about 80 GiB. Then each net is timed alone, first PyTorch's and then Ferrocaffe's. A ratio is PyTorch's time over ours.
`java` and `ferrocaffe` are taken from the PATH, and Ferrocaffe's JARs from CLASSPATH.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import statistics
import struct
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nets
from compare import HERE, Failed, json_lines, run

Figures = dict[str, Any]


@dataclass(frozen=True)
class Case:
    table: str
    net: str
    batch: int
    precision: str

    @property
    def is_inference(self) -> bool:
        return self.table == "inference"

    def write(self, folder: Path) -> Path:
        benchmark = (nets.INFERENCE_NETS if self.is_inference else nets.NETS)[self.net]
        return nets.write(self.net, benchmark, self.batch, folder / f"{self.table}-{self.batch}")


CASES = [
    *(Case(precision, name, net.gpu_batch, precision) for precision in ("tf32", "bf16") for name, net in nets.NETS.items()),
    *(Case("inference", name, batch, "tf32") for batch in (1, 64) for name in nets.INFERENCE_NETS),
]


class Peer:
    """PyTorch's side of one case. It prepares in the background, and is timed when asked."""

    def __init__(self, case: Case, folder: Path, python: str) -> None:
        script = HERE / ("infer_torch.py" if case.is_inference else "bench_torch.py")
        command = [python, str(script), str(case.write(folder)), "--modes", "compiled", "--precisions", case.precision]
        self.errors = folder / f"{case.table}-{case.batch}-{case.net}.errors"
        with self.errors.open("w") as errors:
            self.process = subprocess.Popen(
                [*command, "--take-turns", str(folder / "turn")],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True,
            )  # fmt: skip

    def wait_until_ready(self) -> None:
        for line in self.process.stdout or []:
            if line.strip() == "ready":
                return

    def time(self) -> Figures:
        output, _ = self.process.communicate("\n" if self.process.poll() is None else None)
        if self.process.returncode != 0:
            raise Failed(self.errors.read_text().strip()[-2000:])
        return json_lines(output)[0]


def java(program: str, *arguments: str, cache: Path, precision: str = "tf32") -> str:
    command = ["java", f"-Dferrocaffe.precision={precision}", f"org.ferrocaffe.{program}", *arguments]
    return run(command, FERROCAFFE_CACHE_DIR=str(cache)).stdout


def time_ours(case: Case, folder: Path, cache: Path) -> Figures:
    arguments = ["gpu", str(case.write(folder)), *(["inference"] if case.is_inference else [])]
    return json_lines(java("bench.TimeNet", *arguments, cache=cache, precision=case.precision))[0]


def compare(cases: list[Case], folder: Path, python: str) -> bool:
    """Prints a line for each case, and each table's geometric mean. Returns whether all ran."""
    # The nets that take longest to compile come last in the list, and should get their turn first.
    peers = {case: Peer(case, folder, python) for case in sorted(cases, key=lambda case: (case.is_inference, -cases.index(case)))}
    ratios: dict[str, list[float]] = {}
    try:
        for peer in peers.values():
            peer.wait_until_ready()
        print(f"{'':10}{'net (batch)':22}{'ours, ms':>10}{'PyTorch':>10}{'ratio':>7}{'ours, MiB':>11}{'PyTorch':>9}", flush=True)
        for case in cases:
            title = f"{case.table:10}{f'{case.net} ({case.batch})':22}"
            try:
                theirs, ours = peers[case].time(), time_ours(case, folder, folder / "cache")
            except Failed as error:
                print(f"{title}failed: {error}", flush=True)
                continue
            ratios.setdefault(case.table, []).append(theirs["ms"] / ours["ms"])
            times = f"{ours['ms']:10.3f}{theirs['ms']:10.3f}{ratios[case.table][-1]:7.2f}"
            print(f"{title}{times}{ours['mib']:11}{theirs['peak_mib']:9}", flush=True)
    finally:
        for peer in peers.values():
            peer.process.kill()
    for table, values in ratios.items():
        print(f"{table:10}{f'geometric mean of {len(values)}':42}{statistics.geometric_mean(values):7.2f}", flush=True)
    return sum(map(len, ratios.values())) == len(cases)


def time_start(folder: Path) -> None:
    case = Case("start", "resnet50", nets.NETS["resnet50"].gpu_batch, "tf32")
    for state in ("cold", "warm"):
        ours = time_ours(case, folder, folder / "start-cache")
        seconds = f"{ours['first_s']} s to the end of the first pass, {ours['warmup_s']} s to that of the fifth"
        print(f"ResNet-50 on a {state} cache: {seconds} ({ours['device']})", flush=True)


def time_feeding(folder: Path) -> None:
    """LeNet's solver on one resident batch, and on an LMDB of random images."""
    images, batch, database = 60_000, nets.NETS["lenet"].gpu_batch, folder / "lmdb"
    (folder / "images").write_bytes(struct.pack(">4I", 0x803, images, 28, 28) + random.randbytes(images * 28 * 28))
    (folder / "labels").write_bytes(struct.pack(">2I", 0x801, images) + bytes(random.choices(range(10), k=images)))
    run(["ferrocaffe", "convert_mnist_data", str(folder / "images"), str(folder / "labels"), str(database)])
    name, resident, *layers = nets.lenet(batch).lines
    source = f"data_param {{ source: {json.dumps(str(database))} backend: LMDB batch_size: {batch} }}"
    fed = f'layer {{ name: "data" type: "Data" top: "data" top: "label" transform_param {{ scale: 0.00390625 }} {source} }}'
    rule = 'base_lr: 0.01 momentum: 0.9 weight_decay: 0.0005 lr_policy: "inv" gamma: 0.0001 power: 0.75'
    times = []
    for first in (resident, fed):
        (folder / "solver.prototxt").write_text(f"{rule} net_param {{ {' '.join([name, first, *layers])} }}")
        times.append(json_lines(java("bench.TimeSolver", str(folder / "solver.prototxt"), cache=folder / "cache"))[0]["ms"])
    print(f"LeNet's solver: {times[0]} ms on resident data, {times[1]} ms from an LMDB: {times[0] / times[1]:.0%}", flush=True)


def main() -> int:
    parts = ["tf32", "bf16", "inference", "start", "lmdb", "founding"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="default: all")
    parser.add_argument("--python", default=sys.executable, help="an interpreter that has PyTorch")
    args = parser.parse_args()
    cases = [case for case in CASES if case.table in args.parts]
    # Otherwise each of PyTorch's processes starts a compiler for every core.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            all_ran = not cases or compare(cases, folder, args.python)
            if "start" in args.parts:
                time_start(folder)
            if "lmdb" in args.parts:
                time_feeding(folder)
            if "founding" in args.parts:
                print(java("examples.CifarForwardBackward", "after", cache=folder / "cache"), end="")
        except Failed as error:
            sys.exit(f"failed: {error}")
    return 0 if all_ran else 1


if __name__ == "__main__":
    sys.exit(main())
