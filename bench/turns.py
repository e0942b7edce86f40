"""Gives one process at a time the card, while those that must compile first do so side by side on the other cores."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from process import Command, Failed, Run

# No process compiles on these, so that a launch-bound net is timed as on an idle host.
RESERVED_CORES = 2
# Those that wait hold memory, on the host and on the card. This many may compile or wait, for each core that compiles.
ALIVE_PER_CORE = 2
NICENESS = 10
COMPILE_LIMIT_SECONDS = 1200.0
TURN_LIMIT_SECONDS = 180.0
POLL_SECONDS = 0.05


@dataclass(frozen=True, eq=False)
class Job:
    command: Command
    environment: Mapping[str, str]
    # The lowest goes first.
    rank: int
    # It starts early, prints `ready` when it needs the card, and waits for a line of input. Others start in their turn.
    compiles: bool


@dataclass(frozen=True)
class Outcome:
    job: Job
    result: Run | Failed
    # For how long it held the card.
    seconds: float = 0


class Started:
    """Its output goes to files: a pipe stays open, and blocks its reader, while a dead process's workers live."""

    def __init__(self, job: Job, limit_seconds: float) -> None:
        self.job = job
        self.deadline = time.monotonic() + limit_seconds
        self.stdout, self.stderr = tempfile.TemporaryFile(), tempfile.TemporaryFile()
        self.child = subprocess.Popen(
            list(map(str, job.command)), env={**os.environ, **job.environment},
            stdin=subprocess.PIPE, stdout=self.stdout, stderr=self.stderr, bufsize=0,
        )  # fmt: skip

    def pin(self, cores: list[int]) -> None:
        with contextlib.suppress(OSError):
            for thread in Path(f"/proc/{self.child.pid}/task").iterdir():
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(int(thread.name), cores)

    def is_ready(self) -> bool:
        return "ready" in contents(self.stdout.fileno()).splitlines()

    def is_over(self) -> bool:
        return self.child.poll() is not None or time.monotonic() > self.deadline

    def start_turn(self) -> None:
        self.deadline = time.monotonic() + TURN_LIMIT_SECONDS
        with contextlib.suppress(BrokenPipeError):
            if self.child.stdin:
                self.child.stdin.write(b"\n")
                self.child.stdin.close()

    def finish(self) -> Run | Failed:
        """Kills it if it still runs."""
        status = self.child.poll()
        self.child.kill()
        self.child.wait()
        with self.stdout, self.stderr:
            run = Run(contents(self.stdout.fileno()), contents(self.stderr.fileno()), mib=0)
        how = "ran out of time" if status is None else f"ended with status {status}"
        return run if status == 0 else Failed(f"{self.job.command[0]} {how}: {(run.stdout + run.stderr).strip()[-2000:]}")


def contents(descriptor: int) -> str:
    """Leaves the offset, which the writer shares, where it is."""
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")


class Turns:
    """Within a rank, jobs start in the order given, and one that has compiled gets the card before one that has not started."""

    def __init__(self, jobs: list[Job], cores: int) -> None:
        allowed = sorted(os.sched_getaffinity(0))
        self.reserved = allowed[-RESERVED_CORES:]
        self.shared = allowed[:-RESERVED_CORES] or allowed
        self.slots = max(1, cores - RESERVED_CORES)
        self.unstarted = sorted(jobs, key=lambda job: job.rank)
        self.compiling: list[Started] = []
        self.waiting: list[Started] = []
        self.holder: Started | None = None
        self.turn_start = 0.0
        self.ended: list[Outcome] = []

    def outcomes(self) -> Iterator[Outcome]:
        """One for each job, as they end."""
        try:
            while self.unstarted or self.alive():
                self.collect()
                self.start_compiling()
                if not self.holder:
                    self.give_turn()
                yield from self.ended
                self.ended.clear()
                time.sleep(POLL_SECONDS)
        finally:
            for process in self.alive():
                process.finish()

    def alive(self) -> list[Started]:
        return [*self.compiling, *self.waiting, *([self.holder] if self.holder else [])]

    def start(self, job: Job, limit_seconds: float) -> Started | None:
        self.unstarted.remove(job)
        try:
            return Started(job, limit_seconds)
        except OSError as error:
            self.ended.append(Outcome(job, Failed(str(error))))
            return None

    def collect(self) -> None:
        if self.holder and self.holder.is_over():
            self.ended.append(Outcome(self.holder.job, self.holder.finish(), time.monotonic() - self.turn_start))
            self.holder = None
        for process in list(self.compiling):
            if process.is_ready():
                self.compiling.remove(process)
                self.waiting.append(process)
            elif process.is_over():
                self.compiling.remove(process)
                self.ended.append(Outcome(process.job, process.finish()))

    def start_compiling(self) -> None:
        room = min(self.slots, ALIVE_PER_CORE * self.slots - len(self.waiting)) - len(self.compiling)
        for job in [job for job in self.unstarted if job.compiles][:room]:
            if process := self.start(job, COMPILE_LIMIT_SECONDS):
                # Its threads and workers, which start later, inherit both.
                process.pin(self.shared)
                with contextlib.suppress(OSError):
                    os.setpriority(os.PRIO_PROCESS, process.child.pid, NICENESS + 3 * job.rank)
                self.compiling.append(process)

    def give_turn(self) -> None:
        ready = min(self.waiting, key=lambda process: process.job.rank, default=None)
        job = next((job for job in self.unstarted if not job.compiles), None)
        self.turn_start = time.monotonic()
        if ready and (not job or ready.job.rank <= job.rank):
            self.waiting.remove(ready)
            # Only root could take its niceness back, so it gets the cores on which nothing competes.
            ready.pin(self.reserved)
            ready.start_turn()
            self.holder = ready
        elif job:
            self.holder = self.start(job, TURN_LIMIT_SECONDS)
