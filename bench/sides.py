"""The command lines of Ferrocaffe and of its peers."""

from __future__ import annotations

import json
import re
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from process import Command, Failed, Process, Run

HERE = Path(__file__).parent

TIME_CPU = "org.ferrocaffe.bench.TimeCpu"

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


@dataclass(frozen=True)
class Deployed:
    """A trained model and an input for it, as little-endian f32."""

    definition: Path
    weights: Path
    input: Path
    shape: list[int]

    def input_arguments(self) -> list[object]:
        return [self.input, "x".join(map(str, self.shape))]


@dataclass(frozen=True)
class Sides:
    torch_python: str
    inference_python: str = ""
    caffe: str | None = None
    # The fewest timed passes of the CPU's tables.
    passes: int = 0
    environment: dict[str, str] = field(default_factory=dict)

    def with_environment(self, **variables: object) -> Sides:
        return replace(self, environment=self.environment | {name: str(value) for name, value in variables.items()})

    def on_cpu(self, threads: int) -> Sides:
        limits = dict.fromkeys(["FERROCAFFE_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], threads)
        return self.with_environment(CUDA_VISIBLE_DEVICES="", **limits)

    def start(self, *command: object) -> Process:
        return Process(command, self.environment)

    def run(self, *command: object) -> Run:
        return self.start(*command).finish()

    def side_by_side(self, *commands: Command, turns: int = TURNS) -> list[Run]:
        """Inference in short turns, so that a shared host's changes of speed reach all sides alike."""
        processes: list[Process] = []
        try:
            for command in commands:
                processes.append(self.start(*command))
                require_ready(processes[-1])
            for process in processes * turns:
                time.sleep(PAUSE_SECONDS)
                process.start_turn()
                require_ready(process)
            return [process.finish() for process in processes]
        finally:
            for process in processes:
                process.child.kill()

    def java(self, program: str, *arguments: object, precision: str = "tf32") -> Run:
        return self.run(*java_command(program, *arguments, precision=precision))

    def net_timer(self, net: Path, device: str, precision: str, inference: bool) -> Command:
        """Through the JavaCPP API, by the method of `torch_timer`."""
        return java_command("bench.TimeNet", device, net, *(["inference"] if inference else []), precision=precision)

    def time_net(self, net: Path, device: str, precision: str, inference: bool) -> Run:
        run = self.run(*self.net_timer(net, device, precision, inference))
        require_precision(run, precision)
        return run

    def torch_timer(self, net: Path, mode: str, precision: str, inference: bool) -> Command:
        script = HERE / ("infer_torch.py" if inference else "bench_torch.py")
        return [self.torch_python, script, net, "--modes", mode, "--precisions", precision]

    def train(self, net: Path) -> Run:
        return self.run("java", TIME_CPU, "train", net, self.passes)

    def write_weights(self, model: Deployed) -> int:
        """Returns the multiply-adds of one pass."""
        return self.run("java", TIME_CPU, "weights", model.definition, model.weights).figures["products"]

    def predictor(self, model: Deployed, precision: str = "fp32") -> Command:
        return [
            "java",
            f"-Dferrocaffe.precision={precision}",
            TIME_CPU,
            "predict",
            model.definition,
            self.passes,
            model.weights,
            *model.input_arguments(),
        ]

    def torch_training(self, net: Path, layouts: list[str]) -> Run:
        """By the method of `train`."""
        return self.run(self.torch_python, HERE / "cpu_peers.py", "torch", net, self.passes, *layouts)

    def opencv(self, model: Deployed) -> Command:
        arguments = [model.definition, self.passes, model.weights, *model.input_arguments()]
        return [self.inference_python, HERE / "cpu_peers.py", "opencv", *arguments]

    def export(self, model: Deployed) -> Path:
        exported = model.weights.with_suffix(".onnx")
        self.run("ferrocaffe", "export", "-model", model.definition, "-weights", model.weights, exported)
        return exported

    def peer(self, name: str, *arguments: object) -> Command:
        return [self.inference_python, HERE / "cpu_peers.py", name, *arguments]

    def onnxruntime(self, model: Deployed) -> Command:
        return self.peer("onnxruntime", self.export(model), self.passes, *model.input_arguments())

    def real_caffe(self, *arguments: object) -> Run:
        if not self.caffe:
            raise Failed("real Caffe is absent; name its prefix with --caffe")
        return self.run(f"{self.caffe}/bin/caffe", *arguments)

    def caffe_training(self, net: Path, iterations: int) -> Run:
        run = self.real_caffe("time", "-model", net, "-iterations", iterations)
        average = re.search(r"Average Forward-Backward: ([\d.]+) ms", run.stderr)
        if not average:
            raise Failed("caffe time printed no average")
        return replace(run, stdout=json.dumps({"ms": float(average[1])}))

    def solver_mibs(self, net: Path) -> tuple[float, float]:
        """The peak memory of `ferrocaffe train` and of `caffe train`, with one solver."""
        solver = net.with_suffix(".solver")
        rule = 'base_lr: 0.001 momentum: 0.9 weight_decay: 0.0005 lr_policy: "fixed" max_iter: 3'
        solver.write_text(f"net: {json.dumps(str(net))} {rule} snapshot_after_train: false solver_mode: CPU")
        return self.run("ferrocaffe", "train", "-solver", solver).mib, self.real_caffe("train", "-solver", solver).mib

    def caffe_inference_mib(self, model: Deployed) -> float:
        return self.real_caffe("test", "-model", model.definition, "-weights", model.weights, "-iterations", 1).mib

    def core_peak_gflops(self, folder: Path) -> float:
        (folder / "peak.c").write_text(PEAK_PROGRAM)
        self.run("cc", "-O3", "-march=native", "-ffp-contract=fast", "-o", folder / "peak", folder / "peak.c")
        return float(self.run(folder / "peak").stdout)


def java_command(program: str, *arguments: object, precision: str) -> Command:
    return ["java", f"-Dferrocaffe.precision={precision}", f"org.ferrocaffe.{program}", *arguments]


def require_precision(run: Run, precision: str) -> None:
    if run.figures["precision"] != precision:
        raise Failed(f"it ran in {run.figures['precision']}, not {precision}")


def require_ready(process: Process) -> None:
    if not process.wait_until_ready():
        process.finish()
        raise Failed(f"{process.name} ended before its turn")
