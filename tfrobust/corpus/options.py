"""What a user may say about a data set, where the folder alone does not settle it."""

from __future__ import annotations

import dataclasses
import os

from tfrobust.faults import UsageError

PathLike = str | os.PathLike[str]

DEFAULT_MAX_PIXELS = 500_000_000
DEFAULT_DECODE_TIMEOUT = 60.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelOptions:
    """How masks become classes.

    Attributes:
        classes: A class list. By default, the one at the root of the data set, if any.
        ignore_label: The mask value that the loss and the scores leave out.
        binary: Whether every non-zero value is the one foreground class.
    """

    classes: PathLike | None = None
    ignore_label: int | None = None
    binary: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadLimits:
    """The most that one file may cost.

    Attributes:
        max_pixels: The height times the width that a header may claim.
        decode_timeout: The seconds that a worker process may spend on one pair.
    """

    max_pixels: int = DEFAULT_MAX_PIXELS
    decode_timeout: float = DEFAULT_DECODE_TIMEOUT

    def __post_init__(self) -> None:
        if self.max_pixels < 1:
            raise UsageError(f"--max-pixels is {self.max_pixels}. Give 1 or more.")
        if not self.decode_timeout > 0:
            raise UsageError(f"--decode-timeout is {self.decode_timeout}. Give more than 0.")


DEFAULT_LABELS = LabelOptions()
DEFAULT_LIMITS = ReadLimits()
