"""The label scheme: which mask values or colours are which classes."""

from __future__ import annotations

import colorsys
import dataclasses
import functools
import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfrobust.segmentation.data.labels import encodings
from tfrobust.segmentation.data.labels.class_list import BACKGROUND, Entry
from tfrobust.segmentation.data.labels.colours import Colour, unpack
from tfrobust.segmentation.data.labels.masks import FILL_VALUES
from tfrobust.segmentation.data.versions import check_version

StoredLabel = int | str | list[int]

FIRST_TINT = (70, 110, 230)

_VERSION = 2
_NO_CLASS = re.compile(r"(?i)back|^_*bg|^(class )?0$|^#|^no|unlabel|unknown|void|other|clutter")
_GOLDEN_RATIO = 0.618034


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelScheme:
    """How the masks of one data set become class indices, and back.

    Attributes:
        names: The name of each class.
        labels: What stands for each class in a mask: a value, or a colour packed as 0xRRGGBB.
        ignored: The labels that the loss and the scores leave out.
        by_colour: Whether the labels are colours.
        palette: The packed colour of each value, where the masks share a palette.
        channel: The colour channel that holds the values, where one does.
        binary: Whether every non-zero label is the second class.
        shown_as: The packed colour that a class list gives each class, or -1.
        by_index: Whether a palette file is read by its indices, whatever its colours.
        despite_tag: The labels that are classes even in a file that tags them as nodata.
        keys: The id or name of each class in the annotations, where masks are drawn from such.
        aliases: Further names in the annotations, each with its class index, or -1 to ignore it.
        mask_scale: How many times larger the images are, where the masks are at another scale.
        task: What is predicted: `semantic`, `multilabel` or `objects`.
        shared: For `multilabel`, each label that stands for several classes, with their indices.
        numbered: Whether each value is one object. If not, each connected area of a value is.
        id_base: Where a value is this many times a class, plus the number of an object.
    """

    names: tuple[str, ...]
    labels: tuple[int, ...]
    ignored: tuple[int, ...] = ()
    by_colour: bool = False
    palette: tuple[int, ...] = ()
    channel: int | None = None
    binary: bool = False
    shown_as: tuple[int, ...] = ()
    by_index: bool = False
    despite_tag: tuple[int, ...] = ()
    keys: tuple[int | str, ...] = ()
    aliases: tuple[tuple[str, int], ...] = ()
    mask_scale: float | None = None
    task: str = "semantic"
    shared: tuple[tuple[int, tuple[int, ...]], ...] = ()
    numbered: bool = False
    id_base: int | None = None

    @property
    def num_classes(self) -> int:
        """The number of classes, without the ignored label."""
        return len(self.labels)

    @property
    def ignore_index(self) -> int:
        """What ignored pixels hold in a mask that has been read: 255, or 65535 past 255 classes."""
        return 255 if self.num_classes <= 255 else 65535

    @property
    def dtype(self) -> type[np.uint8] | type[np.uint16]:
        """The type of a mask that has been read."""
        return np.uint8 if self.num_classes <= 255 else np.uint16

    @property
    def sources(self) -> list[StoredLabel]:
        """The mask value or `[r, g, b]` of each class, or its id or name in the annotations."""
        return list(self.keys) or [self.source_of(label) for label in self.labels]

    @property
    def ignore_label(self) -> StoredLabel | None:
        """The ignored mask value or `[r, g, b]`; the first, if there are several."""
        return self.source_of(self.ignored[0]) if self.ignored else None

    @property
    def colours(self) -> list[Colour]:
        """A colour in which to show each class: its own, where it has one."""
        return [self._display_colour(index) for index in range(self.num_classes)]

    @property
    def tints(self) -> list[Colour]:
        """The colours to lay over an image, where black leaves it as it is.

        The first of three or more classes is tinted too, unless it has a background's name.
        """
        colours = self.colours
        if len(colours) > 2 and not any(colours[0]) and not _NO_CLASS.search(self.names[0]):
            colours[0] = FIRST_TINT
        return colours

    @functools.cached_property
    def index_of(self) -> dict[int, int]:
        """The class index of each label, the ignored ones included."""
        indices = {label: index for index, label in enumerate(self.labels)}
        fills = dict.fromkeys(FILL_VALUES, self.ignore_index)
        shared = {label: classes[-1] for label, classes in self.shared}
        return fills | shared | indices | dict.fromkeys(self.ignored, self.ignore_index)

    @functools.cached_property
    def index_of_name(self) -> dict[str, int]:
        """The class index of each name that an annotation may use."""
        indices = {name: index for index, name in enumerate(self.names)}
        plain = (index for name, index in indices.items() if Entry(name).is_background)
        others = {name: self.ignore_index if i < 0 else i for name, i in self.aliases}
        return {BACKGROUND: next(plain, 0)} | indices | others

    @functools.cached_property
    def encoding(self) -> encodings.Values:
        """How the masks hold their labels."""
        if self.by_colour:
            return encodings.Colours()
        if self.palette or self.by_index:
            kind = encodings.PaletteIndices if self.by_index else encodings.SharedPalette
            return kind(self.palette, self.index_of)
        return encodings.Values() if self.channel is None else encodings.ChannelValues(self.channel)

    def ignoring(self, given: int | str) -> LabelScheme:
        """Returns the scheme with one more value, colour or annotation's id left out."""
        if self.keys:
            names = [n for n, key in zip(self.names, self.keys, strict=True) if key == given]
            return dataclasses.replace(self, aliases=(*self.aliases, *((n, -1) for n in names)))
        ignored = dict.fromkeys((*self.ignored, self.encoding.label_for(given)))
        return dataclasses.replace(self, ignored=tuple(ignored))

    def source_of(self, label: int) -> StoredLabel:
        """Returns a label as users know it."""
        return self.encoding.source_of(label)

    def __str__(self) -> str:
        if not self.labels:
            return "no mask could be read as classes"
        if self.binary and self.task == "objects" and not self.keys:
            reading = "0 is background, and the other values tell objects apart"
        elif self.id_base:
            reading = f"a value is {self.id_base} times a class, plus the number of an object"
        elif self.binary:
            reading = "0 is background, and every other value is foreground"
        elif self.keys:
            reading = "the background, and those that the annotations name"
        else:
            reading = self.encoding.words + f" {_ranges(self.labels)}" * (not self.by_colour)
        ignored = " and ".join(str(self.source_of(label)) for label in self.ignored)
        count = f"{self.num_classes:,} class{'' if self.num_classes == 1 else 'es'}"
        return f"{count}: {reading}" + (f"; {ignored} ignored" if ignored else "")

    def to_dict(self) -> dict[str, Any]:
        """Returns the scheme as JSON values."""
        return {"version": _VERSION} | json.loads(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> LabelScheme:
        """Reads what `to_dict` returned."""
        check_version(stored, "label scheme", _VERSION)
        known = {field.name for field in dataclasses.fields(cls)}
        values: dict[str, Any] = {k: _frozen(v) for k, v in stored.items() if k in known}
        if is_of_first_release(stored):  # It learned a tagged nodata value as a class.
            values["despite_tag"] = values["labels"]
        return cls(**values)

    def _display_colour(self, index: int) -> Colour:
        label = self.labels[index]
        if self.shown_as and self.shown_as[index] >= 0:
            return unpack(self.shown_as[index])
        if self.by_colour:
            return unpack(label)
        if 0 <= label < len(self.palette) and max(unpack(self.palette[label])) >= 64:
            return unpack(self.palette[label])
        if index == 0:
            return 0, 0, 0
        red, green, blue = colorsys.hsv_to_rgb(
            (index - 1) * _GOLDEN_RATIO % 1, 0.75, 0.95 if index % 2 else 0.75
        )
        return round(red * 255), round(green * 255), round(blue * 255)


def is_of_first_release(stored: Mapping[str, Any]) -> bool:
    """Returns whether a stored scheme comes from a model that the first release trained."""
    return bool(stored["version"] == 1 and stored.get("edition", 1) == 1)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _ranges(values: tuple[int, ...]) -> str:
    """Returns `0-10, 99` for such values."""
    spans: list[list[int]] = []
    for value in sorted(values):
        if spans and value == spans[-1][-1] + 1:
            spans[-1].append(value)
        else:
            spans.append([value])
    parts = [f"{s[0]}-{s[-1]}" if len(s) > 2 else ", ".join(map(str, s)) for s in spans]
    return ", ".join(parts[:12] + ["..."] * (len(parts) > 12))
