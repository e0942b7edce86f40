"""Measures Ferrocaffe on the CPU, called from Java, beside its peers, and prints Markdown tables.

All sides get the same number of threads. A ratio is the peer's figure over Ferrocaffe's, so above 1 Ferrocaffe is ahead.
Memory is the peak resident size of a whole process, in MiB.

  training   forward and backward, against PyTorch and Caffe
  opencv     the models in FERROCAFFE_SHARED/pretrained on their stored inputs, against OpenCV 4
  onnx       three classifiers at batch 1, against ONNX Runtime on Ferrocaffe's export
  memory     training and ResNet-50 inference, against Caffe
  growth     time and memory at ten times the batch
  large      ResNet-50 training at batch 64, against PyTorch; for many cores
  scaling    ResNet-50 training at batch 16 on 1, 2, 4... threads; for many cores
"""

from __future__ import annotations

import argparse
import array
import dataclasses
import json
import math
import os
import random
import re
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import nets
from cpu_runs import Deployed, Failed, Run, Sides

IMAGE = [3, 224, 224]


def row(*cells: object) -> None:
    texts = [f"{cell:.{max(0, 2 - int(math.log10(cell or 1) // 1))}f}" if isinstance(cell, float) else str(cell) for cell in cells]
    print("| " + " | ".join(texts) + " |", flush=True)


def heading(*cells: str) -> None:
    print("\n| " + " | ".join(cells) + " |\n" + "|---" * len(cells) + "|", flush=True)


