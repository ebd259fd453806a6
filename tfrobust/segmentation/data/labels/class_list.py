"""Class lists, however a person or a spreadsheet saved them."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re

from tfrobust.faults import UsageError
from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.files import read_bytes
from tfrobust.segmentation.data.labels.colours import parse_colour
from tfrobust.segmentation.data.options import PathLike
from tfrobust.segmentation.data.tables import cells_of, parse_json, read_lines, separator_of

FILE_NAMES = (
    *("classes.csv", "class_dict.csv", "class_names.txt"),
    *("labelmap.txt", "_classes.csv", "dataset.json"),
)
MOST_CLASSES = 4096
BACKGROUND = "background"

_LARGEST_FILE = 4_000_000
_INNER_COMMAS = re.compile(r"[(\[]?\b\d{1,3}, ?\d{1,3}, ?\d{1,3}\b[)\]]?|(?<=[a-z]), (?=[a-z]{2})")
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

_Row = tuple[int, list[str]]


@dataclasses.dataclass(frozen=True)
class Entry:
    """One row of a class list. `colour` is packed as 0xRRGGBB."""

    name: str
    value: int | None = None
    colour: int | None = None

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
    """The rows of a class list, which all give the same things.

    Attributes:
        path: The file that it comes from.
        entries: The rows.
        are_drawn: Whether they name the shapes of annotations, and not the values of masks.
        only_present: Whether a row counts only if some mask holds its value.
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
    rows = _split(read_lines(path, "class list", _LARGEST_FILE), path)
    headers = [_header(cells, is_first=i == 0) for i, (_, cells) in enumerate(rows)]
    columns = max(headers, key=len, default={})
    if columns:
        position = headers.index(columns)
        rows = [row for row in rows[position + 1 :] if row[1] != rows[position][1]]
    if len(columns) > 1 and rows and rows[-1][1][0].lower() == "total":
        rows.pop()
    parsed = [(line, _entry(cells, columns)) for line, cells in rows]
    if given := [i for i, (_, entry) in enumerate(parsed) if entry and any(_gives(entry))]:
        # Words alone above a table are its title; below it and apart from it, they are notes.
        below = rows[given[-1] + 1 :]
        are_notes = all(sum(map(bool, cells)) == 1 for _, cells in below)
        if below and are_notes and below[0][0] > rows[given[-1]][0] + 1:
            parsed = parsed[: given[-1] + 1]
        parsed = parsed[0 if columns else given[0] :]
    entries = [entry for _, entry in parsed if entry]
    for line, entry in parsed:
        if entry is None or _gives(entry) != _gives(entries[0]):
            raise UsageError(
                f"{path}, line {line}: cannot read this class. Give every row a name, "
                "with a whole value, r,g,b from 0 to 255, or a colour such as #ff8800."
            )
    if not entries:
        raise UsageError(f"{path} lists no classes. Write one name to a line.")
    if entries[0] == Entry("__ignore__"):  # labelme numbers its list from -1.
        entries = [Entry(entry.name, value) for value, entry in enumerate(entries, -1)][1:]
    return ClassList(path, tuple(entries))


def read_dataset_json(path: str) -> ClassList | None:
    """Reads the labels of nnU-Net or the Decathlon, if the file has such and each is one value."""
    with contextlib.suppress(BadFileError, AttributeError, KeyError, TypeError):
        labels = parse_json(read_bytes(path, _LARGEST_FILE))["labels"]
        rows = [(v, k) if isinstance(v, str) and k.isdigit() else (k, v) for k, v in labels.items()]
        entries = tuple(Entry(name, _number(str(value).strip("[]"))) for name, value in rows)
        if entries and all(entry.value is not None for entry in entries):
            return ClassList(path, entries)
    return None


def _check_count(path: str, count: int) -> None:
    if count > MOST_CLASSES:
        raise UsageError(
            f"{path} has {count:,} classes, and the limit is {MOST_CLASSES:,}. Merge some of them."
        )


def _split(lines: dict[int, str], path: str) -> list[_Row]:
    """Returns the cells of each line. In a list of bare names, the whole line is one cell."""
    if len(lines) > 2 * MOST_CLASSES:
        _check_count(path, len(lines))
    if all(cvat := [_CVAT_ROW.fullmatch(line) for line in lines.values()]):
        return [
            (n, [row[1].strip(), row[2].strip()]) for n, row in zip(lines, cvat, strict=True) if row
        ]
    # The commas within a colour or a name say nothing of what separates the cells.
    separator = separator_of([_INNER_COMMAS.sub("0", line) for line in lines.values()])
    rows = [cells_of(line, separator) for line in lines.values()]
    # "wall, brick" is a name, and so are "class 1" and "class 2": in a table the names differ.
    named = {each.name for row in rows if (each := _entry(row, {})) and any(_gives(each))}
    has_header = any(len(_header(row, is_first=False)) > 1 for row in rows)
    if not has_header and len(named) < len(rows) / (1 if separator == " " else 2):
        rows = [[line.strip(" \t,;").strip('"').strip()] for line in lines.values()]
    return list(zip(lines, rows, strict=True))


def _header(cells: list[str], *, is_first: bool) -> dict[str, int]:
    """Returns the column of each heading, if the row is a header."""
    words = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
    if any(_NUMBER.fullmatch(word) or parse_colour(word) is not None for word in words):
        return {}
    found = {
        role: [i for i, word in enumerate(words) if re.fullmatch(pattern, word)]
        for role, pattern in _HEADINGS.items()
    }
    names = sorted(found["name"], key=lambda i: "name" not in words[i])
    found["name"], found["value"] = names[:1], found["value"] or names[1:]
    found["value"].sort(key=lambda i: "value" not in words[i])
    columns = {role: positions[0] for role, positions in found.items() if positions}
    if sum(map(bool, words)) == 1:
        return columns if names and (is_first or "name" in words[names[0]]) else {}
    return columns if names and len(columns) > 1 else {}


def _entry(cells: list[str], columns: dict[str, int]) -> Entry | None:
    if len(columns) > 1:
        cell = {role: cells[i] if i < len(cells) else "" for role, i in columns.items()}
        if "value" in cell and _number(cell["value"]) is None:  # As in "label,name" turned round.
            cell["name"], cell["value"] = cell["value"], cell["name"]
        value = _number(cell.get("value", ""))
        spellings = [" ".join(str(_number(cell.get(channel, ""))) for channel in "rgb")]
        if text := cell.get("colour"):  # It may spill over three cells, or have lost its "#00".
            spellings += [text, ",".join(cells[columns["colour"] :][:3]), "#" + text.zfill(6)]
        colour = next((c for c in map(parse_colour, spellings) if c is not None), None)
        given = value is not None or colour is not None
        return Entry(cell["name"], value, colour) if cell["name"] and given else None
    cells = [cell for cell in cells if cell]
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


def _gives(entry: Entry) -> tuple[bool, bool]:
    return entry.value is not None, entry.colour is not None


def _number(text: str) -> int | None:
    found = _NUMBER.fullmatch(text.replace("\u2212", "-"))
    value = float(found[1].replace(",", ".")) if found else None
    return int(value) if value is not None and value.is_integer() else None
