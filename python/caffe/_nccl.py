"""Training in several processes, each with a GPU."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ferrocaffe import _native

from ._context import solver_count, solver_rank

if TYPE_CHECKING:
    from ._solver import Solver


class NCCL:
    """One solver's place in a group. The constructor returns when all `solver_count()` ranks have called it."""

    def __init__(self, solver: Solver, uid: bytes) -> None:
        self._solver = solver
        self._handle = _native.group_join(solver._handle, uid, solver_rank(), solver_count())

    @staticmethod
    def new_uid() -> bytes:
        """Names a new group. It starts the GPU's driver, so start the ranks with `spawn`, or before."""
        return _native.group_new_id()

    def bcast(self) -> None:
        """Gives all ranks the weights of rank 0."""
        _native.group_broadcast(self._handle)

    def _average_gradients(self) -> None:
        _native.group_average(self._handle)
