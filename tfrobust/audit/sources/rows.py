"""Measures the rows of a batch, at about the speed of reading its memory."""

from __future__ import annotations

from typing import Any

import numpy as np
import xxhash

from tfrobust.audit.sources.source import ValueRange

_VALUES_SAMPLED = 1024
_MOST_CLASSES = 4096


def arrays_in(nested: Any, size: int) -> list[np.ndarray]:
    """Returns the dense parts of a batch that have a row for each sample, without copying them."""
    import tensorflow as tf

    dense = (leaf for leaf in tf.nest.flatten(nested) if isinstance(leaf, tf.Tensor))
    arrays = (np.asarray(leaf.numpy() if leaf.dtype == tf.string else leaf) for leaf in dense)
    return [each for each in arrays if each.shape[:1] == (size,)]


def row_digests(nested: Any, size: int) -> list[bytes]:
    """Returns a hash of each sample's values, or nothing for each if a part is ragged or sparse."""
    import tensorflow as tf

    if any(isinstance(e, tf.RaggedTensor | tf.SparseTensor) for e in tf.nest.flatten(nested)):
        return [b""] * size
    hashes, arrays = [xxhash.xxh3_128() for _ in range(size)], arrays_in(nested, size)
    for array in arrays:
        for digest, row in zip(hashes, np.ascontiguousarray(array).reshape(size, -1), strict=True):
            digest.update(b"\0".join(row) if array.dtype == object else row.view(np.uint8).data)
    return [digest.digest() if arrays else b"" for digest in hashes]


def row_ranges(part: str, array: np.ndarray) -> list[ValueRange]:
    """Returns the values of each row. NaN shows in its lowest and its highest."""
    rows = array.reshape(len(array), -1)
    some = rows[:, :: rows.shape[1] // _VALUES_SAMPLED | 1].astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        typical = np.abs(some.mean(axis=1)) + some.std(axis=1)
    columns = (each.tolist() for each in (rows.min(axis=1), rows.max(axis=1), typical))
    is_scalar = rows.shape[1] == 1
    return [
        ValueRange(part, low, high, usual, low == high and (not is_scalar or low == 0))
        for low, high, usual in zip(*columns, strict=True)
    ]


def row_labels(target: np.ndarray) -> list[dict[str, int]] | None:
    """Returns how often each row holds each class, or `None` if the targets are not classes."""
    if target.dtype == object:
        names = (b" ".join(row).decode(errors="replace") for row in target.reshape(len(target), -1))
        return [{name: 1} for name in names]
    if target.dtype.kind not in "biuf" or not target.size:
        return None
    if target.ndim in (2, 4) and target.shape[-1] > 1 and target.min() >= 0 and target.max() <= 1:
        counts = target.reshape(len(target), -1, target.shape[-1]).sum(axis=1, dtype=np.float64)
        if not (counts % 1).any():  # One-hot.
            return [{str(n): int(row[n]) for n in np.flatnonzero(row)} for row in counts]
    found = list(map(_whole_numbers, target.reshape(len(target), -1)))
    return found if sum(map(bool, found)) * 2 > len(found) else None


def _whole_numbers(row: np.ndarray) -> dict[str, int]:
    """Returns how often each value comes, or nothing unless all are whole numbers."""
    if len(row) == 1:
        return {f"{value:.0f}": 1} if (value := float(row[0])).is_integer() else {}
    ends = np.append(np.flatnonzero(row[1:] != row[:-1]), len(row) - 1)  # A mask has long runs.
    values = row[ends].astype(np.float64)
    if not (np.isfinite(values) & (values == np.rint(values))).all():
        return {}
    classes, members = np.unique(values, return_inverse=True)
    counts = np.bincount(members, np.diff(ends, prepend=-1))
    return {f"{n:.0f}": int(c) for n, c in zip(classes[:_MOST_CLASSES], counts, strict=False)}
