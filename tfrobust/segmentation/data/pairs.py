"""The samples of a data set, before any is read."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tfrobust.faults import Fault, SampleId
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile
from tfrobust.segmentation.data.geometry import Geometry, Size, Turn
from tfrobust.segmentation.data.labels.class_list import ClassList
from tfrobust.segmentation.data.layouts.folder_names import Split


class Drawing(NamedTuple):
    """What an annotation is asked to draw.

    Attributes:
        image: The geometry of the image, if the annotation needs it.
        max_pixels: The size past which it is refused.
        page: The slice, where it is made of stacks.
        turn: How those stacks are turned.
    """

    image: Geometry | None
    max_pixels: int
    page: int | None = None
    turn: Turn | None = None


class Block(NamedTuple):
    """One square of a scene that is cut into `across` x `across`, numbered by rows from 0."""

    number: int
    across: int

    def box(self, size: Size) -> tuple[slice, slice]:
        """Returns its rows and columns in a scene of `size`."""
        places = zip(divmod(self.number, self.across), size, strict=True)
        rows, columns = (slice(n * s // self.across, (n + 1) * s // self.across) for n, s in places)
        return rows, columns


class Annotation:
    """Labels that are not one mask file, and are drawn when their pair is read.

    Attributes:
        needs_image: Whether only the image tells the size to draw at.
        record: The sample's position in a file that many samples share.
        files: The files that are drawn, where there are several.
    """

    needs_image: bool = False
    record: int | None = None
    files: tuple[str, ...] = ()

    def draw(self, drawing: Drawing) -> DecodedFile:
        """Returns the labels, or raises `BadFileError`."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, slots=True)
class Pair:
    """An image and its mask, or one slice of two stacks.

    Attributes:
        name: The image's path within the data set, less its extension. It outlives a move.
        image: The absolute path of the image.
        mask: The absolute path of the mask, or of the annotation file.
        split: `train` unless a folder's name or a hold-out says otherwise.
        slice: The page of both files, counted from 0, where they are stacks.
        channels: The files of the image's further bands, where each has its own.
        region: The mask outside which pixels are ignored.
        annotation: What draws the labels, unless they are the one file `mask`.
        turns: How the image and the mask are turned, where they are volumes that lie otherwise.
        block: The part of both, where they are the only scene and are cut up to be split.
    """

    name: str
    image: str
    mask: str
    split: Split = "train"
    slice: int | None = None
    channels: tuple[str, ...] = ()
    region: str | None = None
    annotation: Annotation | None = dataclasses.field(default=None, compare=False, repr=False)
    turns: tuple[Turn | None, Turn | None] = (None, None)
    block: Block | None = None

    @property
    def files(self) -> tuple[str, ...]:
        """Every file that is read for this pair."""
        drawn = self.annotation.files if self.annotation else ()
        paths = (self.image, *self.channels, self.mask, *drawn, self.region)
        return tuple(dict.fromkeys(filter(None, paths)))

    @property
    def record(self) -> int | None:
        """Its position in its annotation file, if other pairs share that file."""
        return self.annotation.record if self.annotation else None

    @property
    def id(self) -> SampleId:
        """The identity by which guards, steps and reports know this pair."""
        item = self.block.number if self.block else self.slice
        return SampleId(self.image, item, (self.mask,) if self.mask else ())


@dataclasses.dataclass(frozen=True, kw_only=True)
class DatasetFiles:
    """The files of a data set.

    Attributes:
        root: The folder that holds them all.
        pairs: The pairs, in a stable order.
        unlabelled: The images of a data set that has no masks.
        faults: The files that have no partner, or several.
        class_lists: The class list that lies at the root, or those in the splits.
        lines: The layout, the pairing rule and each choice that was made, in words.
        classes: The classes that the annotations or the layout name.
    """

    root: str
    pairs: tuple[Pair, ...] = ()
    unlabelled: tuple[str, ...] = ()
    faults: tuple[Fault, ...] = ()
    class_lists: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()
    classes: ClassList | None = None
