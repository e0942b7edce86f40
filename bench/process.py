"""Runs one side of a benchmark in a process of its own, and reads what it measured."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Command = Sequence[object]


class Failed(Exception):
    """One side could not be measured."""


@dataclass(frozen=True)
class Run:
    """A process that has ended well."""

    stdout: str
    stderr: str
    # Its peak resident memory.
    mib: float

    @property
    def figures(self) -> dict[str, Any]:
        """The line of JSON that it printed; of several, the one with the least time."""
        lines = [json.loads(line) for line in self.stdout.splitlines() if line.startswith("{")]
        if not lines:
            raise Failed(f"no figures were printed: {(self.stdout + self.stderr).strip()[-2000:]}")
        return min(lines, key=lambda line: line.get("ms", 0))

    @property
    def ms(self) -> float:
        return float(self.figures["ms"])


class Process:
    """A side that takes turns prints `ready`, and then waits for a line of input before each turn."""

    def __init__(self, command: Command, environment: Mapping[str, str]) -> None:
        self.name = command[0]
        self.stdout = ""
        # A pipe would fill, and stop the process, while another one is being waited for.
        self.stderr = tempfile.TemporaryFile("w+", errors="replace")
        try:
            self.child = subprocess.Popen(
                list(map(str, command)), env={**os.environ, **environment},
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.stderr, text=True,
            )  # fmt: skip
        except OSError as error:
            raise Failed(str(error)) from error

    def wait_until_ready(self) -> bool:
        """Returns false if the process has ended instead."""
        for line in self.child.stdout or []:
            if line.strip() == "ready":
                return True
            self.stdout += line
        return False

    def start_turn(self) -> None:
        # `finish` tells why a process has ended.
        with contextlib.suppress(BrokenPipeError):
            if self.child.stdin:
                os.write(self.child.stdin.fileno(), b"\n")

    def finish(self) -> Run:
        if self.child.stdin:
            self.child.stdin.close()
        self.stdout += "".join(self.child.stdout or [])
        _, status, usage = os.wait4(self.child.pid, 0)
        self.child.returncode = os.waitstatus_to_exitcode(status)
        with self.stderr:
            self.stderr.seek(0)
            run = Run(self.stdout, self.stderr.read(), usage.ru_maxrss / 1024)
        if self.child.returncode != 0:
            raise Failed(f"{self.name} ended with status {self.child.returncode}: {(run.stdout + run.stderr).strip()[-2000:]}")
        return run
