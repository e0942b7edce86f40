"""Runs each side of cpu.py in a process of its own, with one thread count, and notes its peak memory."""

from __future__ import annotations

import json
import os
import re
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent

TIME_CPU = "org.ferrocaffe.bench.TimeCpu"

Command = Sequence[object]

# Each side's turns at inference, and the pause before one, in which the other side's threads stop spinning.
TURNS = 41
PAUSE_SECONDS = 0.1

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


class Process:
    """One side. Its errors join its output."""

    def __init__(self, command: Command, threads: int) -> None:
        limits = dict.fromkeys(["FERROCAFFE_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(threads))
        self.name, self.output = command[0], ""
        try:
            self.child = subprocess.Popen(
                list(map(str, command)), env={**os.environ, **limits, "CUDA_VISIBLE_DEVICES": ""},
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
            )  # fmt: skip
        except OSError as error:
            raise Failed(str(error)) from error

    def wait_until_ready(self) -> None:
        for line in self.child.stdout or []:
            if line.strip() == "ready":
                return
            self.output += line
        self.finish()
        raise Failed(f"{self.name} ended before its turn")

    def take_turn(self) -> None:
        print(file=self.child.stdin, flush=True)
        self.wait_until_ready()

    def finish(self) -> tuple[str, float]:
        """The output, and the peak memory in MiB."""
        if self.child.stdin:
            self.child.stdin.close()
        self.output += "".join(self.child.stdout or [])
        _, status, usage = os.wait4(self.child.pid, 0)
        self.child.returncode = os.waitstatus_to_exitcode(status)
        if self.child.returncode != 0:
            raise Failed(self.output.strip()[-1000:] or f"{self.name} ended with status {self.child.returncode}")
        return self.output, usage.ru_maxrss / 1024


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
        return Process(command, self.threads).finish()

    def report(self, *command: object) -> Run:
        return self.read_report(*self.execute(*command))

    def read_report(self, output: str, mib: float) -> Run:
        facts: dict[str, Any] = json.loads([line for line in output.splitlines() if line.startswith("{")][-1])
        self.names.update([facts.pop("by")] if "by" in facts else [])
        return Run(**{"ms": 0, **facts}, mib=mib)

    def side_by_side(self, *commands: Command) -> list[Run]:
        """Inference in short turns, so that all sides meet the same moods of a shared host."""
        processes: list[Process] = []
        try:
            for command in commands:
                processes.append(Process(command, self.threads))
                processes[-1].wait_until_ready()
            for process in processes * TURNS:
                time.sleep(PAUSE_SECONDS)
                process.take_turn()
            return [self.read_report(*process.finish()) for process in processes]
        finally:
            for process in processes:
                process.child.kill()

    def java(self, *arguments: object) -> Run:
        return self.report("java", TIME_CPU, *arguments)

    def train(self, net: Path) -> Run:
        return self.java("train", net, self.passes)

    def predictor(self, model: Deployed) -> Command:
        return ["java", TIME_CPU, "predict", model.definition, self.passes, model.weights, *model.input_arguments()]

    def torch(self, net: Path, layouts: list[str]) -> Run:
        return self.report(self.torch_python, HERE / "cpu_peers.py", "torch", net, self.passes, *layouts)

    def opencv(self, model: Deployed) -> Command:
        arguments = [model.definition, self.passes, model.weights, *model.input_arguments()]
        return [self.inference_python, HERE / "cpu_peers.py", "opencv", *arguments]

    def onnxruntime(self, model: Deployed) -> Command:
        exported = model.weights.with_suffix(".onnx")
        self.execute("ferrocaffe", "export", "-model", model.definition, "-weights", model.weights, exported)
        arguments = [exported, self.passes, *model.input_arguments()]
        return [self.inference_python, HERE / "cpu_peers.py", "onnxruntime", *arguments]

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
