"""The mode, the random seed, the log, and a process's place among several that train together."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

from ferrocaffe import _native
from ferrocaffe.errors import ArgumentError

TRAIN = 0
TEST = 1


def set_mode_cpu() -> None:
    """Runs this thread's later passes on the CPU. Threads that have chosen no mode follow the latest choice."""
    _native.set_mode(False)


def set_mode_gpu() -> None:
    """Runs this thread's later passes on the GPU, or raises `DeviceError`."""
    _native.set_mode(True)


def set_device(device_id: int) -> None:
    """Chooses the GPU, and checks that it works. The mode stays."""
    _native.set_device(not_negative(device_id, "the GPU's number"))


def set_random_seed(seed: int) -> None:
    """Seeds this thread's fillers, random layers and shuffles."""
    _native.set_random_seed(not_negative(seed, "the seed"))


def not_negative(number: int, noun: str) -> int:
    if number < 0:
        raise ArgumentError(f"{noun} is {number}, but must not be negative")
    return number


def layer_type_list() -> list[str]:
    return _native.layer_types()


def init_log(level: int | None = None, stderr: bool = True) -> None:
    """Level 1 shows only warnings and errors, and 2 only errors. The log always goes to standard error."""
    if level is not None:
        _native.set_log_level(level)


def log(text: str) -> None:
    _native.log_text(text)


def has_nccl() -> bool:
    """Whether a GPU and NCCL are usable. It starts the GPU's driver."""
    return _native.has_nccl()


@dataclass
class Shard:
    rank: int = 0
    count: int = 1


_chosen = Shard()


def shard() -> Shard:
    """`ferrocaffe train` builds the net of each GPU under its own."""
    being_built = _native.shard_being_built()
    return Shard(*being_built) if being_built else replace(_chosen)


def solver_rank() -> int:
    return shard().rank


def solver_count() -> int:
    return shard().count


def set_solver_rank(rank: int) -> None:
    """Of later solvers. Only those of rank 0 log, test and write snapshots."""
    _chosen.rank = not_negative(rank, "the solver's rank")


def set_solver_count(count: int) -> None:
    """The data layers of later training nets divide their samples among so many ranks."""
    _chosen.count = not_negative(count, "the number of solvers")


def set_multiprocess(multiprocess: bool) -> None:
    """Has no effect: Python layers run whether the ranks are threads or processes."""


class Timer:
    """A stopwatch. A pass has ended on the GPU too when it returns."""

    def __init__(self) -> None:
        self._started: float | None = None
        self._seconds = 0.0

    def start(self) -> None:
        if self._started is None:
            self._started = time.perf_counter()

    def stop(self) -> None:
        if self._started is not None:
            self._seconds, self._started = time.perf_counter() - self._started, None

    @property
    def ms(self) -> float:
        """The length of the latest run, which this ends."""
        self.stop()
        return 1e3 * self._seconds
