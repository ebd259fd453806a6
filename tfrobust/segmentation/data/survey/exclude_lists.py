"""The pairs that a user lists to leave out, as in a `samples.csv` that has been cut down."""

from __future__ import annotations

import collections
import itertools
import operator
import os
import re
from collections.abc import Iterator

from tfrobust.faults import Fault, UsageError, counted, printable, say
from tfrobust.segmentation.data.files import relative
from tfrobust.segmentation.data.layouts.folder_names import SPLITS, normal
from tfrobust.segmentation.data.pairs import DatasetFiles, Pair
from tfrobust.segmentation.data.survey.exclusions import Exclusions
from tfrobust.segmentation.data.tables import cells_of, read_lines

_LARGEST = 200_000_000
_ROWS_BEFORE_THE_HEADER = 5


def read_listed(path: str, dataset_files: DatasetFiles) -> Exclusions:
    """Reads a table with the columns `image` and perhaps `item`, or one image to a line.

    An image is known by the end of its path, so the data set may have moved.

    Raises:
        UsageError: No row names an image of `dataset_files`, or a row could mean several.
    """
    by_name: dict[str, list[Pair]] = collections.defaultdict(list)
    for pair in dataset_files.pairs:
        by_name[_parts(pair.image)[-1]].append(pair)
    errors: dict[tuple[str, int | None], Fault] = {}
    unknown = []
    for line, image, item in _rows(path):
        parts = _parts(image)
        pairs = _named(parts, by_name.get(parts[-1], []), dataset_files.root)
        if len(pairs) > 1:
            raise UsageError(
                f"Line {line} of {path} could mean {pairs[0].image} or {pairs[1].image}. "
                "Give more of its path."
            )
        if pairs:
            message = f"{os.path.basename(path)} lists it on line {line}"
            fault = Fault(code="excluded", stage="pair", message=message)
            errors[os.path.realpath(pairs[0].image), item] = fault
        else:
            unknown.append(f"{image!r} on line {line}")
    if unknown and not errors:
        raise UsageError(
            f"{path} names no image of this data set ({unknown[0][:200]}). Give --exclude the rows "
            "of samples.csv to leave out, or the file that tfrobust audit --json wrote."
        )
    if unknown:
        rows = counted(len(unknown), "row")
        say(f"warning: the data set has no image for {rows} of {path}, such as {unknown[0][:200]}")
    return Exclusions(dataset_files.root, errors)


def _rows(path: str) -> Iterator[tuple[int, str, int | None]]:
    """Yields the line, the image and the item of each row."""
    lines = read_lines(path, "list of samples", _LARGEST)
    first = list(lines.values())[: _ROWS_BEFORE_THE_HEADER + 1]
    separator = max(",;\t|", key=lambda sign: sum(len(cells_of(each, sign)) for each in first))
    rows = [(number, cells_of(line, separator)) for number, line in lines.items()]
    header: list[str] = []
    for position, (_, cells) in enumerate(rows[: len(first)]):
        if "image" in (names := [cell.lower() for cell in cells]):
            header, rows = names, rows[position + 1 :]
            break
    for number, cells in rows:
        is_whole = len(cells) > 3 and cells[3] in SPLITS
        row = dict(zip(header or ["image", "mask", "item"], cells, strict=False))
        image = row.get("image", "").removeprefix("'") if header or is_whole else cells[0]
        item = row.get("item", "") if header or is_whole else ""
        if not re.fullmatch(r"(\d{1,9}([.,]0*)?)?", item):
            raise UsageError(
                f"Line {number} of {path} has the item {item!r}. Give a slice or none."
            )
        if image.lower() != "image":
            yield number, image, int(re.split("[.,]", item)[0]) if item else None


def _named(parts: list[str], candidates: list[Pair], root: str) -> list[Pair]:
    """Returns the pairs whose paths end most like `parts`."""
    shared = {}
    for pair in candidates:
        own = _parts(pair.image)
        length = len([*itertools.takewhile(bool, map(operator.eq, own[::-1], parts[::-1]))])
        if length >= min(len(parts), len(_parts(relative(pair.image, root)))):
            shared[pair] = length
    return [pair for pair, length in shared.items() if length == max(shared.values())]


def _parts(path: str) -> list[str]:
    """Splits a path, as it is or as `samples.csv` spells it."""
    names = re.split(r"[/\\]", printable(normal(path)))
    return [name for name in names if name not in ("", ".")] or [""]
