"""The labels of an image, whether they are true or predicted."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Labels(NamedTuple):
    """One or two planes, or stacks of them.

    Attributes:
        classes: One class for each pixel. An ignored pixel holds the scheme's `ignore_index`.
        detail: What the task knows beyond that: a bit for each class, or the number of an object.
    """

    classes: np.ndarray
    detail: np.ndarray | None = None

    @classmethod
    def stacked(cls, slices: Sequence[Labels]) -> Labels:
        """Returns the labels of a stack."""
        details = [each.detail for each in slices if each.detail is not None]
        return cls(np.stack([e.classes for e in slices]), np.stack(details) if details else None)

    def at(self, place: Any) -> Labels:
        """Returns a slice or a block of both planes."""
        return self.map(lambda plane: plane[place])

    def map(self, change: Callable[[np.ndarray], np.ndarray]) -> Labels:
        """Returns both planes cropped, resized or turned alike."""
        return Labels(change(self.classes), None if self.detail is None else change(self.detail))
