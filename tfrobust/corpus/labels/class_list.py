"""Class lists, however a person or a spreadsheet saved them."""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import os
import re
import unicodedata

from tfrobust.corpus.options import PathLike
from tfrobust.corpus.text import as_text, separator_of
from tfrobust.faults import UsageError

FILE_NAMES = ("classes.csv", "class_dict.csv", "class_names.txt")

_LARGEST_FILE = 4_000_000
_HEADINGS = {
    "name": r"((class|label|category)_?)?(names?|title)|class(es)?|labels?|categor(y|ies)",
    "value": r"((class|label|pixel|mask|gr[ae]y|category)_?)?(values?|id|idx|index|code|number)",
    "colour": r"(hex_?)?colou?r(_?(code|hex|rgb))?|hex(_?code)?|rgb(_?values?)?",
    "r": r"r|red",
    "g": r"g|green",
    "b": r"b|blue",
}
_NUMBER = re.compile(r"'?([-+]?\d+([.,]\d*)?(e\+?\d\d?)?)", re.IGNORECASE)
_HEX = re.compile(r"(?:#|0x)([0-9a-f]{6})(?:ff)?", re.IGNORECASE)
_TRIPLE = re.compile(r"(?:rgb)?[(\[]?\s*(\d+)[,;\s]+(\d+)[,;\s]+(\d+)\s*[)\]]?", re.IGNORECASE)
_REMARK = re.compile(r"\s*(```|sep=.\s*$|# |#(?![0-9a-fA-F]{6}))")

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


@dataclasses.dataclass(frozen=True)
class ClassList:
    """The rows of a class list, which all give the same things."""

    path: str
    entries: tuple[Entry, ...]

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
    rows = _split(_read_text(path))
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


def _read_text(path: str) -> str:
    if not os.path.isfile(path):
        raise UsageError(f"The class list {path} is not a file.")
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the class list {path}: {error.strerror}.") from error
    with contextlib.suppress(UnicodeError):
        text = as_text(data.rstrip(b"\x1a"))
        is_json = text.lstrip().startswith(("{", '["', "[{", "[\n"))
        if len(data) <= _LARGEST_FILE and not is_json:
            return unicodedata.normalize("NFC", text.replace("\ufeff", "").replace("\xa0", " "))
    raise UsageError(f"{path} is not a class list. Save it as CSV, or with one name to a line.")


def _split(text: str) -> list[_Row]:
    """Returns the cells of each line. In a list of bare names, the whole line is one cell."""
    lines = {
        number: line[:10_000]
        for number, line in enumerate(text.splitlines(), 1)
        if line.strip(' \t,;|"') and not _REMARK.match(line)
    }
    separator = separator_of(list(lines.values()))
    rows = [
        [
            cell.strip()
            for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        ]
        for line in lines.values()
    ]
    # "wall, brick" is a name, and so are "class 1" and "class 2": in a table the names differ.
    named = {each.name for row in rows if (each := _entry(row, {})) and any(_gives(each))}
    has_header = any(len(_header(row, is_first=False)) > 1 for row in rows)
    if not has_header and len(named) < len(rows) / (1 if separator == " " else 2):
        rows = [[line.strip(" \t,;").strip('"').strip()] for line in lines.values()]
    return list(zip(lines, rows, strict=True))


def _header(cells: list[str], *, is_first: bool) -> dict[str, int]:
    """Returns the column of each heading, if the row is a header."""
    words = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
    if any(_NUMBER.fullmatch(word) or _colour(word) is not None for word in words):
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
        colour = next((c for c in map(_colour, spellings) if c is not None), None)
        given = value is not None or colour is not None
        return Entry(cell["name"], value, colour) if cell["name"] and given else None
    cells = [cell for cell in cells if cell]
    if len(cells) == 1:
        return Entry(cells[0])
    numbers = [n for cell in cells if (n := _number(cell.strip("()[]"))) is not None]
    colours = [c for cell in cells if (c := _colour(cell)) is not None]
    words = [c for c in cells if _number(c.strip("()[]")) is None and _colour(c) is None]
    if len(numbers) in (3, 4):
        packed = _colour(" ".join(map(str, numbers[-3:])))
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


def _colour(text: str) -> int | None:
    if found := _HEX.fullmatch(text):
        return int(found[1], 16)
    if found := _TRIPLE.fullmatch(text[:40]):
        red, green, blue = map(int, found.groups())
        return red << 16 | green << 8 | blue if max(red, green, blue) <= 255 else None
    return None
