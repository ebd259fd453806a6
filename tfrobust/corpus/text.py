"""Text files and tables, however an editor or a spreadsheet saved them."""

from __future__ import annotations

# Without this list, a short Western text is now and then taken for Cyrillic or Chinese.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")


def as_text(data: bytes) -> str:
    """Decodes UTF-8, UTF-16 or Windows-1252. Raises `UnicodeError` for anything else."""
    import chardet

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)
    if found["encoding"] is None:
        raise UnicodeError("this is not text")
    return data.decode(found["encoding"])


def separator_of(lines: list[str]) -> str:
    """Returns what separates the cells of a table, or a space if no other sign does."""
    import clevercsv

    sample = "\n".join(line[:500] for line in lines[:100])
    dialect = clevercsv.Detector().detect(sample, delimiters=list("\t;,|:="))
    return (dialect and dialect.delimiter) or " "
