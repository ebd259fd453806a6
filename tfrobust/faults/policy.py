"""The limits past which a run stops instead of skipping more."""

from __future__ import annotations

import dataclasses

from tfrobust.faults.errors import UsageError


@dataclasses.dataclass(frozen=True)
class FaultPolicy:
    """What a run does about faults, and how many it may skip before it raises `TooManyFaults`.

    Attributes:
        max_fault_fraction: For samples, the share of the whole set that may be bad; where its
            size is unknown, of those tried (100 at least). For steps, the share of the last 100.
            Fewer than 10 faults never exceed it, unless it is 0.
        max_consecutive: How many samples, or steps, may fail in a row.
        isolate: Whether the rows that fail a step are found, so that the rest are trained on.
        spike_factor: How many times the greatest recent loss, gradient or change of a moving
            statistic is a spike. `None` turns the test off.
        max_rewinds: How often a run that has diverged may go back and halve its learning rate.
        outage_seconds: How long to wait for storage that has gone away.
    """

    max_fault_fraction: float = 0.25
    max_consecutive: int = 100
    isolate: bool = True
    spike_factor: float | None = 100
    max_rewinds: int = 0
    outage_seconds: float = 600

    def __post_init__(self) -> None:
        if not 0 <= self.max_fault_fraction <= 1:
            raise UsageError(
                f"max_fault_fraction is {self.max_fault_fraction}. Give a share from 0 to 1."
            )
        for name in ("max_consecutive", "max_rewinds", "outage_seconds"):
            if not getattr(self, name) >= 0:
                raise UsageError(f"{name} is {getattr(self, name)}. Give 0 or more.")
        if self.spike_factor is not None and not self.spike_factor > 1:
            raise UsageError(f"spike_factor is {self.spike_factor}. Give more than 1, or None.")
