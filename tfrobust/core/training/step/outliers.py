"""Says whether the values of a row show it to be invalid. A large loss alone does not."""

from __future__ import annotations

import collections
import itertools
import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfrobust.core.training.batches import Batch, has_rows
from tfrobust.core.training.distribute.cluster import Cluster
from tfrobust.faults import SampleId

# Beside a value that is this many times as large, all others vanish in a float32 sum.
_ABSURD = 1e7
_ABSURD_AMONG_ZEROS = 1e12
_SPARSE_SHARE = 0.25


class Outlier(NamedTuple):
    """One tensor of one sample, whose values are far larger than any that were trained on.

    Attributes:
        part: The tensor's number in the flattened batch.
        size: Its greatest magnitude.
        may_be_data: Whether it counts as data once another sample like it has come.
    """

    sample: SampleId
    digest: str
    epoch: int | None
    part: int
    size: float
    may_be_data: bool

    @classmethod
    def from_json(cls, stored: list[Any]) -> Outlier:
        """Reads the list as which JSON stores it."""
        return cls(SampleId.from_json(stored[0]), *stored[1:])


class Outliers:
    """Knows how large the values of the data are, and which samples lie outside that range.

    A sample is outside if a gap of more than `factor` parts it from all smaller ones. Rare large
    targets, weights and sparse features are common in real data, so two such samples widen the
    range. Dense inputs of another scale, and absurd values, never do.

    Attributes:
        outside: The samples that have spiked, and are still outside. Equal on all workers.
    """

    def __init__(self, factor: float, cluster: Cluster, *, has_stable_ids: bool) -> None:
        self.outside: list[Outlier] = []
        self._factor, self._cluster, self._has_stable_ids = factor, cluster, has_stable_ids
        self._greatest: dict[int, float] = {}
        self._long_tailed: set[int] = set()

    def widen(self, batch: Batch) -> float:
        """Takes the values of `batch` for data. Returns by what factor the range has grown."""
        growths = [self._widen(part, sizes.max()) for part, _, sizes in _parts(batch)]
        return max(growths, default=1.0)

    def widen_to_usual(self, batches: Sequence[Batch]) -> float:
        """Widens the range to what most of `batches` reach, since one may still be corrupt."""
        peaks = collections.defaultdict(list)
        for part, _, sizes in itertools.chain.from_iterable(map(_parts, batches)):
            peaks[part].append(float(sizes.max()))
        growths = [self._widen(part, statistics.median_low(each)) for part, each in peaks.items()]
        return max(growths, default=1.0)

    def find(self, batch: Batch, epoch: int | None = None) -> dict[int, list[Outlier]]:
        """Returns the rows of `batch` that are outside the range."""
        x = batch.data[:1] if isinstance(batch.data, tuple) else batch.data
        inputs = len(tf.nest.flatten(x))
        found: dict[int, list[tuple[int, float, bool]]] = {}
        for part, leaf, sizes in _parts(batch):
            median = np.sort(sizes)[(batch.size - 1) // 2]
            edge = self._edge(part, self._greatest.get(part, float(median)), sizes.tolist())
            for row in np.flatnonzero(sizes > edge).tolist():
                size = float(sizes[row])
                absurd = _ABSURD * max(edge, 1) if edge else _ABSURD_AMONG_ZEROS
                may_be_rare = part >= inputs or not edge or _is_sparse(leaf, row, sizes, edge)
                found.setdefault(row, []).append((part, size, may_be_rare and size < absurd))
        outliers, rows = {}, sorted(found)
        for row, digest in zip(rows, batch.digests(rows) if rows else (), strict=True):
            sample, may_be_data = batch.samples[row], all(each for *_, each in found[row])
            outliers[row] = [
                Outlier(sample, digest, epoch, part, size, may_be_data)
                for part, size, _ in found[row]
            ]
        return outliers

    def review(self, new: list[Outlier]) -> float:
        """Adds `new` to those `outside`, and keeps the ones that the others do not explain.

        Every worker must call this. Returns by what factor the range has grown.
        """
        growths = [1.0]
        message = json.dumps([list(self._greatest.items()), new]).encode()
        for greatest, stored in map(json.loads, self._cluster.gather_bytes(message)):
            growths += [self._widen(part, size) for part, size in greatest]
            for each in map(Outlier.from_json, stored):
                self.outside = [*(old for old in self.outside if not self._same(old, each)), each]
        for part in {each.part for each in self.outside} & self._greatest.keys():
            alike = [each for each in self.outside if each.part == part]
            rare = sorted(each.size for each in alike if each.may_be_data)
            edge = self._greatest[part]
            if len(rare) > 1:
                self._long_tailed.add(part)
                edge = max(edge, rare[-2])
            sizes = [each.size for each in alike]
            growths.append(self._widen(part, self._edge(part, edge, sizes)))
        self.outside = [
            each for each in self.outside if each.size > self._greatest.get(each.part, 0)
        ]
        return max(growths)

    def get_state(self) -> dict[str, Any]:
        """Returns what it knows, as JSON values."""
        return {
            "outside": [[list(each.sample), *each[1:]] for each in self.outside],
            "greatest": list(self._greatest.items()),
            "long_tailed": sorted(self._long_tailed),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Takes back what `get_state` returned."""
        self.outside = list(map(Outlier.from_json, state.get("outside", ())))
        self._greatest = dict(state.get("greatest", ()))
        self._long_tailed = set(state.get("long_tailed", ()))

    def _widen(self, part: int, size: float) -> float:
        before = self._greatest.get(part, float(size))
        self._greatest[part] = max(before, float(size))
        return max(self._greatest[part], 1) / max(before, 1)

    def _edge(self, part: int, edge: float, sizes: list[float]) -> float:
        """Returns the greatest of `sizes` that no gap parts from `edge`."""
        gap = self._factor ** (2 if part in self._long_tailed else 1)
        for size in sorted(sizes):
            if edge < size <= gap * (edge or 1):
                edge = size
        return edge

    def _same(self, one: Outlier, other: Outlier) -> bool:
        """Without stable identities, an augmented sample is known by its size in a later epoch."""
        if one.part != other.part:
            return False
        if self._has_stable_ids:
            return one.sample == other.sample
        return one.digest == other.digest or (one.epoch != other.epoch and one.size == other.size)


def _parts(batch: Batch) -> Iterator[tuple[int, Any, np.ndarray]]:
    """Yields each tensor of numbers with its own number, and the size of each of its rows."""
    for part, leaf in enumerate(tf.nest.flatten(batch.data) if batch.size else ()):
        if not (has_rows(leaf, batch.size) and (leaf.dtype.is_floating or leaf.dtype.is_integer)):
            continue
        if isinstance(leaf, tf.Tensor):
            yield part, leaf, _magnitudes(leaf).reshape(batch.size, -1).max(axis=1, initial=0)
        else:
            sparse = leaf if isinstance(leaf, tf.SparseTensor) else leaf.to_sparse()
            sizes = np.zeros(batch.size, np.float32)
            np.maximum.at(sizes, np.asarray(sparse.indices)[:, 0], _magnitudes(sparse.values))
            yield part, leaf, sizes


def _magnitudes(values: tf.Tensor) -> np.ndarray:
    """NaN and infinity count as zero: whether they matter is judged elsewhere."""
    with np.errstate(over="ignore"):
        magnitudes = np.abs(np.asarray(values).astype(np.float32, copy=False))
    magnitudes[~np.isfinite(magnitudes)] = 0
    return magnitudes


def _is_sparse(leaf: Any, row: int, sizes: np.ndarray, edge: float) -> bool:
    """Returns whether a row is large only in a few features, which most other rows lack."""
    if not isinstance(leaf, tf.Tensor):
        return isinstance(leaf, tf.SparseTensor)
    values = _magnitudes(leaf).reshape(len(sizes), -1)
    is_large = values[row] > edge
    others = values[sizes <= edge][:, is_large]
    is_few = is_large.sum() <= max(1, _SPARSE_SHARE * len(is_large))
    return bool(is_few and np.count_nonzero(others) <= _SPARSE_SHARE * others.size)
