"""Text files and tables, however an editor or a spreadsheet saved them."""

from __future__ import annotations

import csv
import json
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from tfrobust.faults import UsageError
from tfrobust.segmentation.data.errors import BadFileError, bad_annotation
from tfrobust.segmentation.data.files import read_bytes

TOO_DEEP = "is nested too deeply: the limit is about 1,000 levels"

# Without this list, a short Western text is now and then taken for Cyrillic or Chinese.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_SEPARATORS = "\t;,|:="
_REMARK = re.compile(r"\s*(```|sep=.\s*$|#(?![0-9a-fA-F]{6}))")


def as_text(data: bytes) -> str:
    """Decodes UTF-8, UTF-16 or Windows-1252. Raises `UnicodeError` for anything else."""
    import chardet

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)
    if found["encoding"] is None:
        raise UnicodeError("this is not text")
    return data.decode(found["encoding"])


def read_lines(path: str, what: str, largest: int) -> dict[int, str]:
    """Returns the lines of a list by their numbers, without remarks and empty rows.

    Raises:
        UsageError: The file, which messages call a `what`, cannot be read or is no list.
    """
    try:
        data = read_bytes(path, largest + 1)
        if len(data) > largest:
            raise UsageError(f"The {what} {path} passes the limit of {largest:,} bytes. Check it.")
        text = as_text(data.rstrip(b"\x1a"))
    except BadFileError as bad_file:
        raise UsageError(f"Cannot read the {what} {path}: {bad_file.message}.") from None
    except UnicodeError:
        text = "{"
    if "\0" in text or text.lstrip().startswith(("{", '["', "[{", "[\n")):
        raise UsageError(f"{path} is not a {what}. Save it as CSV, or with one name to a line.")
    text = unicodedata.normalize("NFC", text.replace("\ufeff", "").replace("\xa0", " "))
    return {
        number: line[:10_000]
        for number, line in enumerate(text.splitlines(), 1)
        if line.strip(' \t,;|"') and not _REMARK.match(line)
    }


def cells_of(line: str, separator: str) -> list[str]:
    """Splits one row of a table."""
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def separator_of(lines: list[str]) -> str:
    """Returns what separates the cells of a table, or a space if no other sign does."""
    sample = "\n".join(line[:500] for line in lines[:100])
    if not (signs := [sign for sign in _SEPARATORS if sign in sample]):
        return " "
    import clevercsv  # It takes longer to load than a small data set to audit.

    dialect = clevercsv.Detector().detect(sample, delimiters=signs)
    return (dialect and dialect.delimiter) or " "


def parse_json(data: bytes, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Returns the document in an annotation file, or refuses it with the place of the damage."""
    try:
        return json.loads(data, object_hook=object_hook)
    except RecursionError:
        raise bad_annotation(f"the JSON {TOO_DEEP}") from None
    except ValueError as error:
        raise bad_annotation(f"the JSON does not parse: {error}") from None


def as_cell(text: str) -> str:
    """Returns a name for a CSV file, so that a spreadsheet does not take it for a formula."""
    return "'" * text.lstrip(" ").startswith(("=", "+", "-", "@", "#", "\t", "\r")) + text
