"""Judges the NEON microkernels by LLVM's models of Arm cores, since emulation says nothing of speed.

The assembly is that of rust/cpu, with v0 symbols. For each core the table gives two percentages of a loop's cycles:
those in which the vector pipes are busy, and those in which they multiply and add. The difference is ReLU and the data
of stores, which pass through the same pipes. Loads are taken to hit L1.

It fails if any loop spills, or if a full tile's loop copies vectors or is busy less than the target, but for MISSES.
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

TARGET = 85

# The known misses, each with the figure below which it must not fall. A depthwise convolution uses a loaded vector for
# few multiply-adds, so the models run out of dispatch slots. The N1's has three, of which a load takes two.
MISSES = {
    "depthwise 3x3, stride 1, 4x7": {"neoverse-n1": 67},
    "depthwise 3x3, stride 2, 4x7": {"neoverse-n1": 51, "neoverse-v1": 74, "neoverse-v2": 77},
    "depthwise 5x5, stride 1, 4x2": {"neoverse-n1": 65},
    "depthwise 5x5, stride 2, 4x2": {"neoverse-n1": 56, "neoverse-v1": 81, "neoverse-v2": 80},
    "depthwise wgrad 3x3, stride 1, 4x7": {"neoverse-n1": 68},
    "depthwise wgrad 3x3, stride 2, 4x7": {"neoverse-n1": 49, "neoverse-v1": 71, "neoverse-v2": 75},
    "depthwise wgrad 5x5, stride 1, 4x2": {"neoverse-n1": 60, "neoverse-v1": 83, "neoverse-v2": 79},
    "depthwise wgrad 5x5, stride 2, 4x2": {"neoverse-n1": 54, "neoverse-v1": 74, "neoverse-v2": 74},
}

# The judged loops: three tiles of the GEMM in two directions, and two windows and two strides of depthwise and its wgrad.
EXPECTED = 3 * 2 + 2 * 2 * 2


@dataclass(frozen=True)
class Core:
    name: str
    pipes: str
    """A pattern for the model's names of the vector pipes."""
    multiply_adds: int
    """Of whole vectors, in a cycle."""


# LLVM has one model for Cortex-A57 to A78, with the A72's 64-bit pipes. The A76 is the N1's twin.
CORES = [
    Core("neoverse-n1", r"N1UnitV\d", 2),
    Core("neoverse-v1", r"V1UnitV\d", 4),
    Core("neoverse-v2", r"V2UnitV\d", 4),
    Core("cortex-a72", r"A57Unit[WX]", 1),
    Core("cortex-a710", r"N2UnitV\d", 2),
]

Code = list[str]


def count(code: Code, pattern: str) -> int:
    return sum(1 for instruction in code if re.match(pattern, instruction))


def multiply_adds(code: Code) -> int:
    return count(code, r"fmla v")


@dataclass
class Block:
    code: Code = field(default_factory=list)
    successors: list[str] = field(default_factory=list)


def blocks_of(body: str) -> dict[str, Block]:
    """A function's basic blocks by their labels. The first is its entry."""
    block = Block()
    blocks, falls_through = {"entry": block}, True

    def start(label: str) -> Block:
        if falls_through:
            block.successors.append(label)
        return blocks.setdefault(label, Block())

    for number, line in enumerate(body.splitlines()):
        line = " ".join(re.sub(r"//.*|/\*.*", "", line).split())
        if line.startswith(".LBB"):
            block, falls_through = start(line.rstrip(":")), True
        elif line and not line.startswith("."):
            block.code.append(line)
            if re.match(r"(b|b\.\w+|[ct]bn?z|br|ret)( |$)", line):
                block.successors += re.findall(r"\.LBB\w+", line)
                falls_through = not re.match(r"(b|br|ret)( |$)", line)
                block, falls_through = start(f"line {number}"), True
    return blocks


@dataclass
class Loop:
    path: Code
    """One iteration: the shortest of those with the most multiply-adds, and with ReLU if it has one."""
    spills: int
    """The instructions that touch the stack, on any path."""


def loops_of(blocks: dict[str, Block]) -> Iterator[Loop]:
    """The innermost loops that multiply and add."""
    latches: dict[str, set[str]] = {}
    order: list[str] = []  # Each block after its successors, but for the ways back.

    def visit(label: str, above: set[str]) -> None:
        for successor in blocks[label].successors:
            if successor in above:
                latches.setdefault(successor, set()).add(label)
            elif successor not in order:
                visit(successor, above | {successor})
        order.append(label)

    def merit(code: Code) -> tuple[int, int, int]:
        return multiply_adds(code), count(code, "fmax"), -len(code)

    visit("entry", {"entry"})
    found: list[str] = []
    for header in (label for label in order if label in latches):
        # For each block of the loop, the best way to the end of the iteration.
        ways: dict[str, Code] = {}
        for label in order[: order.index(header) + 1]:
            rests = [ways[successor] for successor in blocks[label].successors if successor in ways]
            if label in latches[header]:
                rests.append([])
            if rests:
                ways[label] = blocks[label].code + max(rests, key=merit)
        if multiply_adds(ways[header]) and not any(inner in ways for inner in found):
            found.append(header)
            everything = [instruction for label in ways for instruction in blocks[label].code]
            yield Loop(ways[header], count(everything, r".*\b(sp|x29)\b"))


