"""What `fit_robust` returns."""

from __future__ import annotations

import dataclasses
from typing import Any

import keras

from tfrobust.faults import Fault, counted


@dataclasses.dataclass
class EpochCounts:
    """What one epoch used and left out.

    Attributes:
        epoch: The epoch, from 0.
        steps: The steps that were committed.
        skipped_steps: The steps that were rolled back.
        samples: The samples of the committed steps.
        dropped_samples: The samples that failed to load, and those of the skipped steps. Where
            the rest of a file or a generator is lost, this is an estimate, and 1 at least.
        validation_samples: The samples that the validation scores are of.
        validation_dropped: The validation samples that were left out, counted in the same way.
    """

    epoch: int
    steps: int = 0
    skipped_steps: int = 0
    samples: int = 0
    dropped_samples: int = 0
    validation_samples: int = 0
    validation_dropped: int = 0

    def losses(self) -> str:
        """Describes what was left out, or returns an empty string if nothing was."""
        parts = []
        if self.dropped_samples:
            seen = counted(self.samples + self.dropped_samples, "training sample")
            parts.append(f"{self.dropped_samples:,} of {seen}")
        if self.skipped_steps:
            parts.append(
                f"{self.skipped_steps:,} of {counted(self.steps + self.skipped_steps, 'step')}"
            )
        if self.validation_dropped:
            seen = counted(self.validation_samples + self.validation_dropped, "validation sample")
            parts.append(f"{self.validation_dropped:,} of {seen}")
        return ", ".join(parts)


class RobustHistory(keras.callbacks.History):
    """A Keras `History` that also says what was left out.

    Attributes:
        faults: Every fault of the run, with those from before a resume.
        counts: The `EpochCounts` of each epoch.
        last_logs: The logs of the last epoch, with what other callbacks added.
    """

    def __init__(self) -> None:
        super().__init__()
        self.faults: list[Fault] = []
        self.counts: list[EpochCounts] = []
        self.last_logs: dict[str, Any] = {}

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        super().on_epoch_end(epoch, logs)
        self.last_logs = dict(logs or {})
