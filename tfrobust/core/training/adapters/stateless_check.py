"""Checks whether a Python function gives a sample the same values in every repetition.

If so, it is taken to keep no state, and a resume may jump over the samples that were trained on.
"""

from __future__ import annotations

import numpy as np

from tfrobust.core.training.batches import Batch

_SAMPLES = 64


class Recurrence:
    """Compares the values of an endless pipeline's first samples each time that they come back.

    Args:
        is_known: Whether an earlier run has already seen them come back unchanged.
    """

    def __init__(self, *, is_known: bool = False) -> None:
        self._digests: dict[bytes, str] = {}
        self._repeats = _SAMPLES if is_known else 0
        self._has_changed = False

    @property
    def is_unchanged(self) -> bool:
        """Whether enough samples have come back, and all with the same values."""
        return self._repeats >= _SAMPLES and not self._has_changed

    def see(self, batch: Batch) -> None:
        """Compares the samples of a batch. The last column of its keys is a `RepeatPosition`."""
        if self._has_changed:
            return
        keys = [key.tobytes() for key in np.asarray(batch.keys)[:, :-1]]
        has_room = len(self._digests) < _SAMPLES
        if rows := [row for row, key in enumerate(keys) if has_room or key in self._digests]:
            for row, digest in zip(rows, batch.digests(rows), strict=True):
                self._repeats += keys[row] in self._digests
                self._has_changed |= self._digests.setdefault(keys[row], digest) != digest
