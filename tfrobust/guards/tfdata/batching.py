"""Groups a stream into batches, so that a sample of another shape costs only itself."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfrobust.faults import Fault, SampleId
from tfrobust.guards.ledger import Finding
from tfrobust.guards.tf_private import inline_cond, inline_map
from tfrobust.guards.tfdata.stream import WINDOW, Stream, contents, empty_box, flatten, is_full

Dataset: TypeAlias = tf.data.Dataset


def batch_stream(
    stream: Stream, *, size: int, whole: bool, padding: Any = None, ragged: Sequence[tf.DType] = ()
) -> Stream:
    """Returns `stream` in batches of `size`, without the samples that have failed.

    Args:
        stream: The samples.
        size: The batch size.
        whole: Whether a short last batch is left out, as with `drop_remainder`.
        padding: The shapes and values of a `padded_batch`.
        ragged: The types of the row splits of a `ragged_batch`.
    """
    window = size * -(-WINDOW // size)
    is_trusted = not (stream.guarded or stream.fallible) and _declared(stream.spec)
    if padding is not None:
        stream = _without_oversized(stream, padding[0])
    elif size > 1 and not (ragged or is_trusted or stream.batched) and _dense_places(stream.spec):
        stream = _without_odd_shapes(stream.boxed(), size, window)
    stream = stream.settled(window)

    def group(samples: Dataset) -> Dataset:
        if ragged:
            return samples.ragged_batch(size, whole, ragged[0])
        if padding is None:
            return samples.batch(size, drop_remainder=whole)
        shapes = samples.element_spec[0].shape, padding[0]
        return samples.padded_batch(size, shapes, (np.int64(0), padding[1]), whole)

    batches = stream.grouped(stream.elements, size, group)
    if stream.batched:
        rows = [-1, *stream.key_shape]
        batches = inline_map(batches, lambda keys, batch: (tf.reshape(keys, rows), batch))
    return stream.but(
        elements=batches,
        spec=batches.element_spec[1],
        outline=stream.outline.map(lambda *_: 0).batch(size, drop_remainder=whole),
        batch_size=size * (stream.batch_size or 1),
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


def _without_oversized(stream: Stream, padded_shapes: Any) -> Stream:
    limits = [np.asarray(shape) for shape in tf.nest.flatten(padded_shapes)]
    allowed = [limits[place] for place in _dense_places(stream.spec)]
    required = ", ".join("x".join(str(n) if n >= 0 else "?" for n in each) for each in allowed)
    if stream.batched or all((each < 0).all() for each in allowed):
        return stream

    def refuse(key: np.ndarray, shape: bytes) -> bytes:
        sample = stream.catalogue.sample(key.tolist())
        return stream.ledger.note(_mismatch(sample, shape, required.encode()))

    def check(key: tf.Tensor, note: tf.Tensor, boxed: tf.Tensor) -> tuple[tf.Tensor, ...]:
        def fits() -> tf.Tensor:
            verdict = tf.constant(True)
            for part, limit in zip(contents(boxed, stream.spec), limits, strict=True):
                sizes = tf.concat([tf.shape(part, tf.int64), tf.zeros_like(limit)], 0)[: len(limit)]
                verdict &= tf.rank(part) == len(limit)
                verdict &= tf.reduce_all((limit < 0) | (sizes <= limit))
            return verdict

        def refused() -> tuple[tf.Tensor, ...]:
            inputs = [key, _shapes_of(boxed, stream.spec)]
            found = tf.numpy_function(stream.ledger.callback(refuse), inputs, tf.string)
            return tf.reshape(found, []), empty_box()

        passes = inline_cond(is_full(boxed), fits, lambda: tf.constant(True))
        return key, *inline_cond(passes, lambda: (note, boxed), refused)

    return stream.but(elements=inline_map(stream.boxed().elements, check), guarded=True)


def _without_odd_shapes(stream: Stream, size: int, window: int) -> Stream:
    def settle(
        first: np.int64, state: np.ndarray, keys: np.ndarray, shapes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        state = _vote(size, state, shapes.tolist())
        is_odd = (shapes != state[0]) & bool(state[0])
        for row in np.flatnonzero(is_odd).tolist():
            sample = stream.catalogue.sample(keys[row].tolist())
            finding = _mismatch(sample, shapes[row], state[0])
            stream.ledger.enter([finding], sample, int(first) + row)
        return state, np.flatnonzero(~is_odd)

    def judge(votes: tf.Tensor, numbered: tuple[Any, ...]) -> tuple[Any, Any]:
        number, (keys, shapes, boxes) = numbered

        def settled() -> tuple[Any, Any]:
            call, inputs = stream.ledger.callback(settle), [number * window, votes, keys, shapes]
            state, kept = tf.numpy_function(call, inputs, [tf.string, tf.int64])
            kept.set_shape([None])
            return tf.reshape(state, [2]), (tf.gather(keys, kept), tf.gather(boxes, kept))

        are_usual = tf.reduce_all(shapes == tf.where(votes[0] == "", votes[1], votes[0]))
        return inline_cond(are_usual, lambda: (votes, (keys, boxes)), settled)

    measured = inline_map(
        stream.survivors(window), lambda key, boxed: (key, _shapes_of(boxed, stream.spec), boxed)
    )
    windows = stream.grouped(measured, window).enumerate()
    return stream.unboxed(windows.scan(tf.constant([_declared(stream.spec), b""]), judge).unbatch())


def _vote(size: int, state: np.ndarray, shapes: Sequence[bytes]) -> np.ndarray:
    """Returns the state after a window of samples.

    Shapes are left alone while every batch agrees within itself, as `Dataset.batch` asks. From
    the first batch that does not, all must have the commonest shape. `state` holds that shape
    once it is settled, and the commonest of the window before.
    """
    required, before = state
    votes = collections.Counter(shapes)
    if before:
        votes[before] += WINDOW // 2
    commonest = votes.most_common(1)[0][0]
    disagree = any(len(set(shapes[i : i + size])) > 1 for i in range(0, len(shapes), size))
    return np.array([required or (commonest if disagree else b""), commonest], dtype=object)


def _mismatch(sample: SampleId, shape: bytes, required: bytes) -> Finding:
    pairs, files = list(zip(shape.split(b", "), required.split(b", "), strict=True)), sample.files
    odd = next((place for place, (its, others) in enumerate(pairs) if its != others), 0)
    path = files[odd] if len(files) == len(pairs) else sample.path
    message = f"its shape is ({shape.decode()}), and others have ({required.decode()})"
    return Finding(Fault(code="shape_mismatch", stage="batch", path=path, message=message))
