"""Renames the files in a stored state, after the data's folder has moved."""

from __future__ import annotations

import os
from typing import Any


def moved(state: Any, then: str | None, now: str | None) -> Any:
    """Returns nested JSON values with every path moved as the file `then` has moved to `now`."""
    if not (then and now) or then == now:
        return state
    old, new = then.split(os.sep), now.split(os.sep)
    if old[-1] != new[-1]:  # It is another file, so the data has changed.
        return state
    while old and new and old[-1] == new[-1]:
        del old[-1], new[-1]
    before, after = ("".join(part + os.sep for part in parts) for parts in (old, new))

    def rename(value: Any, is_path: bool) -> Any:
        if isinstance(value, dict):
            return {key: rename(each, key in ("path", "related")) for key, each in value.items()}
        if isinstance(value, list):
            is_sample = len(value) == 3 and isinstance(value[2], list)
            return [rename(each, is_path or is_sample) for each in value]
        is_moved = is_path and isinstance(value, str) and value.startswith(before)
        return after + value[len(before) :] if is_moved else value

    return rename(state, isinstance(state, list))
