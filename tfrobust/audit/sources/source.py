"""What the audit needs from any kind of input."""

from __future__ import annotations

import abc
import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tfrobust.audit.thumbnails import Thumbnails
from tfrobust.core.storage.excluded import ExcludeList
from tfrobust.faults import Fault, SampleId
from tfrobust.faults.exclusion import Exclusion
from tfrobust.segmentation.data import (
    DataOptions,
    DatasetFiles,
    ProgressCallback,
    ReadLimits,
    Split,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of one audit.

    Attributes:
        data: A local path, or an input of `fit_robust`.
        options: Where the images and the masks of a folder are, and how they are read.
        exclude: The samples to leave out.
    """

    data: Any
    options: DataOptions
    exclude: ExcludeList | None
    limits: ReadLimits
    jobs: int | None

    @functools.cached_property
    def files(self) -> DatasetFiles:
        """The images and masks in the folder. Raises `UsageError` if its layout is unclear."""
        return self.options.discover()

    @functools.cached_property
    def exclusion(self) -> Exclusion:
        """The samples to leave out, as a run knows them."""
        given = self.exclude or ExcludeList("")
        return Exclusion(given.errors, (row[1:] for row in given.listed))


class ValueRange(NamedTuple):
    """The values in one part of a sample, such as its image or its target.

    Attributes:
        part: The name of that part, or nothing for the image of a file.
        typical: The size of most values: that of their mean, plus their standard deviation.
        is_blank: Whether they are all the same, and so say nothing about the usual range.
    """

    part: str
    lowest: float
    highest: float
    typical: float
    is_blank: bool


@dataclasses.dataclass(slots=True)
class AuditedSample:
    """What is kept of a sample once it has been read. Its pixels are not.

    Attributes:
        split: The split that the data set gives it.
        held_out: The split that training would move it to, if any.
        labels: Its label, or the classes in its mask, where those are known.
        ranges: Its values, where they could be outliers.
        digest: A hash of its input, which its exact copies share.
        sketch: A tiny copy of its picture, by which near copies are found.
    """

    id: SampleId
    faults: tuple[Fault, ...] = ()
    split: Split = "train"
    held_out: Split | None = None
    labels: tuple[str, ...] = ()
    ranges: tuple[ValueRange, ...] = ()
    digest: bytes = b""
    sketch: bytes = b""

    @property
    def usable(self) -> bool:
        """Whether it has no error."""
        return not any(fault.severity == "error" for fault in self.faults)


@dataclasses.dataclass(frozen=True)
class ClassCount:
    """A class: its name, its mask value, `[r, g, b]` or annotations' id, and its usable pixels.

    Where each sample has one label, `pixels` counts the samples.
    """

    name: str
    source: int | str | list[int]
    pixels: int


class Source(abc.ABC):
    """One input of the audit. Its attributes are complete once it has been read.

    Attributes:
        root: The folder that holds the input.
        lines: How it was read, in words.
        faults: All that reading it found wrong, the faults of its samples included.
        classes: Its classes.
        details: The fields of the report that only this kind of input has.
        noun: What a sample is called.
        has_masks: Whether classes are counted in pixels. If not, a sample has its one label.
    """

    noun = "sample"
    has_masks = False

    def __init__(self, request: Request, root: str) -> None:
        self.request, self.root = request, root
        self.lines: list[str] = []
        self.faults: list[Fault] = []
        self.classes: list[ClassCount] = []
        self.details: dict[str, Any] = {}

    @abc.abstractmethod
    def read(self, progress: ProgressCallback) -> Iterable[AuditedSample]:
        """Reads the whole input, and yields each sample once."""

    def excludes(self, sample: SampleId) -> bool:
        """Returns whether the user has left a sample out."""
        return self.request.exclusion.covers(sample)

    def counts(self, samples: Sequence[AuditedSample]) -> tuple[int, list[AuditedSample]]:
        """Returns how many samples there are to train on, and the usable ones among them."""
        return len(samples), [each for each in samples if each.usable]

    def thumbnails(self, wanted: Sequence[SampleId]) -> dict[SampleId, Thumbnails]:
        """Reads some samples or files again, and returns small pictures of those that have any."""
        return {}


def label_counts(counts: Mapping[str, int]) -> list[ClassCount]:
    """Returns classes in the order of their names, or of their numbers."""
    numbers = {name: int(name) for name in counts if name.removeprefix("-").isdecimal()}
    names = sorted(counts, key=lambda name: (name not in numbers, numbers.get(name, 0), name))
    return [ClassCount(name, numbers.get(name, name), counts[name]) for name in names]


def common_folder(paths: Iterable[str | None]) -> str:
    """Returns the folder that holds all these files, or "" if there is none."""
    try:
        return os.path.commonpath([os.path.dirname(p) for p in paths if p and "://" not in p])
    except ValueError:
        return ""
