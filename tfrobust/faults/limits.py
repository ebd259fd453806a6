"""Enforces the limits of a `FaultPolicy`, for the accountant."""

from __future__ import annotations

import collections
from collections.abc import Collection

from tfrobust.faults.identity import SampleId
from tfrobust.faults.policy import FaultPolicy
from tfrobust.faults.record import Fault
from tfrobust.faults.remedies import remedy_for
from tfrobust.faults.text import printable

# How many of the last steps are judged, and how many samples a set of unknown size has at least.
WINDOW = 100
_FEWEST_FAULTS = 10


def limit_passed(
    policy: FaultPolicy, noun: str, *, bad: int, among: int, tried: int, in_a_row: int
) -> str | None:
    """Says which limit is passed, if any. The share of `bad` is taken `among` so many."""
    limit = policy.max_fault_fraction
    if bad > limit * among and (limit == 0 or bad >= _FEWEST_FAULTS):
        tried = max(tried, bad)
        return (
            f"{bad:,} of {tried:,} {noun} ({bad / tried:.0%}) have failed, "
            f"and the limit is {limit * 100:g}% (max_fault_fraction)"
        )
    if in_a_row > policy.max_consecutive:
        return (
            f"{in_a_row:,} {noun} in a row have failed, "
            f"and the limit is {policy.max_consecutive:,} (max_consecutive)"
        )
    return None


def commonest_cause(faults: Collection[Fault]) -> str:
    """Names the commonest code among `faults`, with an example and the remedy."""
    if not faults:
        return ""
    code, count = collections.Counter(fault.code for fault in faults).most_common(1)[0]
    example = next(fault for fault in faults if fault.code == code)
    where = f" ({sample})" if (sample := str(SampleId(example.path, example.item))) else ""
    cause = printable(f"{count:,} {'is' if count == 1 else 'are'} {code}: {example.message}{where}")
    return f"{cause}\n{remedy_for(code)}".strip()