def in_turns(*measures: Callable[[], Run], rounds: int = 3) -> list[Run]:
    """Each side's median run of several. They take turns, since a shared host changes its speed within seconds."""
    turns = [[measure() for measure in measures] for _ in range(rounds)]
    return [sorted(runs, key=lambda run: run.ms)[rounds // 2] for runs in zip(*turns, strict=True)]


class Benchmarks:
    def __init__(self, sides: Sides, folder: Path, layouts: list[str]) -> None:
        self.sides, self.folder, self.layouts = sides, folder, layouts
        self.failures: list[str] = []
        self.peak: float | None = None

    def attempt(self, measure: Callable[[], Run]) -> Run | None:
        """A peer that fails leaves a gap in its table, and the run goes on."""
        try:
            return measure()
        except Failed as error:
            self.failures.append(str(error))
            return None

    def share_of_peak(self, products: int, ms: float) -> str:
        try:
            self.peak = self.peak or self.sides.peak_gflops(self.folder)
        except Failed:
            return "unknown"
        return f"{2e-6 * products / ms / self.peak:.0%}"

    def training_net(self, name: str, batch: int) -> Path:
        return nets.write(name, nets.NETS[name], batch, self.folder / str(batch))

    def classifier(self, name: str, batch: int) -> tuple[Deployed, int]:
        """A benchmark net without its loss, with weights from its fillers and a random input; and its multiply-adds."""
        lines = nets.INFERENCE_NETS[name].build(batch).lines[:-1]
        dims = " ".join(f"dim: {size}" for size in [batch, *IMAGE])
        lines[1] = f'layer {{ name: "data" type: "Input" top: "data" input_param {{ shape {{ {dims} }} }} }}'
        definition, weights, data = (self.folder / f"{name}-deploy{suffix}" for suffix in (".prototxt", ".caffemodel", ".f32"))
        definition.write_text("\n".join(lines) + "\n")
        data.write_bytes(array.array("f", (random.gauss(0, 1) for _ in range(batch * math.prod(IMAGE)))).tobytes())
        return Deployed(definition, weights, data, [batch, *IMAGE]), self.sides.java("weights", definition, weights).products

    def pretrained(self, folder: Path) -> Deployed:
        stored = (folder / "tensors.safetensors").read_bytes()
        start = 8 + int.from_bytes(stored[:8], "little")
        tensor = next(tensor for name, tensor in json.loads(stored[8:start]).items() if name.startswith("input/"))
        data = self.folder / "input.f32"
        data.write_bytes(stored[start:][slice(*tensor["data_offsets"])])
        return Deployed(folder / "deploy.prototxt", folder / "weights.caffemodel", data, tensor["shape"])

    def against(self, ours: Run, peer: Run | None, ratios: list[float]) -> list[object]:
        """The peer's time and the ratio. A peer that reports a result must agree with ours."""
        if peer and peer.result and not math.isclose(peer.result, ours.result, rel_tol=1e-3):
            raise Failed(f"the norm of the outputs is {ours.result}, but the peer's is {peer.result}")
        ratios += [peer.ms / ours.ms] if peer else []
        return [peer.ms, ratios[-1]] if peer else ["failed", ""]

    def training(self) -> None:
        heading("Net (batch)", "Ferrocaffe", "Of the peak", "PyTorch", "Ratio", "Caffe", "Ratio")
        to_torch: list[float] = []
        to_caffe: list[float] = []
        for name, benchmark in nets.NETS.items():
            self.training_row(name, benchmark.cpu_batch, to_torch, to_caffe)
        row("Geometric mean", "", "", "", mean(to_torch), "", mean(to_caffe))

    def training_row(self, name: str, batch: int, to_torch: list[float], to_caffe: list[float]) -> None:
        net = self.training_net(name, batch)
        ours = self.sides.train(net)
        torch, caffe = self.attempt(lambda: self.sides.torch(net, self.layouts)), self.attempt(lambda: self.sides.caffe_training(net))
        times = [*self.against(ours, torch, to_torch), *self.against(ours, caffe, to_caffe)]
        row(f"{name} ({batch})", ours.ms, self.share_of_peak(ours.products, ours.ms), *times)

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
            row(f"{folder.name} ({model.input_arguments()[1]})", ours.ms, *self.against(ours, theirs, ratios))
        row("Geometric mean", "", "", mean(ratios))

    def onnx(self) -> None:
        heading("Net (batch)", "Ferrocaffe", "Of the peak", "ONNX Runtime", "Ratio")
        for name in ("mobilenet", "googlenet", "resnet50"):
            model, products = self.classifier(name, 1)
            ours, theirs = self.sides.side_by_side(self.sides.predictor(model), self.sides.onnxruntime(model))
            row(f"{name} (1)", ours.ms, self.share_of_peak(products, ours.ms), *self.against(ours, theirs, []))

    def memory(self) -> None:
        heading("Training (batch)", "`ferrocaffe train`", "`caffe train`", "Ratio", "From Java", "Of that, blobs and plans")
        for name, benchmark in nets.NETS.items():
            net = self.training_net(name, benchmark.cpu_batch)
            (ours, caffe), java = self.sides.solver_mibs(net), self.sides.train(net)
            row(f"{name} ({benchmark.cpu_batch})", ours, caffe, caffe / ours, java.mib, java.held_mib)
        row("A JVM that only prints its version", "", "", "", self.sides.execute("java", "-version")[1], "")
        heading("Inference (batch)", "From Java", "`caffe test`", "Ratio")
        for batch in (1, 10):
            model = self.classifier("resnet50", batch)[0]
            ours, caffe = self.sides.side_by_side(self.sides.predictor(model))[0].mib, self.sides.caffe_inference_mib(model)
            row(f"resnet50 ({batch})", ours, caffe, caffe / ours)

    def growth(self) -> None:
        heading("Training (batches)", "ms", "ms", "Growth", "MiB", "MiB", "Growth")
        for name, batch in (("cifar10_quick", 100), ("googlenet", 2), ("resnet50", 2)):
            files = [self.training_net(name, size) for size in (batch, 10 * batch)]
            small, large = in_turns(*(partial(self.sides.train, file) for file in files))
            times, sizes = [small.ms, large.ms, large.ms / small.ms], [small.mib, large.mib, large.mib / small.mib]
            row(f"{name} ({batch}, {10 * batch})", *times, *sizes)

    def large(self) -> None:
        heading("Net (batch)", "Ferrocaffe", "Of the peak", "PyTorch", "Ratio")
        net = self.training_net("resnet50", 64)
        ours = self.sides.train(net)
        torch = self.attempt(lambda: self.sides.torch(net, self.layouts))
        row("resnet50 (64)", ours.ms, self.share_of_peak(ours.products, ours.ms), *self.against(ours, torch, []))

    def scaling(self) -> None:
        heading("Threads", "resnet50 (16)", "Speed-up")
        net, most = self.training_net("resnet50", 16), self.sides.threads
        times = []
        for threads in sorted({most, *(2**power for power in range(most.bit_length()))}):
            times.append(dataclasses.replace(self.sides, threads=threads, passes=1).train(net).ms)
            row(threads, times[-1], times[0] / times[-1])


def mean(ratios: list[float]) -> object:
    return statistics.geometric_mean(ratios) if ratios else ""


def cores() -> int:
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "")
    allowed = len(os.sched_getaffinity(0))
    return allowed if quota == "max" else max(1, min(allowed, int(quota) // int(period)))


def main() -> int:
    usual, for_many_cores = ["training", "opencv", "onnx", "memory", "growth"], ["large", "scaling"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"default: {' '.join(usual)}")
    parser.add_argument("--threads", type=int, default=cores(), help="default: the cores that the process may use")
    parser.add_argument("--passes", type=int, default=5, help="the fewest passes of which a time is the median")
    parser.add_argument("--layouts", nargs="+", choices=["nchw", "nhwc"], default=["nchw", "nhwc"], help="PyTorch's")
    parser.add_argument("--python", default=sys.executable, help="an interpreter that has PyTorch")
    parser.add_argument("--inference-python", default=sys.executable, help="one that has OpenCV 4 and ONNX Runtime")
    parser.add_argument("--caffe", default=os.environ.get("FERROCAFFE_REAL_CAFFE"), help="real Caffe's prefix")
    args = parser.parse_args()
    if not set(args.tables) <= set(usual + for_many_cores) or min(args.threads, args.passes) < 1:
        parser.error(f"the tables are {', '.join(usual + for_many_cores)}, and threads and passes are at least 1")

    processor = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    print(f"{processor[1] if processor else 'Unknown processor'}, {args.threads} threads. Times are in ms.", flush=True)
    sides = Sides(args.threads, args.passes, args.python, args.inference_python, args.caffe)
    with tempfile.TemporaryDirectory() as folder:
        benchmarks = Benchmarks(sides, Path(folder), args.layouts)
        for table in args.tables or usual:
            try:
                getattr(benchmarks, table)()
            except Failed as error:
                benchmarks.failures.append(f"{table}: {error}")
    print("\n" + "; ".join(sorted(sides.names)) + (f". The peak is {benchmarks.peak:.0f} GFLOP/s." if benchmarks.peak else ""))
    for failure in dict.fromkeys(benchmarks.failures):
        print(f"failed: {failure}", file=sys.stderr)
    return 1 if benchmarks.failures else 0


if __name__ == "__main__":
    sys.exit(main())
