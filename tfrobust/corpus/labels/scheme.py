"""The label scheme: which mask values or colours are which classes."""

from __future__ import annotations

import colorsys
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfrobust.corpus.labels.colours import Colour, is_grey, unpack
from tfrobust.corpus.stored import VERSION, check_version

Source = int | list[int]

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
    """

    names: tuple[str, ...]
    labels: tuple[int, ...]
    ignored: tuple[int, ...] = ()
    by_colour: bool = False
    palette: tuple[int, ...] = ()
    channel: int | None = None
    binary: bool = False
    shown_as: tuple[int, ...] = ()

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
    def sources(self) -> list[Source]:
        """The mask value or `[r, g, b]` of each class."""
        return [self.source_of(label) for label in self.labels]

    @property
    def ignore_label(self) -> Source | None:
        """The ignored mask value or `[r, g, b]`; the first, if there are several."""
        return self.source_of(self.ignored[0]) if self.ignored else None

    @property
    def colours(self) -> list[Colour]:
        """A colour in which to show each class: its own, where it has one."""
        return [self._display_colour(index) for index in range(self.num_classes)]

    @functools.cached_property
    def index_of(self) -> dict[int, int]:
        """The class index of each label, the ignored ones included."""
        indices = {label: index for index, label in enumerate(self.labels)}
        return indices | dict.fromkeys(self.ignored, self.ignore_index)

    @functools.cached_property
    def value_of_colour(self) -> dict[int, int]:
        """The palette turned round. Where a colour repeats, a class wins, then the lowest value."""
        order = sorted(range(len(self.palette)), key=lambda v: (v in self.index_of, -v))
        return {self.palette[value]: value for value in order}

    @functools.cached_property
    def has_grey_palette(self) -> bool:
        """Whether the masks share a palette of greys, in which a grey file may show the same."""
        return bool(self.palette) and all(map(is_grey, self.palette))

    def source_of(self, label: int) -> Source:
        """Returns a label as users know it."""
        return list(unpack(label)) if self.by_colour else label

    def __str__(self) -> str:
        if not self.labels:
            return "no mask could be read as classes"
        if self.binary:
            reading = "0 is background, and every other value is foreground"
        elif self.by_colour:
            reading = "colours"
        else:
            where = "palette indices" if self.palette else "values"
            if self.channel is not None:
                where = f"{('red', 'green', 'blue')[self.channel]} channel values"
            reading = f"{where} {_ranges(self.labels)}"
        ignored = " and ".join(str(self.source_of(label)) for label in self.ignored)
        count = f"{self.num_classes:,} class{'' if self.num_classes == 1 else 'es'}"
        return f"{count}: {reading}" + (f"; {ignored} ignored" if ignored else "")

    def to_dict(self) -> dict[str, Any]:
        """Returns the scheme as JSON values."""
        fields = dataclasses.asdict(self).items()
        return {"version": VERSION} | {k: list(v) if isinstance(v, tuple) else v for k, v in fields}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> LabelScheme:
        """Reads what `to_dict` returned."""
        check_version(stored, "label scheme")
        fields = {field.name: stored[field.name] for field in dataclasses.fields(cls)}
        values: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in fields.items()
        }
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
