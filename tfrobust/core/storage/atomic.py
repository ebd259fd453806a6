"""Writes that appear whole or not at all."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PARTIAL_PREFIX = ".partial-"


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a scratch path with the same suffix, which replaces `path` if the block succeeds."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f"{PARTIAL_PREFIX}{secrets.token_hex(6)}{target.suffix}")
    try:
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: str | os.PathLike[str], data: bytes) -> None:
    """Writes `data` to `path`, whole or not at all."""
    with atomic_path(path) as scratch:
        scratch.write_bytes(data)


def write_json(path: str | os.PathLike[str], document: Any) -> None:
    """Writes `document` as strict JSON, whole or not at all."""
    write_bytes(path, (json.dumps(document, indent=2, allow_nan=False) + "\n").encode())
