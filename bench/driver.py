"""Times a forward and backward pass in Ferrocaffe, called from Java, and in its peers, one after the other.

With `gpu`, `opencl`, `cpu`, `jobs` or `python` as the first argument, it measures those tables of docs/performance.md; --help
then lists other flags. A ratio is the peer's figure over Ferrocaffe's, so above 1 Ferrocaffe is ahead.
`java` and `ferrocaffe` are taken from the PATH, and Ferrocaffe's JARs from CLASSPATH.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

import cpu_families
import cpu_tables
import definitions
import gpu_tables
import jobs
import opencl_tables
import python_tables
from process import Failed
from report import Report, heading, row
from sides import Sides

LAYOUTS = ["nchw", "nhwc"]


def cores() -> int:
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "")
    allowed = len(os.sched_getaffinity(0))
    return allowed if quota == "max" else max(1, min(allowed, int(quota) // int(period)))


def print_host(threads: int) -> None:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    print(f"{model[1] if model else 'Unknown processor'}, {threads} threads. Times are in ms.", flush=True)


def new_parser(description: str | None, has_cpu_peers: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", default=sys.executable, help="an interpreter that has PyTorch")
    if has_cpu_peers:
        parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS, help="PyTorch's; the faster one counts")
        parser.add_argument("--caffe", default=os.environ.get("FERROCAFFE_REAL_CAFFE"), help="real Caffe's prefix")
    return parser


def measure_gpu(arguments: list[str], folder: Path, report: Report) -> None:
    parser = new_parser(gpu_tables.__doc__, has_cpu_peers=False)
    parser.add_argument("--parts", nargs="+", choices=gpu_tables.PARTS, default=gpu_tables.PARTS, help="default: all")
    nets = definitions.TRAINING | definitions.FAMILY_NETS
    parser.add_argument("--nets", nargs="+", choices=list(nets), help="for the tables; default: all")
    args = parser.parse_args(arguments)
    print_host(cores())
    gpu_tables.GpuTables(Sides(args.python), folder, report).measure(args.parts, args.nets, cores())


def measure_opencl(arguments: list[str], folder: Path, report: Report) -> None:
    parser = argparse.ArgumentParser(description=opencl_tables.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=opencl_tables.PARTS, default=opencl_tables.PARTS, help="default: all")
    parser.add_argument("--inference-python", default=sys.executable, help="an interpreter that has OpenCV")
    args = parser.parse_args(arguments)
    print_host(cores())
    opencl_tables.OpenClTables(Sides(sys.executable, args.inference_python, passes=3), folder, report).measure(args.parts)


def measure_cpu(arguments: list[str], folder: Path, report: Report) -> None:
    parser = new_parser(cpu_tables.__doc__, has_cpu_peers=True)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"default: {' '.join(cpu_tables.USUAL)}")
    parser.add_argument("--threads", type=int, default=cores(), help="default: the cores that the process may use")
    parser.add_argument("--passes", type=int, default=5, help="the fewest passes of which a time is the median")
    parser.add_argument("--inference-python", default=sys.executable, help="an interpreter that has the peers for inference")
    parser.add_argument("--nets", nargs="+", choices=list(definitions.FAMILY_NETS), help="for the families; default: all")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32], help="for the families")
    args = parser.parse_args(arguments)
    if not set(args.tables) <= set(cpu_tables.TABLES) or min(args.threads, args.passes, *args.batches) < 1:
        parser.error(f"the tables are {', '.join(cpu_tables.TABLES)}, and threads, passes and batches are at least 1")
    print_host(args.threads)
    sides = Sides(args.python, args.inference_python, args.caffe, args.passes)
    cases = cpu_families.Cases(args.nets or list(definitions.FAMILY_NETS), args.batches)
    cpu_tables.CpuTables(sides, folder, report, args.threads, args.layouts).measure(args.tables or cpu_tables.USUAL, cases)


def measure_jobs(arguments: list[str], folder: Path, report: Report) -> None:
    parser = new_parser(jobs.__doc__, has_cpu_peers=False)
    jobs.add_flags(parser, cores())
    args = parser.parse_args(arguments)
    if not set(args.parts) <= set(jobs.PARTS) or min(args.threads, args.seconds) <= 0:
        parser.error(f"the parts are {', '.join(jobs.PARTS)}, and threads and seconds are positive")
    sides = Sides(args.python, args.inference_python)
    args.device = args.device or ("gpu" if has_gpu(sides) else "cpu")
    if not args.no_torch:
        torch_version(sides, args.device)
    print_host(args.threads)
    jobs.measure(args, sides, folder, report)


def measure_python(arguments: list[str], folder: Path, report: Report) -> None:
    parser = argparse.ArgumentParser(description=python_tables.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "gpu"], help="default: the GPU if there is one")
    parser.add_argument("--nets", nargs="+", choices=list(python_tables.BATCHES), help="default: all")
    parser.add_argument("--caffe", default=os.environ.get("FERROCAFFE_REAL_CAFFE"), help="real Caffe's prefix")
    args = parser.parse_args(arguments)
    sides = Sides(sys.executable, caffe=args.caffe)
    device = args.device or ("gpu" if has_gpu(sides) else "cpu")
    print_host(cores())
    sides = sides.on_cpu(cores()) if device == "cpu" else sides
    python_tables.measure(sides, device, args.nets or list(python_tables.BATCHES), folder, report)


def has_gpu(sides: Sides) -> bool:
    try:
        return "GPU" in sides.run("nvidia-smi", "-L").stdout
    except Failed:
        return False


def torch_version(sides: Sides, device: str) -> str:
    try:
        probe = "import torch; print(torch.__version__, torch.cuda.is_available())"
        version, sees_gpu = sides.run(sides.torch_python, "-c", probe).stdout.split()[-2:]
    except Failed as error:
        sys.exit(f"{sides.torch_python} cannot import PyTorch; name another with --python.\n{error}")
    # bench_torch.py would quietly time the CPU.
    if device == "gpu" and sees_gpu != "True":
        sys.exit(f"The PyTorch of {sides.torch_python} sees no GPU; name another with --python.")
    return version


def measure_nets(arguments: list[str], folder: Path, report: Report) -> None:
    parser = new_parser(__doc__, has_cpu_peers=True)
    parser.add_argument("--device", choices=["cpu", "gpu"], help="default: the GPU if there is one")
    nets = definitions.TRAINING | definitions.INFERENCE | definitions.FAMILY_NETS
    parser.add_argument("--nets", nargs="+", choices=list(nets), help="default: five for training, three for inference")
    parser.add_argument("--inference", action="store_true", help="time the forward pass in the TEST phase")
    parser.add_argument("--modes", nargs="*", choices=["eager", "graph", "compiled"],
                        help="PyTorch's modes; default: graph on a GPU, eager on the CPU; none times Ferrocaffe alone")  # fmt: skip
    parser.add_argument("--precision", choices=["fp32", "tf32", "bf16", "fp16"], help="default: tf32 on a GPU, fp32 on the CPU")
    parser.add_argument("--batch", type=int, help="default: each net's own, which is smaller on the CPU")
    args = parser.parse_args(arguments)
    usual = definitions.INFERENCE if args.inference else definitions.TRAINING
    families = dict.fromkeys(definitions.FAMILY_NETS, {"gpu": 64, "cpu": 1}) if args.inference else definitions.FAMILY_NETS
    batches = families | usual
    if not set(args.nets or []) <= set(batches):
        parser.error(f"the nets for this kind of pass are {', '.join(batches)}")
    sides = Sides(args.python, caffe=args.caffe)
    device = args.device or ("gpu" if has_gpu(sides) else "cpu")
    precision = args.precision or ("tf32" if device == "gpu" else "fp32")
    modes = ["graph" if device == "gpu" else "eager"] if args.modes is None else args.modes
    torch = sides.with_environment(CUDA_VISIBLE_DEVICES="") if device == "cpu" else sides
    has_caffe = args.caffe and device == "cpu" and not args.inference
    if modes:
        report.notes.add(f"PyTorch {torch_version(sides, device)}")

    print_host(cores())
    peers = [*(f"PyTorch {mode}" for mode in modes), *(["Caffe"] if has_caffe else [])]
    heading(f"Net (batch), {precision}", "Ferrocaffe", "Warm-up, s", "Loss", *(cell for peer in peers for cell in (peer, "Ratio")))
    for name in args.nets or usual:
        batch = args.batch or batches[name][device]
        net = definitions.write(folder, name, batch, args.inference)
        commands = [torch.torch_timer(net, mode, precision, args.inference) for mode in modes]
        timers = [partial(torch.run, *command, "--layouts", *args.layouts) for command in commands]
        timers += [partial(sides.caffe_training, net, 5)] if has_caffe else []
        with report.attempting(name):
            ours = sides.time_net(net, device, precision, args.inference)
            report.note(ours)
            runs = [report.attempt(f"{name} in {peer}", timer) for peer, timer in zip(peers, timers, strict=True)]
            cells = [cell for run in runs for cell in report.against(ours, run, [])]
            row(f"{name} ({batch})", f"{ours.ms:.3f}", str(ours.figures["warmup_s"]), str(ours.figures["loss"]), *cells)


def main(arguments: list[str]) -> int:
    report = Report()
    with tempfile.TemporaryDirectory() as folder, report.attempting("the benchmark"):
        if arguments[:1] == ["gpu"]:
            measure_gpu(arguments[1:], Path(folder), report)
        elif arguments[:1] == ["opencl"]:
            measure_opencl(arguments[1:], Path(folder), report)
        elif arguments[:1] == ["cpu"]:
            measure_cpu(arguments[1:], Path(folder), report)
        elif arguments[:1] == ["jobs"]:
            measure_jobs(arguments[1:], Path(folder), report)
        elif arguments[:1] == ["python"]:
            measure_python(arguments[1:], Path(folder), report)
        else:
            measure_nets(arguments, Path(folder), report)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
