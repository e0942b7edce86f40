"""Runs each side of cpu.py in a process of its own, with one thread count, and notes its peak memory."""

from __future__ import annotations

import json
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent

# Independent multiply-adds on the widest vectors that Ferrocaffe would use. It prints their best rate in GFLOP/s.
PEAK_PROGRAM = r"""
#include <stdio.h>
#include <time.h>
#ifdef __AVX512F__
typedef float vector __attribute__((vector_size(64)));
#else
typedef float vector __attribute__((vector_size(32)));
#endif
enum { SUMS = 12, STEPS = 2000000 };
volatile vector opaque;
static double now(void) { struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); return t.tv_sec + t.tv_nsec / 1e9; }
int main(void) {
    double best = 0;
    for (int round = 0; round < 50; round++) {
        vector sums[SUMS], factor = opaque, addend = opaque;
        for (int i = 0; i < SUMS; i++) sums[i] = opaque;
        double start = now();
        for (int step = 0; step < STEPS; step++)
#pragma GCC unroll 12
            for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * factor + addend;
        for (int i = 0; i < SUMS; i++) opaque = sums[i];
        double rate = 2e-9 * STEPS * SUMS * (sizeof(vector) / sizeof(float)) / (now() - start);
        if (rate > best) best = rate;
    }
    printf("%f\n", best);
}
"""


class Failed(Exception):
    """One side could not be measured."""


@dataclass(frozen=True)
class Run:
    ms: float
    # The process's peak resident memory.
    mib: float
    # The loss, or the norm of the outputs.
    result: float = 0
    # The multiply-adds of one pass.
    products: int = 0
    # What Ferrocaffe's blobs and plans hold, without the JVM.
    held_mib: float = 0


@dataclass(frozen=True)
class Deployed:
    """A trained model and an input for it, as little-endian f32."""

    definition: Path
    weights: Path
    input: Path
    shape: list[int]

    def input_arguments(self) -> list[object]:
        return [self.input, "x".join(map(str, self.shape))]


@dataclass
class Sides:
    threads: int
    passes: int
    torch_python: str
    inference_python: str
    caffe: str | None
    # What has run, with its version.
    names: set[str] = field(default_factory=set)

    def execute(self, *command: object) -> tuple[str, float]:
        """The output, and the peak memory in MiB."""
        threads = dict.fromkeys(["FERROCAFFE_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(self.threads))
        environment = {**os.environ, **threads, "CUDA_VISIBLE_DEVICES": ""}
        with tempfile.TemporaryFile("w+") as log:
            try:
                process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
            except OSError as error:
                raise Failed(str(error)) from error
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            log.seek(0)
            output = log.read()
        if process.returncode != 0:
            raise Failed(output.strip()[-1000:] or f"{command[0]} ended with status {process.returncode}")
        return output, usage.ru_maxrss / 1024

    def report(self, *command: object) -> Run:
        output, mib = self.execute(*command)
        facts: dict[str, Any] = json.loads([line for line in output.splitlines() if line.startswith("{")][-1])
        self.names.update([facts.pop("by")] if "by" in facts else [])
        return Run(**{"ms": 0, **facts}, mib=mib)

    def java(self, *arguments: object) -> Run:
        return self.report("java", "org.ferrocaffe.bench.TimeCpu", *arguments)

    def train(self, net: Path) -> Run:
        return self.java("train", net, self.passes)

    def predict(self, model: Deployed) -> Run:
        return self.java("predict", model.definition, self.passes, model.weights, *model.input_arguments())

    def torch(self, net: Path, layouts: list[str]) -> Run:
        return self.report(self.torch_python, HERE / "cpu_peers.py", "torch", net, self.passes, *layouts)

    def opencv(self, model: Deployed) -> Run:
        arguments = [model.definition, self.passes, model.weights, *model.input_arguments()]
        return self.report(self.inference_python, HERE / "cpu_peers.py", "opencv", *arguments)

    def onnxruntime(self, model: Deployed) -> Run:
        exported = model.weights.with_suffix(".onnx")
        self.execute("ferrocaffe", "export", "-model", model.definition, "-weights", model.weights, exported)
        arguments = [exported, self.passes, *model.input_arguments()]
        return self.report(self.inference_python, HERE / "cpu_peers.py", "onnxruntime", *arguments)

    def real_caffe(self, *arguments: object) -> tuple[str, float]:
        if not self.caffe:
            raise Failed("real Caffe is absent; name its prefix with --caffe")
        return self.execute(f"{self.caffe}/bin/caffe", *arguments)

    def caffe_training(self, net: Path) -> Run:
        log, mib = self.real_caffe("time", "-model", net, "-iterations", min(self.passes, 3))
        average = re.search(r"Average Forward-Backward: ([\d.]+) ms", log)
        if not average:
            raise Failed("caffe time printed no average")
        return Run(float(average[1]), mib)

    def solver_mibs(self, net: Path) -> tuple[float, float]:
        """The peak memory of `ferrocaffe train` and of `caffe train`, with one solver."""
        solver = net.with_suffix(".solver")
        rule = 'base_lr: 0.001 momentum: 0.9 weight_decay: 0.0005 lr_policy: "fixed" max_iter: 3'
        solver.write_text(f"net: {json.dumps(str(net))} {rule} snapshot_after_train: false solver_mode: CPU")
        return self.execute("ferrocaffe", "train", "-solver", solver)[1], self.real_caffe("train", "-solver", solver)[1]

    def caffe_inference_mib(self, model: Deployed) -> float:
        return self.real_caffe("test", "-model", model.definition, "-weights", model.weights, "-iterations", 1)[1]

    def peak_gflops(self, folder: Path) -> float:
        """One core's rate, times the threads."""
        (folder / "peak.c").write_text(PEAK_PROGRAM)
        self.execute("cc", "-O3", "-march=native", "-ffp-contract=fast", "-o", folder / "peak", folder / "peak.c")
        return self.threads * float(self.execute(folder / "peak")[0])
