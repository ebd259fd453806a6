"""Finds the rows that make a step fail."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tfrobust.core.training.batches import Batch
from tfrobust.core.training.step.failure import StepFailed

# When so many rows have failed and none has passed, the fault is not that of a few samples.
_MOST_FAILURES = 16


class BadRowSearch:
    """Halves a batch that has failed, until one row is left.

    Each trial has the shape of the batch, so that nothing is traced or compiled for it: the rows
    on trial are filled up with ones that have passed, or else with copies of themselves.

    Args:
        batch: The batch.
        trial: Tries a batch without leaving a trace, and returns how it failed, if it did.
        suspects: The rows to try first, since their samples have failed before.

    Attributes:
        culprits: The rows that fail on their own, and how.
    """

    def __init__(
        self, batch: Batch, trial: Callable[[Batch], StepFailed | None], suspects: Sequence[int]
    ) -> None:
        self.culprits: dict[int, StepFailed] = {}
        self._batch, self._trial = batch, trial
        self._suspects = list(suspects)
        self._good: list[int] = []
        # Damage often comes in runs, which a fixed shuffle spreads out.
        self._open: list[int] = np.random.default_rng(0).permutation(batch.size).tolist()

    @property
    def rest(self) -> list[int]:
        """The rows that are not culprits, in order."""
        return [row for row in range(self._batch.size) if row not in self.culprits]

    def find_more(self) -> bool:
        """Looks for a culprit among the `rest`, which is known to fail. Returns whether one is."""
        suspects, self._suspects = self._suspects, []
        found = [row for row in suspects if self._fails_alone(row)]
        if not (found or (self._open and self._fails_alone(self._narrowed()))):
            return False
        if not self._good:
            self._find_a_good_row()
        return bool(self.culprits or self._good)

    def _narrowed(self) -> int:
        rows = list(self._open)
        while len(rows) > 1:
            half, other = rows[: len(rows) // 2], rows[len(rows) // 2 :]
            if self._failure_of(half, self._good):
                rows = half
            else:
                self._clear(half)
                rows = other
        return rows[0]

    def _find_a_good_row(self) -> None:
        """A batch of copies can fail for being so, as where it is divided by its deviation."""
        if self._open and not self._failure_of(self._open, []):
            self._clear(self._open)
        while self._open and self._fails_alone(self._open[0]):
            if len(self.culprits) >= _MOST_FAILURES:
                self.culprits, self._open = {}, []
        for row in list(self.culprits) if self._good else ():
            if not self._failure_of([row], self._good):
                del self.culprits[row]
                self._clear([row])

    def _fails_alone(self, row: int) -> bool:
        failure = self._failure_of([row], [])
        if failure is None:
            self._clear([row])
            return False
        self._open.remove(row)
        self.culprits[row] = failure
        return True

    def _clear(self, rows: Sequence[int]) -> None:
        self._good += rows
        cleared = set(rows)
        self._open = [row for row in self._open if row not in cleared]

    def _failure_of(self, rows: list[int], filling: list[int]) -> StepFailed | None:
        filled = np.resize(filling or rows, self._batch.size - len(rows)).tolist()
        return self._trial(self._batch.take([*rows, *filled]))
