"""The samples of a data set, before any is read."""

from __future__ import annotations

import dataclasses

from tfrobust.corpus.layouts.vocabulary import Split
from tfrobust.faults import Fault, SampleId


@dataclasses.dataclass(frozen=True, slots=True)
class Pair:
    """An image and its mask, or one slice of two stacks.

    Attributes:
        name: The image's path within the data set, less its extension. It outlives a move.
        image: The absolute path of the image.
        mask: The absolute path of the mask.
        split: `train` unless a folder's name or a hold-out says otherwise.
        slice: The page of both files, counted from 0, where they are stacks.
    """

    name: str
    image: str
    mask: str
    split: Split = "train"
    slice: int | None = None

    @property
    def id(self) -> SampleId:
        """The identity by which guards, steps and reports know this pair."""
        return SampleId(self.image, self.slice, (self.mask,) if self.mask else ())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Corpus:
    """The files of a data set.

    Attributes:
        root: The folder that holds them all.
        pairs: The pairs, in a stable order.
        unlabelled: The images of a data set that has no masks.
        faults: The files that have no partner, or several.
        class_list: The class list that lies at the root, if one does.
        lines: The layout and the pairing rule, in words.
    """

    root: str
    pairs: tuple[Pair, ...] = ()
    unlabelled: tuple[str, ...] = ()
    faults: tuple[Fault, ...] = ()
    class_list: str | None = None
    lines: tuple[str, ...] = ()
