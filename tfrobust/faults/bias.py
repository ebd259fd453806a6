"""Finds the labels, classes and folders that have lost far more than their share of samples."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import os
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from tfrobust.faults.identity import SampleId
from tfrobust.faults.record import Fault, Stage

# Losses that strike at random raise a warning in at most this share of data sets.
_FALSE_ALARMS = 0.001
# In a large data set even a slight excess is significant, so the odds must also be this high.
_LEAST_ODDS_RATIO = 3
FEWEST_LOSSES = 2

Census = Sequence[tuple[SampleId, Collection[str]]]
"""Every sample of a set, with its label or the classes in its mask, if those are known."""


class Outcome(NamedTuple):
    """A sample, whether it was lost, and its label or the classes in its mask, if known."""

    sample: SampleId
    is_lost: bool
    labels: Collection[str] = ()


def biased_losses(
    outcomes: Iterable[Outcome],
    *,
    noun: str = "label",
    by_file: bool = False,
    stage: Stage = "check",
) -> list[Fault]:
    """Returns a `biased_loss` warning for each label and folder that chance cannot explain.

    Each is compared with all other samples by Fisher's exact test, with Bonferroni's correction
    for the number of labels and folders.

    Args:
        outcomes: Every sample, used or lost.
        noun: What the message calls a label: `label` or `class`.
        by_file: Whether the slices of one file count as one sample, since they fail together.
        stage: The stage of the warnings.
    """
    sizes: collections.Counter[str] = collections.Counter()
    losses: dict[str, list[int]] = collections.defaultdict(list)
    total = lost = 0
    for sample, is_lost, labels in _whole_files(outcomes) if by_file else outcomes:
        folders = _folders(os.path.dirname(sample.path or ""))
        groups = [*folders, *(f"the {noun} {each}" for each in labels)]
        sizes.update(groups)
        total, lost = total + 1, lost + is_lost
        for group in groups if is_lost else ():
            losses[group].append(lost)

    level = _FALSE_ALARMS / max(sum(size < total for size in sizes.values()), 1)
    # Where several groups have lost the very same samples, the smallest explains the others.
    alike: dict[tuple[int, ...], list[str]] = collections.defaultdict(list)
    for group, members in losses.items():
        alike[tuple(members)].append(group)
    warnings, unit = [], "files" if by_file else "samples"
    for same, groups in sorted(alike.items(), key=lambda each: -len(each[0])):
        count, size = len(same), min(sizes[group] for group in groups)
        others_lost, others = lost - count, total - size
        is_far = count * (others - others_lost) >= _LEAST_ODDS_RATIO * others_lost * (size - count)
        if count >= FEWEST_LOSSES and is_far and _chance(count, size, lost, total) < level:
            first, *rest = (group for group in groups if sizes[group] == size)
            aliases = "".join(f" ({each})" for each in rest if not each.startswith("the folder"))
            message = (
                f"{first}{aliases} has lost {count:,} of {size:,} {unit}"
                f", and the rest of the data {others_lost:,} of {others:,}"
            )
            warnings.append(
                Fault(code="biased_loss", severity="warning", stage=stage, message=message)
            )
    return warnings


def _chance(count: int, size: int, lost: int, total: int) -> float:
    """Returns the chance that `count` or more of `lost` random losses fall in a group of `size`."""

    def log_choices(n: int, k: int) -> float:
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

    return sum(
        math.exp(
            log_choices(size, k) + log_choices(total - size, lost - k) - log_choices(total, lost)
        )
        for k in range(count, min(size, lost) + 1)
    )


@functools.lru_cache(maxsize=4096)
def _folders(folder: str) -> tuple[str, ...]:
    """Names a folder and each one above it."""
    parent = os.path.dirname(folder)
    return () if parent == folder else (f"the folder {folder}", *_folders(parent))


def _whole_files(outcomes: Iterable[Outcome]) -> Iterable[Outcome]:
    """Joins the slices of each file. It is lost if all of them are."""
    files: dict[SampleId, list[Outcome]] = collections.defaultdict(list)
    for each in outcomes:
        files[SampleId(each.sample.path) if each.sample.path else each.sample].append(each)
    for file, parts in files.items():
        labels = dict.fromkeys(itertools.chain(*(part.labels for part in parts)))
        yield Outcome(file, all(part.is_lost for part in parts), labels)
