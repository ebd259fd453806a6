"""Reads a class list: the names of the classes, perhaps with their mask values or colours."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from typing import Any

from tfrobust.core.storage.tables import Row, Table, read_table
from tfrobust.faults import UsageError
from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.files import parse_json, read_bytes
from tfrobust.segmentation.data.labels.colours import parse_colour
from tfrobust.segmentation.data.options import PathLike

FILE_NAMES = (
    *("classes.csv", "class_dict.csv", "class_names.txt"),
    *("labelmap.txt", "_classes.csv", "dataset.json"),
)
MOST_CLASSES = 4096
BACKGROUND = "background"

_MAX_BYTES = 4_000_000
# The commas in "(0, 128, 255)" and in "wall, brick".
_INNER_COMMAS = r"[(\[]?\b\d{1,3}, ?\d{1,3}, ?\d{1,3}\b[)\]]?|(?<=[a-z]), (?=[a-z]{2})"
_CVAT_ROW = re.compile(r"([^:]+):(\s*\d+,\s*\d+,\s*\d+\s*):[^:]*:[^:]*")
_HEADINGS = {
    "name": r"((class|label|category)_?)?(names?|title)|class(es)?|labels?|categor(y|ies)",
    "value": r"((class|label|pixel|mask|gr[ae]y|category)_?)?(values?|id|idx|index|code|number)",
    "colour": r"(hex_?)?colou?r(_?(code|hex|rgb))?|hex(_?code)?|rgb(_?values?)?",
    "r": r"r|red",
    "g": r"g|green",
    "b": r"b|blue",
}
_NUMBER = re.compile(r"'?([-+]?\d+([.,]\d*)?(e\+?\d\d?)?)", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Entry:
    """One row of a class list.

    Attributes:
        colour: Packed as 0xRRGGBB.
        covers: All the mask values of the class, where it is one of nnU-Net's regions.
    """

    name: str
    value: int | None = None
    colour: int | None = None
    covers: tuple[int, ...] = ()

    @property
    def is_void(self) -> bool:
        """Whether the name marks the ignored label."""
        return self.name.strip("_").lower() in ("void", "ignore")

    @property
    def is_background(self) -> bool:
        """Whether the name is that of the background."""
        return self.name.strip("_").lower() in (BACKGROUND, "bg")


@dataclasses.dataclass(frozen=True)
class ClassList:
    """The classes of a data set. Either all have a value or none has, and so with colours.

    Attributes:
        path: The file that it comes from.
        entries: The classes, in order.
        are_drawn: Whether they are the classes of annotated shapes, and not of mask values.
        only_present: Whether a class counts only if some mask holds its value.
    """

    path: str
    entries: tuple[Entry, ...]
    are_drawn: bool = False
    only_present: bool = False

    def __post_init__(self) -> None:
        _check_count(self.path, len(self.entries))

    @property
    def has_values(self) -> bool:
        """Whether the rows give mask values."""
        return self.entries[0].value is not None

    @property
    def has_colours(self) -> bool:
        """Whether the rows give colours."""
        return self.entries[0].colour is not None


def read_class_list(path: PathLike) -> ClassList:
    """Reads one name to a line, or a table of names with values, `r,g,b` or hex colours."""
    path = os.fspath(path)
    if os.path.basename(path).lower() == "dataset.json":
        if (listed := read_dataset_json(path)) is None:
            raise UsageError(f"{path} has no labels with one value each. Pass a CSV as --classes.")
        return listed
    table = read_table(
        path, "class list", max_bytes=_MAX_BYTES, separators="\t;,|:=", within_cell=_INNER_COMMAS
    )
    if len(table.rows) > 2 * MOST_CLASSES:
        _check_count(path, len(table.rows))
    table = table._replace(rows=_class_rows(table))
    columns, rows = table.split_header(lambda row: _columns(row, is_first=row is table.rows[0]))
    entries: list[Entry] = []
    for row in _without_notes(rows, columns):
        entry = _entry(row, columns)
        if entry is None or (entries and _fields(entry) != _fields(entries[0])):
            raise UsageError(
                f"{path}, line {row.line}: cannot read this class. Give every row a name, "
                "with a whole value, r,g,b from 0 to 255, or a colour such as #ff8800."
            )
        entries.append(entry)
    if not entries:
        raise UsageError(f"{path} lists no classes. Write one name to a line.")
    if entries[0] == Entry("__ignore__"):  # labelme numbers its list from -1.
        entries = [Entry(entry.name, value) for value, entry in enumerate(entries, -1)][1:]
    return ClassList(path, tuple(entries))


def read_dataset_json(path: str) -> ClassList | None:
    """Reads the labels of nnU-Net or the Decathlon, if the file has such."""
    with contextlib.suppress(BadFileError, AttributeError, LookupError, TypeError, ValueError):
        document = parse_json(read_bytes(path, _MAX_BYTES))
        labels = document["labels"]
        if regions := _regions(labels, document.get("regions_class_order")):
            return ClassList(path, regions)
        rows = [(v, k) if isinstance(v, str) and k.isdigit() else (k, v) for k, v in labels.items()]
        entries = tuple(Entry(name, _number(str(value).strip("[]"))) for name, value in rows)
        if entries and all(entry.value is not None for entry in entries):
            return ClassList(path, entries)
    return None


def _regions(labels: dict[str, Any], order: list[int] | None) -> tuple[Entry, ...]:
    """Returns nnU-Net's regions. `order` gives the value that stands for each in a mask."""
    if not order or not any(isinstance(each, list) and len(each) > 1 for each in labels.values()):
        return ()
    listed = {name: each if isinstance(each, list) else [each] for name, each in labels.items()}
    plain = {name: each for name, each in listed.items() if name in (BACKGROUND, "ignore")}
    regions = {name: each for name, each in listed.items() if name not in plain}
    rows = [Entry(name, int(each[0])) for name, each in plain.items()]
    for (name, values), value in zip(regions.items(), order, strict=False):
        rows.append(Entry(name, int(value), covers=tuple(map(int, values))))
    known = {row.value for row in rows}
    others = sorted({value for row in rows for value in row.covers} - known)
    return (*rows, *(Entry(f"class {value}", value) for value in others))


