"""Solvers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from ferrocaffe import _native
from ferrocaffe.errors import StateError

from ._context import not_negative, shard
from ._nccl import NCCL
from ._net import Net, Path
from .proto import caffe_pb2

Callback = Callable[[], object]

# The fields that only the constructor reads.
_FIXED = frozenset("""
    type solver_type net net_param train_net train_net_param test_net test_net_param train_state test_state weights random_seed
""".split())


class Settings:
    """A solver's `SolverParameter`. Setting a field takes effect at once; a repeated one is a tuple, to be set whole."""

    _solver: _native.Handle

    def __init__(self, solver: _native.Handle) -> None:
        vars(self)["_solver"] = solver

    def _message(self) -> Any:
        return caffe_pb2.SolverParameter.FromString(_native.solver_param(self._solver))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._message(), name)
        return tuple(value) if hasattr(value, "extend") else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED:
            raise StateError(f"a solver's {name} cannot change once it is built")
        message = self._message()
        if hasattr(getattr(message, name), "extend"):
            getattr(message, name)[:] = value
        else:
            setattr(message, name, value)
        _native.solver_set_param(self._solver, message.SerializeToString())

    def __str__(self) -> str:
        return str(self._message())


class Solver:
    """The solver that a file defines. As in Caffe, it runs in the thread's mode, whatever `solver_mode` says."""

    _TYPE: ClassVar[str | None] = None

    net: Net
    test_nets: list[Net]
    """They share the weights of `net`."""
    param: Settings

    def __init__(self, solver_file: Path) -> None:
        own = shard()
        self._handle = _native.solver_load(solver_file, self._TYPE, own.rank, own.count)
        self.net, *self.test_nets = map(Net._of, _native.solver_nets(self._handle))
        self.param = Settings(self._handle)
        self._on_start: list[Callback] = []
        self._on_gradients_ready: list[Callback] = []

    @property
    def iter(self) -> int:
        """The number of iterations done."""
        return _native.solver_iteration(self._handle)

    @property
    def lr(self) -> float:
        """The learning rate of the next update."""
        return _native.solver_learning_rate(self._handle)

    def step(self, iterations: int) -> None:
        """Runs iterations, with the tests and snapshots that fall due. Ctrl-C ends it between two."""
        self._run(not_negative(iterations, "the number of iterations"))

    def solve(self, resume_file: Path | None = None) -> None:
        """Trains until `max_iter` or Ctrl-C, and then writes a snapshot unless `snapshot_after_train` is false."""
        if resume_file is not None:
            self.restore(resume_file)
        self._run(None)

    def _run(self, iterations: int | None) -> float | None:
        return _native.solver_run(self._handle, iterations, _in_turn(self._on_start), _in_turn(self._on_gradients_ready))

    def apply_update(self) -> None:
        """Updates the weights from their diffs. The iteration is not counted."""
        _native.solver_apply_update(self._handle)

    def snapshot(self) -> None:
        _native.solver_snapshot(self._handle)

    def restore(self, state_file: Path) -> None:
        _native.solver_restore(self._handle, state_file)

    def share_weights(self, net: Net) -> None:
        """Makes another net use the weights that are being trained."""
        net.share_with(self.net)

    def add_callback(self, on_start: Callback | NCCL | None, on_gradients_ready: Callback | None = None) -> None:
        """Calls one function before each iteration's passes, and the other before its update.

        Given an `NCCL`, the solver averages its gradients with that group's, before any `on_gradients_ready`.
        """
        if isinstance(on_start, NCCL):
            on_start._average_gradients()
            return
        if not all(callback is None or callable(callback) for callback in (on_start, on_gradients_ready)):
            raise TypeError("add_callback takes two functions without arguments, or an NCCL")
        self._on_start += filter(None, [on_start])
        self._on_gradients_ready += filter(None, [on_gradients_ready])


def _in_turn(callbacks: list[Callback]) -> Callback | None:
    return (lambda: [callback() for callback in callbacks]) if callbacks else None


class SGDSolver(Solver):
    """Momentum SGD, whatever `type` the file gives. Each subclass likewise has its own rule."""

    _TYPE = "SGD"


class NesterovSolver(SGDSolver):
    _TYPE = "Nesterov"


class AdaGradSolver(SGDSolver):
    _TYPE = "AdaGrad"


class RMSPropSolver(SGDSolver):
    _TYPE = "RMSProp"


class AdaDeltaSolver(SGDSolver):
    _TYPE = "AdaDelta"


class AdamSolver(SGDSolver):
    _TYPE = "Adam"


_CLASSES = {kind._TYPE: kind for kind in [SGDSolver] + SGDSolver.__subclasses__()}


def get_solver(solver_file: Path) -> Solver:
    """The solver of the file's `type`."""
    solver = Solver(solver_file)
    solver.__class__ = _CLASSES[_native.solver_algorithm(solver._handle)]
    return solver
