"""Times a forward and backward pass in Ferrocaffe, called from Java, and in its peers, one after the other.

A ratio is the peer's time over Ferrocaffe's, so above 1 Ferrocaffe is faster. PyTorch gets its better layout.
`java` is taken from the PATH, and Ferrocaffe's JARs from CLASSPATH.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import nets

HERE = Path(__file__).parent


class Failed(Exception):
    """One side could not be timed."""


def run(command: list[str], **environment: str) -> subprocess.CompletedProcess[str]:
    try:
        result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **environment}, check=False)
    except OSError as error:
        raise Failed(str(error)) from error
    if result.returncode != 0:
        raise Failed(result.stderr.strip()[-2000:] or f"exit status {result.returncode}")
    return result


def json_lines(output: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def has_gpu() -> bool:
    try:
        return "GPU" in run(["nvidia-smi", "-L"]).stdout
    except Failed:
        return False


def processor() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{model[1] if model else 'unknown processor'}, {len(os.sched_getaffinity(0))} cores"


def time_ferrocaffe(net: Path, args: argparse.Namespace) -> dict[str, Any]:
    command = ["java", f"-Dferrocaffe.precision={args.precision}", "org.ferrocaffe.bench.TimeNet", args.device, str(net)]
    command += ["inference"] if args.inference else []
    result = json_lines(run(command).stdout)[0]
    if result["precision"] != args.precision:
        raise Failed(f"it ran in {result['precision']}, not {args.precision}")
    return result


def time_torch(net: Path, mode: str, args: argparse.Namespace) -> float:
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if args.device == "cpu" else {}
    script = HERE / ("infer_torch.py" if args.inference else "bench_torch.py")
    command = [args.python, str(script), str(net), "--modes", mode, "--precisions", args.precision]
    return float(min(line["ms"] for line in json_lines(run([*command, "--layouts", *args.layouts], **hidden).stdout)))


def time_caffe(net: Path, args: argparse.Namespace) -> float:
    log = run([f"{args.caffe}/bin/caffe", "time", "-model", str(net), "-iterations", "5"]).stderr
    average = re.search(r"Average Forward-Backward: ([\d.]+) ms", log)
    if not average:
        raise Failed("caffe time printed no average")
    return float(average[1])


def compare(name: str, folder: Path, args: argparse.Namespace) -> str:
    """Prints one net's results, and returns the name of Ferrocaffe's device."""
    benchmark = args.benchmarks[name]
    batch = args.batch or (benchmark.gpu_batch if args.device == "gpu" else benchmark.cpu_batch)
    net = nets.write(name, benchmark, batch, folder)
    print(f"{name}, batch {batch}, {args.precision}", flush=True)
    ours = time_ferrocaffe(net, args)
    print(f"  {'Ferrocaffe':18}{ours['ms']:10.3f} ms   (warm-up {ours['warmup_s']} s, loss {ours['loss']})", flush=True)

    def report(peer: str, ms: float) -> None:
        print(f"  {peer:18}{ms:10.3f} ms   ratio {ms / ours['ms']:.2f}", flush=True)

    for mode in args.modes:
        report(f"PyTorch {mode}", time_torch(net, mode, args))
    if args.caffe and args.device == "cpu" and not args.inference:
        report("Caffe", time_caffe(net, args))
    return str(ours["device"])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "gpu"], help="default: the GPU if there is one")
    parser.add_argument("--nets", nargs="+", choices=list(nets.NETS | nets.INFERENCE_NETS), help="default: all")
    parser.add_argument("--inference", action="store_true", help="time the forward pass in the TEST phase")
    parser.add_argument("--modes", nargs="*", choices=["eager", "graph", "compiled"],
                        help="PyTorch's modes; default: graph on a GPU, eager on the CPU; none times Ferrocaffe alone")  # fmt: skip
    parser.add_argument("--precision", choices=["fp32", "tf32", "bf16"], help="default: tf32 on a GPU, fp32 on the CPU")
    parser.add_argument("--layouts", nargs="+", choices=["nchw", "nhwc"], default=["nchw", "nhwc"])
    parser.add_argument("--batch", type=int, help="default: each net's own, which is smaller on the CPU")
    parser.add_argument("--python", default=sys.executable, help="an interpreter that has PyTorch")
    parser.add_argument("--caffe", default=os.environ.get("FERROCAFFE_REAL_CAFFE"), help="real Caffe's prefix, a CPU peer")
    args = parser.parse_args()
    args.benchmarks = nets.INFERENCE_NETS if args.inference else nets.NETS
    args.nets = args.nets or list(args.benchmarks)
    if not set(args.nets) <= set(args.benchmarks):
        parser.error(f"the nets for this kind of pass are {', '.join(args.benchmarks)}")
    args.device = args.device or ("gpu" if has_gpu() else "cpu")
    args.precision = args.precision or ("tf32" if args.device == "gpu" else "fp32")
    if args.modes is None:
        args.modes = ["graph" if args.device == "gpu" else "eager"]
    return args


def torch_version(args: argparse.Namespace) -> str:
    try:
        probe = "import torch; print(torch.__version__, torch.cuda.is_available())"
        version, sees_gpu = run([args.python, "-c", probe]).stdout.split()[-2:]
    except Failed as error:
        sys.exit(f"{args.python} cannot import PyTorch; name another with --python.\n{error}")
    # bench_torch.py would quietly time the CPU.
    if args.device == "gpu" and sees_gpu != "True":
        sys.exit(f"The PyTorch of {args.python} sees no GPU; name another with --python.")
    return version


def main() -> int:
    args = parse_arguments()
    print(f"Host: {processor()}" + (f"; PyTorch {torch_version(args)}" if args.modes else ""), flush=True)
    devices = set()
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        for name in args.nets:
            try:
                devices.add(compare(name, Path(folder), args))
            except Failed as error:
                failures += 1
                print(f"  failed: {error}", flush=True)
    print(f"Device: {', '.join(devices) or 'none ran'}. A ratio above 1 means that Ferrocaffe is faster.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