def _check_count(path: str, count: int) -> None:
    if count > MOST_CLASSES:
        raise UsageError(
            f"{path} has {count:,} classes, and the limit is {MOST_CLASSES:,}. Merge some of them."
        )


def _class_rows(table: Table) -> list[Row]:
    """Splits the rows again where the file is no ordinary table: CVAT's, or one of bare names."""
    rows = table.rows
    cvat = [
        row._replace(cells=[found[1].strip(), found[2].strip()])
        for row in rows
        if (found := _CVAT_ROW.fullmatch(row.text))
    ]
    if len(cvat) == len(rows):
        return cvat
    # "wall, brick" is a name, and so are "class 1" and "class 2": in a table the names differ.
    names = {entry.name for row in rows if (entry := _entry(row, {})) and any(_fields(entry))}
    has_header = any(len(_columns(row, is_first=False)) > 1 for row in rows)
    if has_header or len(names) >= len(rows) / (1 if table.separator == " " else 2):
        return rows
    return [row._replace(cells=[row.text.strip(" \t,;").strip('"').strip()]) for row in rows]


def _without_notes(rows: list[Row], columns: dict[str, int]) -> list[Row]:
    """Drops what surrounds a table: a title, a row of totals, and notes after an empty line."""
    if len(columns) > 1 and rows and rows[-1].cell(0).lower() == "total":
        rows = rows[:-1]
    entries = (_entry(row, columns) for row in rows)
    full = [i for i, entry in enumerate(entries) if entry and any(_fields(entry))]
    if not full:
        return rows
    below = rows[full[-1] + 1 :]
    is_apart = below and below[0].line > rows[full[-1]].line + 1
    are_notes = is_apart and all(sum(map(bool, row.cells)) == 1 for row in below)
    return rows[0 if columns else full[0] : full[-1] + 1 if are_notes else None]


def _columns(row: Row, *, is_first: bool) -> dict[str, int]:
    """Returns the column of each key of `_HEADINGS`, or nothing if the row is not a header."""
    words = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in row.cells]
    if any(_NUMBER.fullmatch(word) or parse_colour(word) is not None for word in words):
        return {}
    found = {
        role: [i for i, word in enumerate(words) if re.fullmatch(pattern, word)]
        for role, pattern in _HEADINGS.items()
    }
    # In "label,name", the second column is the name, so the first must be the value.
    names = sorted(found["name"], key=lambda i: "name" not in words[i])
    found["name"], found["value"] = names[:1], found["value"] or names[1:]
    found["value"].sort(key=lambda i: "value" not in words[i])
    columns = {role: positions[0] for role, positions in found.items() if positions}
    if sum(map(bool, words)) == 1:
        return columns if names and (is_first or "name" in words[names[0]]) else {}
    return columns if names and len(columns) > 1 else {}


def _entry(row: Row, columns: dict[str, int]) -> Entry | None:
    """Returns the class in a row, or `None` if the row cannot be read."""
    if len(columns) <= 1:
        return _entry_without_header([cell for cell in row.cells if cell])
    name, value, text = (row.cell(columns.get(key)) for key in ("name", "value", "colour"))
    if "value" in columns and _number(value) is None:  # The headings may mean the reverse.
        name, value = value, name
    spellings = [" ".join(str(_number(row.cell(columns.get(channel)))) for channel in "rgb")]
    if text:  # A colour may spill over three cells, or have lost its "#00" in a spreadsheet.
        spellings += [text, ",".join(row.cells[columns["colour"] :][:3]), "#" + text.zfill(6)]
    colour = next((each for each in map(parse_colour, spellings) if each is not None), None)
    entry = Entry(name, _number(value), colour)
    return entry if name and any(_fields(entry)) else None


def _entry_without_header(cells: list[str]) -> Entry | None:
    """Takes the words as the name, one number as the value, and three as the colour."""
    if len(cells) == 1:
        return Entry(cells[0])
    numbers = [n for cell in cells if (n := _number(cell.strip("()[]"))) is not None]
    colours = [c for cell in cells if (c := parse_colour(cell)) is not None]
    words = [c for c in cells if _number(c.strip("()[]")) is None and parse_colour(c) is None]
    if len(numbers) in (3, 4):
        packed = parse_colour(" ".join(map(str, numbers[-3:])))
        if packed is None:
            return None
        numbers, colours = numbers[:-3], [packed]
    if not words or len(numbers) > 1:
        return None
    return Entry(" ".join(words), next(iter(numbers), None), next(iter(colours), None))


def _fields(entry: Entry) -> tuple[bool, bool]:
    """Returns whether a class has a value, and whether it has a colour."""
    return entry.value is not None, entry.colour is not None


def _number(text: str) -> int | None:
    """Reads a whole number, which a spreadsheet may have written as `3.0` or `3,00`."""
    found = _NUMBER.fullmatch(text.replace("\u2212", "-"))
    value = float(found[1].replace(",", ".")) if found else None
    return int(value) if value is not None and value.is_integer() else None
