"""Which sample is meant."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class SampleId(NamedTuple):
    """A sample, as readers, guards, steps, checkpoints and reports all name it.

    Attributes:
        path: Its file, if it has one.
        item: Its slice or record in that file, from 0, or its line, from 1. Without a file, its
            position in the source.
        related: Its other files, such as a mask.
    """

    path: str | None = None
    item: int | None = None
    related: tuple[str, ...] = ()

    @classmethod
    def from_json(cls, stored: Sequence[Any]) -> SampleId:
        """Reads the list as which JSON stores it."""
        path, item, related = stored
        return cls(path, item, tuple(related))

    @property
    def files(self) -> tuple[str, ...]:
        """All its files."""
        return () if self.path is None else (self.path, *self.related)

    def __str__(self) -> str:
        if self.path is None:
            return "" if self.item is None else f"sample {self.item}"
        return self.path if self.item is None else f"{self.path}, item {self.item}"


def files_of(samples: Iterable[SampleId]) -> tuple[str, ...]:
    """Returns the files of all `samples`, each once."""
    return tuple(dict.fromkeys(path for sample in samples for path in sample.files))
