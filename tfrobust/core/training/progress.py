"""Where a training run stands."""

from __future__ import annotations

import dataclasses
from typing import Any

from tfrobust.core.training.history import EpochCounts


@dataclasses.dataclass
class Progress:
    """The loop's own state, all of which goes into a checkpoint.

    Attributes:
        epoch: The epoch under way, or the next one.
        step: How many of its batches are done.
        total_steps: How many batches are done in all.
        first_epoch: The epoch at which the run began.
        logs: The logs of the last good step of this epoch.
        ended_epochs: Each ended epoch, with its logs.
        counts: The counts of each epoch, the one under way included.
        stopped_for: The goals of the run, if a callback has ended it.
    """

    epoch: int
    step: int = 0
    total_steps: int = 0
    first_epoch: int = 0
    logs: dict[str, Any] = dataclasses.field(default_factory=dict)
    ended_epochs: list[tuple[int, dict[str, Any]]] = dataclasses.field(default_factory=list)
    counts: list[EpochCounts] = dataclasses.field(default_factory=list)
    stopped_for: Any = None

    @property
    def is_within_epoch(self) -> bool:
        """Whether an epoch has begun and not ended."""
        return len(self.counts) > len(self.ended_epochs)

    def has_ended(self, epochs: int) -> bool:
        """Returns whether a call with `epochs` has nothing to train, given the same callbacks."""
        return self.epoch >= epochs or (self.stopped_for or [None])[0] == epochs

    def to_dict(self) -> dict[str, Any]:
        """Returns a copy of the fields as JSON values and arrays."""
        counts = [dict(vars(each)) for each in self.counts]
        return {**vars(self), "counts": counts, "ended_epochs": list(self.ended_epochs)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Progress:
        """Reads what `to_dict` returned."""
        return cls(**{**stored, "counts": [EpochCounts(**each) for each in stored["counts"]]})
