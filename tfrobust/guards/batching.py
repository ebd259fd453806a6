"""Groups a stream into batches, so that a sample of another shape costs only itself."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfrobust.faults import Fault
from tfrobust.guards.keys import SampleKey
from tfrobust.guards.ledger import Finding, Ledger, encode
from tfrobust.guards.shutdown import before_exit
from tfrobust.guards.stream import Stream, boxed_batches, contents, empty_box, flatten

Dataset: TypeAlias = tf.data.Dataset

# How many samples vote on the right shape, at least.
_FEWEST_VOTERS = 16


def batch_stream(
    stream: Stream,
    ledger: Ledger,
    *,
    size: int,
    whole: bool,
    padding: Any = None,
    ragged: Sequence[tf.DType] = (),
) -> Stream:
    """Returns `stream` in batches of `size`, without the samples that have failed.

    Args:
        stream: The samples.
        ledger: Where the failed ones are entered.
        size: The batch size.
        whole: Whether a short last batch is left out, as with `drop_remainder`.
        padding: The shapes and values of a `padded_batch`.
        ragged: The types of the row splits of a `ragged_batch`.
    """
    trusted = not (stream.guarded or stream.fallible) and _declared(stream.spec) != b""
    if size > 1 and padding is None and not ragged and not trusted and _dense_places(stream.spec):
        stream = _without_odd_shapes(stream, size, ledger)
    elif padding is not None:
        stream = _without_oversized(stream, padding[0], ledger)

    def group(samples: Dataset) -> Dataset:
        if ragged:
            return samples.ragged_batch(size, whole, ragged[0])
        if padding is None:
            return samples.batch(size, drop_remainder=whole)
        key_shape = samples.element_spec[0].shape
        return samples.padded_batch(size, (key_shape, padding[0]), ("", padding[1]), whole)

    batches = _grouped(stream.keyed_values(ledger), size, group, stream.fallible)
    return dataclasses.replace(
        stream,
        elements=boxed_batches(batches),
        spec=batches.element_spec[1],
        outline=stream.outline.map(lambda *_: 0).batch(size, drop_remainder=whole),
        batch_size=size * (stream.batch_size or 1),
        guarded=False,
        shifted=stream.shifted or stream.guarded,
    )


def _grouped(dataset: Dataset, size: int, group: Any, fallible: bool) -> Dataset:
    if not fallible:
        return group(dataset)
    # `batch` throws away the elements that it holds when its input raises. This keeps them.
    return dataset.group_by_window(
        lambda *_: tf.constant(0, tf.int64), lambda _, window: group(window), size
    )


def _dense_places(spec: Any) -> list[int]:
    """Returns where the tensors that must agree in shape stand among the flat parts of `spec`."""
    places, place = [], 0
    for leaf in tf.nest.flatten(spec):
        if isinstance(leaf, tf.TensorSpec) and leaf.shape.rank != 0:
            places.append(place)
        place += len(flatten(leaf))
    return places


def _declared(spec: Any) -> bytes:
    """Returns the shapes that `spec` declares, as `_shapes_of` writes them, if it fixes all."""
    shapes = [flatten(spec)[place].shape for place in _dense_places(spec)]
    if not all(shape.is_fully_defined() for shape in shapes):
        return b""
    return ", ".join("x".join(map(str, shape)) for shape in shapes).encode()


def _shapes_of(boxed: tf.Tensor, spec: Any) -> tf.Tensor:
    parts = contents(boxed, spec)
    sizes = (tf.strings.as_string(tf.shape(parts[place])) for place in _dense_places(spec))
    return tf.strings.join([tf.strings.reduce_join(each, separator="x") for each in sizes], ", ")


def _without_oversized(stream: Stream, padded_shapes: Any, ledger: Ledger) -> Stream:
    limits = [np.asarray(shape) for shape in tf.nest.flatten(padded_shapes)]
    allowed = [limits[place] for place in _dense_places(stream.spec)]
    required = ", ".join("x".join(str(n) if n >= 0 else "?" for n in each) for each in allowed)

    def check(key: tf.Tensor, boxed: tf.Tensor) -> tuple[tf.Tensor, ...]:
        fits = tf.constant(True)
        for part, limit in zip(contents(boxed, stream.spec), limits, strict=True):
            sizes = tf.concat([tf.shape(part, tf.int64), tf.zeros_like(limit)], 0)[: len(limit)]
            fits &= (tf.rank(part) == len(limit)) & tf.reduce_all((limit < 0) | (sizes <= limit))

        def refuse() -> tuple[tf.Tensor, ...]:
            inputs = [key, _shapes_of(boxed, stream.spec), required]
            return key, tf.reshape(tf.numpy_function(_mismatch, inputs, tf.string), []), empty_box()

        return tf.cond(fits, lambda: (key, tf.constant(""), boxed), refuse)

    if not allowed:
        return stream
    return dataclasses.replace(stream, elements=stream.survivors(ledger, check), guarded=True)


def _without_odd_shapes(stream: Stream, size: int, ledger: Ledger) -> Stream:
    window, among = size * -(-_FEWEST_VOTERS // size), stream.population()

    @before_exit()
    def settle(
        first: np.int64, state: np.ndarray, keys: np.ndarray, shapes: Sequence[bytes]
    ) -> tuple[np.ndarray, np.ndarray]:
        state, findings = _vote(size, state, keys, shapes)
        for position, found in enumerate(findings, int(first)):
            if found:
                ledger.enter(among, position, found, is_lost=True)
        return state, np.array([row for row, found in enumerate(findings) if not found], np.int64)

    def judge(state: tuple[tf.Tensor, tf.Tensor], voters: tuple[tf.Tensor, ...]) -> tuple[Any, Any]:
        (first, votes), (keys, shapes, boxes) = state, voters
        votes, kept = tf.numpy_function(settle, [first, votes, keys, shapes], [tf.string, tf.int64])
        kept = tf.reshape(kept, [-1])
        elements = tf.gather(keys, kept), tf.fill(tf.shape(kept), ""), tf.gather(boxes, kept)
        return (first + tf.size(shapes, tf.int64), tf.reshape(votes, [2])), elements

    measured = stream.survivors(
        ledger, lambda key, boxed: (key, _shapes_of(boxed, stream.spec), boxed)
    )
    windows = _grouped(measured, window, lambda each: each.batch(window), stream.fallible)
    start = tf.constant(0, tf.int64), tf.constant([_declared(stream.spec), b""])
    elements = windows.scan(start, judge).unbatch()
    return dataclasses.replace(stream, elements=elements, guarded=False, shifted=True)


def _vote(
    size: int, state: np.ndarray, keys: np.ndarray, shapes: Sequence[bytes]
) -> tuple[np.ndarray, list[bytes]]:
    """Returns the next state, and the findings of each sample in a window.

    Shapes are left alone while every batch agrees within itself, as `Dataset.batch` asks. From
    the first batch that does not, all must have the commonest shape. `state` holds that shape
    once it is settled, and the commonest of the window before.
    """
    required, before = state
    votes: collections.Counter[bytes] = collections.Counter(shapes)
    if before:
        votes[before] += _FEWEST_VOTERS // 2
    commonest = votes.most_common(1)[0][0]
    if not required and any(
        len(set(shapes[i : i + size])) > 1 for i in range(0, len(shapes), size)
    ):
        required = commonest
    findings = [
        _mismatch(key, shape, required) if required and shape != required else b""
        for key, shape in zip(keys, shapes, strict=True)
    ]
    return np.array([required, commonest], dtype=object), findings


def _mismatch(key: np.ndarray, shape: bytes, required: bytes) -> bytes:
    sample = SampleKey.parse(list(key) if key.ndim == 1 else list(key[0]))
    subject = "its" if sample.paths else f"element {sample.position}: its"
    pairs = list(zip(shape.split(b", "), required.split(b", "), strict=True))
    odd = next((place for place, (its, others) in enumerate(pairs) if its != others), 0)
    path = sample.paths[odd if len(sample.paths) == len(pairs) else 0] if sample.paths else None
    fault = Fault(
        code="shape_mismatch",
        stage="batch",
        path=path,
        related=tuple(other for other in sample.paths if other != path),
        message=f"{subject} shape is ({shape.decode()}), and others have ({required.decode()})",
    )
    return encode([Finding(fault, (sample,))])