@dataclass(frozen=True, order=True)
class Microkernel:
    name: str
    is_judged: bool
    """Smaller tiles only finish the edges of a result, and some have too few sums to hide a multiply-add's latency."""


def gemm(rows: int, vectors: int, loop: Loop) -> Microkernel:
    """The loops of a tile are told apart by their steps."""
    steps = multiply_adds(loop.path) // (rows * vectors)
    kind = {4: "lanes along rows", 2: "lanes across rows"}.get(steps, "leftover steps")
    return Microkernel(f"GEMM {rows}x{4 * vectors}, {kind}", steps > 1 and rows >= 6 and vectors >= 2)


def microkernels(llvm: Path, assembly: str) -> Iterator[tuple[Microkernel, Loop]]:
    functions = re.findall(r"^(_R\w+):\n(.*?)^\.Lfunc_end", assembly, re.MULTILINE | re.DOTALL)
    names = run([llvm / "llvm-cxxfilt"], "\n".join(symbol for symbol, _ in functions)).splitlines()
    for name, (_, body) in zip(names, functions):
        if tile := re.search(r"Microkernel>::tiles(?:::)?<[\w:]+Neon, (\d+), (\d+)>", name):
            for loop in loops_of(blocks_of(body)):
                yield gemm(int(tile[1]), int(tile[2]), loop), loop
        elif tile := re.search(r"Tiles<(\d+), (\d+), (\d+), (\d+)>>::(convolve|add_wgrad)::<[\w:]+Neon>", name):
            side, stride, rows, columns, method = tile.groups()
            kind = "depthwise" if method == "convolve" else "depthwise wgrad"
            title = f"{kind} {side}x{side}, stride {stride}, {rows}x{columns}"
            for loop in loops_of(blocks_of(body)):
                yield Microkernel(title, rows == "4" and columns != "1"), loop


def run(command: list[Path | str], given: str) -> str:
    return subprocess.run(command, input=given, stdout=subprocess.PIPE, text=True, check=True).stdout


@dataclass(frozen=True, order=True)
class Use:
    """Percentages of the cycles."""

    busy: float
    multiplying: float


def simulate(llvm: Path, core: Core, loops: list[Loop]) -> list[Use]:
    regions = "".join("# LLVM-MCA-BEGIN\n" + "\n".join(loop.path) + "\n# LLVM-MCA-END\n" for loop in loops)
    flags = ["-mtriple=aarch64", f"-mcpu={core.name}", "-iterations=100", "-instruction-info=false", "-json"]
    report = json.loads(run([llvm / "llvm-mca", *flags], regions))
    pipes = [index for index, name in enumerate(report["TargetInfo"]["Resources"]) if re.fullmatch(core.pipes, name)]
    uses = []
    for loop, region in zip(loops, report["CodeRegions"]):
        cycles = region["SummaryView"]["TotalCycles"] / region["SummaryView"]["Iterations"]
        # The totals follow the last instruction.
        pressures = region["ResourcePressureView"]["ResourcePressureInfo"]
        totals = (row for row in pressures if row["InstructionIndex"] == len(loop.path))
        busy = sum(row["ResourceUsage"] for row in totals if row["ResourceIndex"] in pipes) / len(pipes)
        uses.append(Use(100 * busy / cycles, 100 * multiply_adds(loop.path) / core.multiply_adds / cycles))
    return uses


def judge(llvm: Path, kernel: Microkernel, copies: list[Loop]) -> Iterator[str]:
    """Prints a row for the worst of a loop's copies, and yields its faults."""
    if any(count(loop.path, r"(mov|dup|ld1r) (\{ )?v") for loop in copies):
        yield f"{kernel.name} copies or broadcasts vectors"
    row = f"{kernel.name:36}"
    for core in CORES:
        use = min(simulate(llvm, core, copies))
        row += f"{use.busy:8.0f}{'*' if use.busy < TARGET else ' '}{use.multiplying:4.0f}"
        least = MISSES.get(kernel.name, {}).get(core.name, TARGET)
        if use.busy < least:
            yield f"{kernel.name} keeps the pipes of {core.name} {use.busy:.1f}% busy, not {least}%"
    print(row)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loops", action="store_true", help="print the instructions of the judged loops")
    parser.add_argument("llvm", type=Path, help="the folder of llvm-mca")
    parser.add_argument("assembly", type=Path, nargs="+")
    arguments = parser.parse_args()
    found: dict[Microkernel, list[Loop]] = {}
    for kernel, loop in microkernels(arguments.llvm, "".join(path.read_text() for path in arguments.assembly)):
        found.setdefault(kernel, []).append(loop)
    judged = sorted(kernel for kernel in found if kernel.is_judged)
    faults = [f"{kernel.name} spills" for kernel in sorted(found) if any(loop.spills for loop in found[kernel])]
    if len(judged) != EXPECTED:
        faults.append(f"found {len(judged)} loops to judge, not {EXPECTED}")
    print(f"{'% busy, % multiplying':36}" + "".join(f"{core.name:>13}" for core in CORES))
    for kernel in judged:
        faults += judge(arguments.llvm, kernel, found[kernel])
        if arguments.loops:
            print("".join(f"    {instruction}\n" for instruction in found[kernel][0].path))
    print(f"* misses the target of {TARGET}%. {len(found) - len(judged)} loops for edges were checked for spills only.")
    for fault in faults:
        print(f"error: {fault}", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
