"""Prints Markdown tables, and at their end what ran and what failed."""

from __future__ import annotations

import contextlib
import math
import statistics
import sys
from collections.abc import Callable, Iterator

from process import Failed, Run


def heading(*cells: str) -> None:
    print("\n| " + " | ".join(cells) + " |\n" + "|---" * len(cells) + "|", flush=True)


def row(*cells: object) -> None:
    """Floats get three significant digits."""
    texts = [f"{cell:.{max(0, 2 - int(math.log10(cell or 1) // 1))}f}" if isinstance(cell, float) else str(cell) for cell in cells]
    print("| " + " | ".join(texts) + " |", flush=True)


def mean(ratios: list[float]) -> object:
    return statistics.geometric_mean(ratios) if ratios else ""


class Report:
    def __init__(self) -> None:
        self.failures: list[str] = []
        # The devices and the peers' versions.
        self.notes: set[str] = set()

    @contextlib.contextmanager
    def attempting(self, what: str) -> Iterator[None]:
        """A failure leaves a gap in the tables, and the benchmark goes on."""
        try:
            yield
        except Failed as error:
            self.failures.append(what)
            print(f"failed: {what}: {error}", file=sys.stderr, flush=True)

    def attempt(self, what: str, measure: Callable[[], Run]) -> Run | None:
        with self.attempting(what):
            return measure()
        return None

    def note(self, run: Run) -> None:
        self.notes.update(run.figures[key] for key in ("by", "device") if key in run.figures)

    def against(self, ours: Run, peer: Run | None, ratios: list[float]) -> list[object]:
        """The cells with the peer's time and the ratio. A peer that reports a result must agree with ours."""
        self.note(ours)
        if not peer:
            return ["failed", ""]
        self.note(peer)
        result = peer.figures.get("result")
        if result and not math.isclose(result, ours.figures["result"], rel_tol=1e-3):
            raise Failed(f"the norm of the outputs is {ours.figures['result']}, but the peer's is {result}")
        ratios.append(peer.ms / ours.ms)
        return [peer.ms, ratios[-1]]

    def finish(self) -> int:
        """Returns the exit status."""
        print("\n" + "; ".join(sorted(self.notes)))
        if self.failures:
            print(f"These failed: {', '.join(self.failures)}", file=sys.stderr)
        return 1 if self.failures else 0
