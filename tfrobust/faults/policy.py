"""The limits past which a run stops instead of skipping more."""

from __future__ import annotations

import dataclasses

from tfrobust.faults.errors import UsageError


@dataclasses.dataclass(frozen=True)
class FaultPolicy:
    """How many faults a run may skip before it raises `TooManyFaults`.

    Attributes:
        max_fault_fraction: For samples, the share of the whole set that may be bad; where its
            size is unknown, of those tried (100 at least). For steps, the share of the last 100.
            Fewer than 10 faults never exceed it, unless it is 0.
        max_consecutive: How many samples, or steps, may fail in a row.
    """

    max_fault_fraction: float = 0.25
    max_consecutive: int = 100

    def __post_init__(self) -> None:
        if not 0 <= self.max_fault_fraction <= 1:
            raise UsageError(
                f"max_fault_fraction is {self.max_fault_fraction}. Give a share from 0 to 1."
            )
        if self.max_consecutive < 0:
            raise UsageError(f"max_consecutive is {self.max_consecutive}. Give 0 or more.")
