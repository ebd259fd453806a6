"""The ways in which masks hold their labels: as values, in a channel, in a palette or as colours.

Not every file of a data set is stored alike, so each encoding reads every kind of file.
"""

from __future__ import annotations

from collections.abc import Collection

from tfrobust.faults import UsageError
from tfrobust.segmentation.data.labels.colours import GREY, is_grey, unpack
from tfrobust.segmentation.data.labels.masks import MaskSummary


class Values:
    """A label is a grey value. The other encodings override what differs.

    Colours are packed as 0xRRGGBB.
    """

    words = "values"

    def translate(self, summary: MaskSummary, labels: tuple[int, ...]) -> list[int | None]:
        """Returns some of a file's own labels in this encoding, or `None` for one that is not."""
        colours = [summary.colour_of(label) for label in labels]
        if self._keeps_labels(summary, labels, colours):
            return list(labels)
        return list(map(self.label_of, colours))

    def label_of(self, colour: int) -> int | None:
        """Returns the label that shows as a colour, if one does."""
        return colour & 255 if is_grey(colour) else None

    def colour_of(self, label: int) -> int:
        """Returns the colour in which a mask shows a label."""
        return label * GREY

    def source_of(self, label: int) -> int | list[int]:
        """Returns a label as users know it."""
        return label

    def label_for(self, given: int | str) -> int:
        """Returns the label that a user means by a value, or by a colour such as `#9b9b9b`."""
        label = given if isinstance(given, int) else self._label_given_as(int(given[1:], 16))
        if label is None:
            raise UsageError(f"The masks hold values, and none shows as {given}. Ignore a value.")
        return label

    def _label_given_as(self, colour: int) -> int | None:
        return Values.label_of(self, colour)

    def _keeps_labels(self, file: MaskSummary, labels: tuple[int, ...], colours: list[int]) -> bool:
        """An optimiser stores a grey mask with a palette of greys, and indices of its own."""
        return file.kind == "grey" or (file.kind == "palette" and not all(map(is_grey, colours)))


class ChannelValues(Values):
    """A label is the value of one colour channel, and the other two are 0."""

    def __init__(self, channel: int) -> None:
        self._channel = channel
        self.words = f"{('red', 'green', 'blue')[channel]} channel values"

    def label_of(self, colour: int) -> int | None:
        value = unpack(colour)[self._channel]
        return value if value == sum(unpack(colour)) else super().label_of(colour)

    def colour_of(self, label: int) -> int:
        return label << 8 * (2 - self._channel)


class SharedPalette(Values):
    """A label is an index into a palette that most files share. The others are read by colour.

    Args:
        palette: The colour of each index.
        known: The labels of the scheme. Where a colour repeats they win, and then the lowest index.
    """

    words = "palette indices"

    def __init__(self, palette: tuple[int, ...], known: Collection[int]) -> None:
        order = sorted(range(len(palette)), key=lambda index: (index in known, -index))
        self._palette, self._index_of = palette, {palette[index]: index for index in order}
        self._is_grey = all(map(is_grey, palette))

    def label_of(self, colour: int) -> int | None:
        return self._index_of.get(colour, super().label_of(colour))

    def colour_of(self, label: int) -> int:
        return self._palette[label] if 0 <= label < len(self._palette) else label * GREY

    def _label_given_as(self, colour: int) -> int | None:
        return self._palette.index(colour) if colour in self._palette else None

    def _keeps_labels(self, file: MaskSummary, labels: tuple[int, ...], colours: list[int]) -> bool:
        if file.kind == "grey":  # It may show what a palette of greys shows.
            return not (self._is_grey and all(each in self._index_of for each in colours))
        own = zip(labels, colours, strict=True)
        return file.kind == "palette" and all(self._palette[n : n + 1] == (c,) for n, c in own)


class PaletteIndices(SharedPalette):
    """A label is an index into a file's own palette, whatever colour it has there."""

    def _label_given_as(self, colour: int) -> int | None:
        return None

    def _keeps_labels(self, file: MaskSummary, labels: tuple[int, ...], colours: list[int]) -> bool:
        return file.kind == "palette" or super()._keeps_labels(file, labels, colours)


class Colours(Values):
    """A label is a colour."""

    words = "colours"

    def label_of(self, colour: int) -> int | None:
        return None if colour < 0 else colour

    def colour_of(self, label: int) -> int:
        return label

    def source_of(self, label: int) -> int | list[int]:
        return list(unpack(label))

    def label_for(self, given: int | str) -> int:
        if isinstance(given, int) and not 0 <= given <= 255:
            raise UsageError("The masks hold colours. Give one to ignore, such as #9b9b9b.")
        return given * GREY if isinstance(given, int) else int(given[1:], 16)

    def _keeps_labels(self, file: MaskSummary, labels: tuple[int, ...], colours: list[int]) -> bool:
        return False
