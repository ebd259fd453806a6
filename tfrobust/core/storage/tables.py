"""Reads lists and tables, however an editor or a spreadsheet saved them."""

from __future__ import annotations

import csv
import io
import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tfrobust.faults import UsageError

MAX_BYTES = 200_000_000

# Without this list, a short Western text is now and then taken for Cyrillic or Chinese.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
# A Markdown fence, Excel's "sep=;", or a "#" that does not begin a colour.
_COMMENT = re.compile(r"\s*(```|sep=.\s*$|#(?![0-9a-fA-F]{6}))")
_JSON_STARTS = ("{", '["', "[{", "[\n")


class Row(NamedTuple):
    """One row of a table: its line number from 1, the whole line, and the stripped cells."""

    line: int
    text: str
    cells: list[str]

    def cell(self, column: int | None) -> str:
        """Returns a cell, or an empty text if the row has no such column."""
        return "" if column is None or column >= len(self.cells) else self.cells[column]


class Table(NamedTuple):
    """The rows of a file, and the character that separates their cells."""

    rows: list[Row]
    separator: str

    def split_header(
        self, columns_of: Callable[[Row], dict[str, int]]
    ) -> tuple[dict[str, int], list[Row]]:
        """Returns the columns that the header names, and the rows below it.

        `columns_of` returns the position of each heading that it knows in a row. The row with most
        of them is the header. A title above it and repeats of it are dropped. If there is no
        header, no columns and all the rows are returned.
        """
        header = max(self.rows, key=lambda row: len(columns_of(row)), default=None)
        if header is None or not (columns := columns_of(header)):
            return {}, self.rows
        return columns, [r for r in self.rows if r.line > header.line and r.cells != header.cells]


def read_table(
    path: str,
    what: str,
    *,
    max_bytes: int = MAX_BYTES,
    separators: str = ",;\t|",
    within_cell: str | None = None,
) -> Table:
    """Reads a table with one row to a line. Cells may be of any length.

    Args:
        path: The file.
        what: What messages call the file, such as "class list".
        max_bytes: A larger file is refused.
        separators: The characters that may separate cells. If none does, spaces do.
        within_cell: A regular expression for text that says nothing about the separator, such as
            the colour `0,128,255`.

    Raises:
        UsageError: The file cannot be read, is too large, or is not text.
    """
    lines = read_lines(path, what, max_bytes=max_bytes)
    sample = "\n".join(line[:500] for line in list(lines.values())[:100])
    separator = _separator(re.sub(within_cell, "0", sample) if within_cell else sample, separators)
    csv.field_size_limit(max(csv.field_size_limit(), max_bytes))
    rows = []
    for number, line in lines.items():
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        rows.append(Row(number, line, [cell.strip() for cell in cells]))
    return Table(rows, separator)


def read_lines(path: str, what: str, *, max_bytes: int = MAX_BYTES) -> dict[int, str]:
    """Returns the lines of a file by their numbers, without comments and empty rows.

    The arguments and errors are those of `read_table`.
    """
    try:
        if os.path.getsize(path) > max_bytes:
            raise UsageError(f"The {what} {path} is over the limit of {max_bytes:,} bytes.")
        if not os.path.isfile(path):  # Opening a named pipe would wait for ever.
            raise UsageError(f"Cannot read the {what} {path}: it is a folder, pipe or device.")
        with open(path, "rb") as file:
            text = as_text(file.read().rstrip(b"\x1a"))
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {path}: {error.strerror}.") from None
    except UnicodeError:
        text = None
    if text is None or "\0" in text or text.lstrip().startswith(_JSON_STARTS):
        raise UsageError(f"{path} is not a {what}. Save it as CSV, or with one name to a line.")
    text = unicodedata.normalize("NFC", text.replace("\ufeff", "").replace("\xa0", " "))
    return {
        number: line
        for number, line in enumerate(text.splitlines(), 1)
        if line.strip(' \t,;|"') and not _COMMENT.match(line)
    }


def as_text(data: bytes) -> str:
    """Decodes UTF-8, UTF-16 or Windows-1252. Raises `UnicodeError` for anything else."""
    import chardet

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)
    if found["encoding"] is None:
        raise UnicodeError("this is not text")
    return data.decode(found["encoding"])


def table_bytes(rows: Iterable[Iterable[object]]) -> bytes:
    """Returns the content of a CSV file. Put any text of the user's through `as_cell` first."""
    csv.writer(table := io.StringIO()).writerows(rows)
    return table.getvalue().encode(errors="replace")


def as_cell(text: str) -> str:
    """Returns a text for a CSV file, so that a spreadsheet does not take it for a formula."""
    return "'" * text.lstrip(" ").startswith(("=", "+", "-", "@", "#", "\t", "\r")) + text


def _separator(sample: str, candidates: str) -> str:
    if not (present := [each for each in candidates if each in sample]):
        return " "
    import clevercsv  # It takes longer to load than a small data set to audit.

    dialect = clevercsv.Detector().detect(sample, delimiters=present)
    return (dialect and dialect.delimiter) or " "
