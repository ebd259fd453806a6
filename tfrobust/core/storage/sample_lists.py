"""Reads a user's list of samples, such as a `samples.csv` that was cut down to some rows."""

from __future__ import annotations

import re
from typing import NamedTuple

from tfrobust.core.storage.tables import Row, read_table
from tfrobust.faults import UsageError

_ITEM = re.compile(r"'?(\d{1,9})([.,]0*)?")


class ListedSample(NamedTuple):
    """One row of a list: its line number, a path as it was written, and perhaps a slice."""

    line: int
    path: str
    item: int | None


def read_sample_list(path: str) -> list[ListedSample]:
    """Reads a table with the column `image` and perhaps `item`, or one path to a line.

    Raises:
        UsageError: The file is no such list, or an item is not a whole number.
    """
    table = read_table(path, "list of samples")
    header, rows = table.split_header(_columns)
    samples = []
    for row in rows:
        # A row of samples.csv can be read without its header: image, mask, item, split.
        is_whole = row.cell(3).lower() in ("train", "val", "test")
        columns = header or ({"image": 0, "item": 2} if is_whole else {"image": 0})
        name, item = row.cell(columns["image"]), row.cell(columns.get("item"))
        if table.separator == " " and len(columns) == 1:  # The spaces belong to the path.
            name = row.text.strip().strip('"')
        number = _ITEM.fullmatch(item)
        if item and not number:
            raise UsageError(
                f"Line {row.line} of {path} has the item {item[:60]!r}. Give a slice or none."
            )
        position = int(number[1]) if number else None
        samples.append(ListedSample(row.line, name.removeprefix("'"), position))
    return samples


def _columns(row: Row) -> dict[str, int]:
    headings = [cell.lower() for cell in row.cells]
    if "image" not in headings or (len(headings) > 1 and row.cells == row.text.split(" ")):
        return {}  # "image 1.png" is a name.
    return {name: headings.index(name) for name in ("image", "item") if name in headings}
