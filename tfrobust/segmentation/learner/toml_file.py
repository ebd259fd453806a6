"""Reads TOML however an editor saved it, and writes it."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from tfrobust.core.storage.tables import as_text
from tfrobust.faults import UsageError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read(path: Path) -> dict[str, Any]:
    """Returns the document at `path`."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Name a TOML file.") from None
    return parse(data, origin=str(path))


def parse(data: bytes, *, origin: str) -> dict[str, Any]:
    """Returns the document in `data`. Errors name `origin`."""
    try:
        text = as_text(data)
    except UnicodeError:
        raise UsageError(f"{origin} is not text. Save it as UTF-8.") from None
    if not text.strip():
        raise UsageError(f"{origin} is empty. Write the settings in it, or do without it.")
    try:
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except tomllib.TOMLDecodeError as error:
        advice = "Write each line as key = value, with text in straight quotes."
        if "\u00a0" in text:
            advice = "Replace its non-breaking spaces with plain ones."
        elif "\\" in text:
            advice = "Put a path that has backslashes in single quotes."
        raise UsageError(f"{origin} is not valid TOML: {error}. {advice}") from None


def render(document: Mapping[str, Any]) -> bytes:
    """Returns `document` as a file. Bytes of a path that are not UTF-8 become question marks."""
    return tomli_w.dumps(document).encode(errors="replace")
