"""Lists every sample of an input with its label, without reading any, to judge losses by."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfrobust.core.guards.tfdata.keys import is_path
from tfrobust.core.training.adapters.single_rows import file_lists, holders_in
from tfrobust.faults import SampleId
from tfrobust.faults.bias import Census

_MOST_LABELS = 1000


def census_of_columns(columns: Sequence[Any]) -> Census:
    """Takes the first column of files as the samples, and the last one of few values as labels."""
    length = max(map(len, columns), default=0)
    tables = [np.asarray(each) for each in columns if len(each) == length > 0]
    files = [each for each in tables if each.ndim == 1 and _is_file(each[0])]
    others = (each for each in reversed(tables) if not any(each is f for f in files))
    labels = next(filter(None, map(labels_in, others)), [()] * length)
    if files:
        rows = (list(map(os.fsdecode, row)) for row in zip(*files, strict=True))
        samples = [SampleId(first, None, (*related,)) for first, *related in rows]
    else:
        samples = [SampleId(None, position) for position in range(length)]
    return list(zip(samples, labels, strict=True))


def census_of_attributes(dataset: Any) -> Census:
    """Does the same for the lists that a `PyDataset` holds. It needs a list of files."""
    for holder in holders_in(dataset):
        if files := list(file_lists(holder).values()):
            named = (
                v
                for k, v in vars(holder).items()
                if any(w in k for w in ("label", "class", "target")) or k == "y"
            )
            labels = [
                v for v in named if isinstance(v, list | np.ndarray) and len(v) == len(files[0])
            ]
            return census_of_columns([*files, *labels])
    return []


def labels_in(column: np.ndarray) -> list[tuple[str, ...]] | None:
    """Returns each row's labels, if the column holds a few whole numbers, names or one-hot rows."""
    column = column[:, 0] if column.shape[1:] == (1,) else column
    if column.dtype.kind not in "biufOSU" or column.ndim > 2:
        return None
    if column.ndim == 2:
        is_hot = column.dtype.kind in "biuf" and np.isin(column, (0, 1)).all()
        return [tuple(map(str, np.flatnonzero(row))) for row in column] if is_hot else None
    names: list[tuple[str, ...]]
    if column.dtype.kind in "biuf":
        known = np.isfinite(column)
        if (column[known] % 1).any():
            return None
        names = [
            (str(int(value)),) if ok else ()
            for value, ok in zip(column.tolist(), known, strict=True)
        ]
    else:
        names = [(os.fsdecode(v) if isinstance(v, bytes) else str(v),) for v in column.tolist()]
    return names if len(set(names)) <= min(_MOST_LABELS, len(names) / 2) else None


def _is_file(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike) and is_path(os.fsdecode(value))
