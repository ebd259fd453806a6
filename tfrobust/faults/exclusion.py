"""The samples that a user has asked to leave out."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable

from tfrobust.faults.identity import SampleId
from tfrobust.faults.record import Fault

IN_VALIDATION = "in validation, "


class Exclusion:
    """Knows a sample by any of its files, or else by its position in its set.

    Args:
        errors: The faults that blame them.
        places: Further files, each perhaps with an item.
    """

    def __init__(
        self, errors: Iterable[Fault] = (), places: Iterable[tuple[str, int | None]] = ()
    ) -> None:
        errors, self._real = list(errors), functools.lru_cache(2**20)(_real)
        named = [*((each.path, each.item) for each in errors if each.path), *places]
        self._files = {(_real(path), item) for path, item in named}
        self._positions = {(_is_of_validation(e), e.item) for e in errors if not e.path}

    def __bool__(self) -> bool:
        return bool(self._files or self._positions)

    def has_positions(self, account: str) -> bool:
        """Returns whether some samples of a set are known only by their position."""
        return any(held_out == (account == "validation") for held_out, _ in self._positions)

    def covers(self, sample: SampleId, account: str = "training") -> bool:
        """Returns whether a sample of the set `account` is left out."""
        if sample.path is None:
            return (account == "validation", sample.item) in self._positions
        places = ((self._real(path), item) for path in sample.files for item in (None, sample.item))
        return bool(self._files) and not self._files.isdisjoint(places)


def _is_of_validation(fault: Fault) -> bool:
    return fault.message.startswith(IN_VALIDATION)


def _real(path: str) -> str:
    return path if "://" in path else os.path.realpath(path)
