"""A batch, and the ways in which one is measured and cut."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.faults import SampleId


def by_position(keys: Any) -> list[SampleId]:
    """Identifies samples that have no file by their keys, which are their positions."""
    return [SampleId(None, position) for position in np.asarray(keys).tolist()]


@dataclasses.dataclass(eq=False)
class Batch:
    """The nested tensors of one step, and which samples they are.

    Attributes:
        data: What `train_step` is given.
        keys: An array, a tensor or a range, with a row for each sample.
        identify: Turns `keys` into identities. It is called only where they are needed.
        start: The place of its first sample in the pass.
        shards: Its parts on the replicas' devices, if they were sent ahead.
    """

    data: Any
    keys: Any
    identify: Callable[[Any], list[SampleId]] = by_position
    start: int = 0
    shards: Any = None

    @functools.cached_property
    def size(self) -> int:
        """The number of samples."""
        return len(self.keys)

    @functools.cached_property
    def samples(self) -> list[SampleId]:
        """The identity of each sample."""
        return self.identify(self.keys)

    def take(self, rows: Sequence[int]) -> Batch:
        """Returns the samples in `rows`."""
        index = np.asarray(rows, np.int64)
        data = tf.nest.map_structure(lambda leaf: _take(leaf, self.size, index), self.data)
        start = self.start + (rows[0] if len(rows) else 0)
        return Batch(data, np.asarray(self.keys)[index], self.identify, start)

    def filled(self, size: int) -> Batch:
        """Returns `size` rows: its own, and then copies of them."""
        return self if size == self.size else self.take(np.resize(range(self.size), size).tolist())

    def digests(self, rows: Sequence[int]) -> list[str]:
        """Returns a digest of the values of each of `rows`, by which a sample is recognised."""
        hashes = [hashlib.sha256() for _ in rows]
        for leaf in (leaf for leaf in tf.nest.flatten(self.data) if has_rows(leaf, self.size)):
            array = np.asarray(leaf) if _is_plain(leaf) else None
            for digest, row in zip(hashes, rows, strict=True):
                if array is not None:
                    digest.update(array[row].tobytes())
                else:
                    for part in tensors_of(_take(leaf, self.size, np.array([row]))):
                        digest.update(tf.io.serialize_tensor(part).numpy())
        return [digest.hexdigest()[:32] for digest in hashes]

    def digest(self) -> int:
        """Returns a checksum of the values, by which a replayed batch is recognised."""
        checksum = 0
        for part in tensors_of(self.data):
            checksum = zlib.crc32(tf.io.serialize_tensor(part).numpy(), checksum)
        return checksum


def tensors_of(nested: Any) -> list[Any]:
    """Returns the plain tensors of nested values, or the specs of nested specs."""
    return [each for each in tf.nest.flatten(nested, expand_composites=True) if each is not None]


def packed(structure: Any, tensors: Sequence[tf.Tensor]) -> Any:
    """Reverses `tensors_of`, for values that are nested as `structure` is."""
    rest, leaves = iter(tensors), tf.nest.flatten(structure, expand_composites=True)
    values = [None if each is None else next(rest) for each in leaves]
    return tf.nest.pack_sequence_as(structure, values, expand_composites=True)


def size_of(data: Any) -> int:
    """Returns the number of samples in nested tensors, as Keras counts it."""
    sized = (leaf for leaf in tf.nest.flatten(data) if leaf is not None and leaf.shape.rank)
    first = next(sized, None)
    return 1 if first is None else _length(first)


def has_rows(leaf: Any, size: int) -> bool:
    """Returns whether a tensor holds one row for each of `size` samples."""
    return leaf is not None and bool(leaf.shape.rank) and _length(leaf) == size


def spec_of(data: Any) -> Any:
    """Returns the exact spec of nested tensors."""
    return tf.nest.map_structure(lambda v: None if v is None else tf.type_spec_from_value(v), data)


def with_shapes(spec: Any, shapes: Sequence[Any]) -> Any:
    """Returns `spec` with another shape for each of its tensors."""

    def reshaped(leaf: Any, shape: Any) -> Any:
        if isinstance(leaf, tf.RaggedTensorSpec):
            return tf.RaggedTensorSpec(shape, leaf.dtype, leaf.ragged_rank, leaf.row_splits_dtype)
        return None if leaf is None else type(leaf)(shape, leaf.dtype)

    return tf.nest.pack_sequence_as(spec, list(map(reshaped, tf.nest.flatten(spec), shapes)))


def with_batch_size(spec: Any, size: int | None) -> Any:
    """Returns `spec` with another batch size, or with that size left open."""
    shapes = (None if leaf is None else leaf.shape for leaf in tf.nest.flatten(spec))
    return with_shapes(spec, [[size, *each[1:]] if each and each.rank else each for each in shapes])


def common_spec(first: Any, second: Any) -> Any:
    """Returns the narrowest spec that both fit with their ranks, or `None` if there is none."""
    try:
        tf.nest.assert_same_structure(first, second)
    except (TypeError, ValueError):
        return None
    leaves = []
    for one, other in zip(tf.nest.flatten(first), tf.nest.flatten(second), strict=True):
        both = None if one is None or other is None else one.most_specific_common_supertype([other])
        if one is not other and (both is None or both.shape.rank != one.shape.rank):
            return None
        leaves.append(both)
    return tf.nest.pack_sequence_as(first, leaves)


def fits(spec: Any, data: Any) -> bool:
    """Returns whether nested tensors have the structure, types and shapes of `spec`."""
    specs, leaves = tf.nest.flatten(spec), tf.nest.flatten(data)
    return len(specs) == len(leaves) and all(
        leaf is None if each is None else leaf is not None and each.is_compatible_with(leaf)
        for each, leaf in zip(specs, leaves, strict=True)
    )


def as_tensors(batch: Any) -> Any:
    """Returns what a generator or a `PyDataset` gave as nested tensors."""

    def convert(leaf: Any) -> Any:
        if leaf is None or tf.is_tensor(leaf):
            return leaf
        if type(leaf).__module__.startswith("scipy.sparse"):
            matrix = leaf.tocoo()
            indices = np.stack([matrix.row, matrix.col], axis=1)
            return tf.sparse.reorder(tf.SparseTensor(indices, matrix.data, matrix.shape))
        return tf.convert_to_tensor(np.asarray(leaf))

    return tf.nest.map_structure(convert, keras.tree.lists_to_tuples(batch))


def _length(leaf: Any) -> int:
    return int(leaf.nrows()) if isinstance(leaf, tf.RaggedTensor) else int(leaf.shape[0])


def _take(leaf: Any, size: int, rows: np.ndarray) -> Any:
    if not has_rows(leaf, size):
        return leaf
    if isinstance(leaf, tf.SparseTensor):
        rest = leaf.shape.as_list()[1:]
        parts = [tf.sparse.slice(leaf, [row, *[0] * len(rest)], [1, *rest]) for row in rows]
        return (
            tf.sparse.concat(0, parts) if parts else tf.sparse.slice(leaf, [0, *rest], [0, *rest])
        )
    return tf.constant(np.asarray(leaf)[rows]) if _is_plain(leaf) else tf.gather(leaf, rows)


def _is_plain(leaf: Any) -> bool:
    """Returns whether NumPy can view a tensor, which is several times as quick as an operation."""
    return isinstance(leaf, tf.Tensor) and leaf.dtype.is_numeric
