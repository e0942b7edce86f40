"""Times the GPU's cases in Ferrocaffe and in PyTorch, and prints each row as soon as it has both sides."""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path

import definitions
import floors
from gpu_cases import TITLES, Case
from process import Failed, Run
from report import Report, heading, mean, row
from sides import Sides, require_precision
from turns import Job, Outcome, Turns

COLUMNS = ["Ferrocaffe", "PyTorch", "Ratio", "MiB", "PyTorch's MiB", "Family"]
FLOOR_COLUMNS = ["GFLOP", "GB"]
TRAINING_MEANS = {"the five classic nets": definitions.TRAINING, "the families": definitions.FAMILY_NETS}


def rank(case: Case) -> int:
    """The tables in their order, and last the nets of no family in bf16."""
    return list(TITLES).index(case.table) + (case.table == "bf16" and case.net not in definitions.FAMILY_NETS)


def columns(table: str) -> list[str]:
    return [f"{TITLES[table]} (batch)", *COLUMNS, *([] if table == "inference" else FLOOR_COLUMNS)]


class Comparison:
    def __init__(self, cases: list[Case], sides: Sides, folder: Path, report: Report) -> None:
        self.cases = cases
        self.sides = sides
        self.folder = folder
        self.report = report
        self.start = time.monotonic()
        # None stands for a failure.
        self.ours: dict[Case, Run | None] = {}
        self.theirs: dict[Case, Run | None] = {}
        self.open_table = ""

    def measure(self, cores: int) -> None:
        # The deepest nets take longest to compile.
        deepest_first = sorted(self.cases, key=lambda case: -len(definitions.lines(case.net, case.batch)))
        jobs = {self.our_job(case): case for case in self.cases} | {self.their_job(case): case for case in deepest_first}
        for outcome in Turns(list(jobs), cores).outcomes():
            case = jobs[outcome.job]
            self.record(case, outcome)
            if self.is_done(case):
                self.print_row(case)
                if all(self.is_done(other) for other in self.cases if other.table == case.table):
                    self.print_means(case.table)
        if self.cases:
            print(f"\nThe same in order, after {time.monotonic() - self.start:.0f} s:", flush=True)
            self.print_in_order()

    def net(self, case: Case) -> Path:
        return definitions.write(self.folder, case.net, case.batch, case.is_inference)

    def our_job(self, case: Case) -> Job:
        command = self.sides.net_timer(self.net(case), "gpu", case.precision, case.is_inference)
        return Job(command, self.sides.environment, rank(case), compiles=False)

    def their_job(self, case: Case) -> Job:
        # Otherwise each of its processes starts a compiler and a thread for every core.
        compilers = os.environ.get("TORCHINDUCTOR_COMPILE_THREADS", 4)
        sides = self.sides.with_environment(TORCHINDUCTOR_COMPILE_THREADS=compilers, OMP_NUM_THREADS=1)
        command = sides.torch_timer(self.net(case), "compiled", case.precision, case.is_inference)
        return Job([*command, "--take-turns"], sides.environment, rank(case), compiles=True)

    def record(self, case: Case, outcome: Outcome) -> None:
        """Logs the time too: a run may be cut off before the other side has its own."""
        side, runs = ("PyTorch", self.theirs) if outcome.job.compiles else ("Ferrocaffe", self.ours)
        what = f"{side}'s {case.title} in {case.table}"
        runs[case] = None
        with self.report.attempting(what):
            run = outcome.result
            if isinstance(run, Failed):
                raise run
            require_precision(run, case.precision)
            self.report.note(run)
            runs[case] = run
            when = f"{time.monotonic() - self.start:.0f} s, turn of {outcome.seconds:.0f} s"
            print(f"[{when}] {what}: {run.ms} ms", file=sys.stderr, flush=True)

    def is_done(self, case: Case) -> bool:
        return case in self.ours and case in self.theirs

    def ratio(self, case: Case) -> float | None:
        ours, theirs = self.ours[case], self.theirs[case]
        return theirs.ms / ours.ms if ours and theirs else None

    def print_row(self, case: Case) -> None:
        if self.open_table != case.table:
            self.open_table = case.table
            heading(*columns(case.table))
        ours, theirs = self.ours[case], self.theirs[case]
        times = [f"{run.ms:.3f}" if run else "failed" for run in (ours, theirs)]
        sizes = [run.figures.get(key, "") if run else "" for run, key in ((ours, "mib"), (theirs, "peak_mib"))]
        cells = [case.title, *times, self.ratio(case) or "", *sizes, case.family]
        if not case.is_inference:
            least = floors.training(case.net, case.batch, element_bytes=2 if case.precision == "bf16" else 4)
            cells += [least.gflop, least.gb]
        row(*cells)

    def print_means(self, table: str) -> None:
        cases = [case for case in self.cases if case.table == table]
        subsets = {} if table == "inference" else TRAINING_MEANS
        groups = {name: [case for case in cases if case.net in nets] for name, nets in subsets.items()} | {"all": cases}
        for name, members in groups.items():
            ratios = [ratio for case in members if (ratio := self.ratio(case))]
            gap = f" (only {len(ratios)} of {len(members)})" if len(ratios) < len(members) else ""
            cells = [f"Geometric mean of {name}{gap}", "", "", mean(ratios)]
            row(*cells, *[""] * (len(columns(table)) - len(cells)))

    def print_in_order(self) -> None:
        self.open_table = ""
        for table in dict.fromkeys(case.table for case in self.cases):
            for case in self.cases:
                if case.table == table:
                    self.print_row(case)
            self.print_means(table)
