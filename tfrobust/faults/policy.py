"""The limits past which a run stops instead of skipping more."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Hashable

from tfrobust.faults.errors import UsageError
from tfrobust.faults.record import Fault
from tfrobust.faults.remedies import remedy_for
from tfrobust.faults.text import printable

_FEWEST_FAULTS = 10
_WINDOW = 100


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


class SampleTally:
    """Counts the bad samples of one data set against a policy."""

    def __init__(self, policy: FaultPolicy, total: int | None) -> None:
        self._policy = policy
        self._total = total
        self._bad: dict[Hashable, Fault] = {}
        self._tried = 0
        self._last_position = -2
        self._in_a_row = 0

    def failed(self, sample: Hashable, fault: Fault, position: int) -> str | None:
        """Counts the sample at `position` of a pass. Returns why the run must stop, if it must."""
        self._bad[sample] = fault
        self._tried = max(self._tried, position + 1)
        self._in_a_row = self._in_a_row + 1 if position == self._last_position + 1 else 1
        self._last_position = position
        among = self._total or max(self._tried, _WINDOW)
        shown = max(self._total or self._tried, len(self._bad))
        return _verdict(self._policy, "samples", self._bad.values(), among, shown, self._in_a_row)


class StepTally:
    """Counts failed steps against a policy."""

    def __init__(self, policy: FaultPolicy, noun: str = "steps") -> None:
        self._policy = policy
        self._noun = noun
        self._recent: collections.deque[Fault | None] = collections.deque(maxlen=_WINDOW)
        self._in_a_row = 0

    def passed(self) -> None:
        """Counts a good step."""
        self._recent.append(None)
        self._in_a_row = 0

    def failed(self, fault: Fault) -> str | None:
        """Counts a failed step. Returns why the run must stop, if it must."""
        self._recent.append(fault)
        self._in_a_row += 1
        bad = [each for each in self._recent if each is not None]
        tried = len(self._recent)
        return _verdict(self._policy, self._noun, bad, tried, tried, self._in_a_row)


def commonest_cause(faults: Collection[Fault]) -> str:
    """Names the commonest code among `faults`, with an example and the remedy."""
    if not faults:
        return ""
    code, count = collections.Counter(fault.code for fault in faults).most_common(1)[0]
    example = next(fault for fault in faults if fault.code == code)
    where = f" ({example.path})" if example.path else ""
    cause = printable(f"{count:,} {'is' if count == 1 else 'are'} {code}: {example.message}{where}")
    return f"{cause}\n{remedy_for(code)}".strip()


def _verdict(
    policy: FaultPolicy, noun: str, bad: Collection[Fault], among: int, shown: int, in_a_row: int
) -> str | None:
    limit = policy.max_fault_fraction
    if len(bad) > limit * among and (limit == 0 or len(bad) >= _FEWEST_FAULTS):
        headline = (
            f"{len(bad):,} of {shown:,} {noun} ({len(bad) / shown:.0%}) have failed, "
            f"and the limit is {limit * 100:g}% (max_fault_fraction)"
        )
    elif in_a_row > policy.max_consecutive:
        headline = (
            f"{in_a_row:,} {noun} in a row have failed, "
            f"and the limit is {policy.max_consecutive:,} (max_consecutive)"
        )
    else:
        return None
    return f"Stopped: {headline}.\n{commonest_cause(bad)}"
