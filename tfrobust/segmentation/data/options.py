"""What a user may say about a data set, where the folder alone does not settle it."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Sequence

from tfrobust.faults import FaultPolicy, UsageError
from tfrobust.segmentation.data.labels.colours import parse_colour

PathLike = str | os.PathLike[str]

TASK_NAMES = ("semantic", "multilabel", "objects")

DEFAULT_MAX_PIXELS = 500_000_000
DEFAULT_DECODE_TIMEOUT = 60.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelOptions:
    """How masks become classes.

    Attributes:
        classes: A class list. By default, the one at the root of the data set, if any.
        ignore_label: The mask value that the loss and the scores leave out, or a colour as
            `#9b9b9b` or `155,155,155`.
        binary: Whether every non-zero value is the one foreground class.
        task: What is predicted. By default `semantic`, unless the masks number their objects.
    """

    classes: PathLike | None = None
    ignore_label: int | str | None = None
    binary: bool = False
    task: str | None = None

    def __post_init__(self) -> None:
        if self.task not in (None, *TASK_NAMES):
            raise UsageError(
                f"There is no task {self.task!r}. Choose from {', '.join(TASK_NAMES)}."
            )
        if self.ignore_label is not None:
            object.__setattr__(self, "ignore_label", as_label(self.ignore_label))


def as_label(given: int | str | Sequence[int]) -> int | str:
    """Returns a mask value as a number, and a colour as `#rrggbb`."""
    text = str(given).strip()
    if re.fullmatch(r"[-+]?\d{1,10}(\.0*)?", text):
        return int(float(text))
    if (colour := parse_colour(text)) is None:
        raise UsageError(
            f"--ignore-label is {given!r}. Give a mask value, or a colour such as #9b9b9b."
        )
    return f"#{colour:06x}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadLimits:
    """The most that one file may cost.

    Attributes:
        max_pixels: The height times the width that a header may claim.
        decode_timeout: The seconds that a worker process may spend on one pair.
        outage_seconds: How long a survey waits for storage that has gone away.
    """

    max_pixels: int = DEFAULT_MAX_PIXELS
    decode_timeout: float = DEFAULT_DECODE_TIMEOUT
    outage_seconds: float = FaultPolicy.outage_seconds

    def __post_init__(self) -> None:
        if self.max_pixels < 1:
            raise UsageError(f"--max-pixels is {self.max_pixels}. Give 1 or more.")
        if not self.decode_timeout > 0:
            raise UsageError(f"--decode-timeout is {self.decode_timeout}. Give more than 0.")


DEFAULT_LABELS = LabelOptions()
DEFAULT_LIMITS = ReadLimits()
