"""Batches a `KeyedDataset`, and drops the samples whose shape does not fit their batch."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfrobust.core.guards.fault_relay import PendingFault
from tfrobust.core.guards.tf_private import inline_cond, inline_map
from tfrobust.core.guards.tfdata.keyed_dataset import WINDOW, KeyedDataset, contents, flatten
from tfrobust.faults import Account, Fault, FaultPolicy, SampleId, commonest_cause

Dataset: TypeAlias = tf.data.Dataset

# Past both of these limits, differing shapes are taken to be intended, and not damage.
_MANY_MISMATCHES, _MISMATCH_SHARE = 10, 0.05


def batch_keyed(
    keyed: KeyedDataset,
    *,
    size: int,
    whole: bool,
    padding: Any = None,
    ragged: Sequence[tf.DType] = (),
) -> KeyedDataset:
    """Returns `keyed` in batches of `size`, without the samples that have failed.

    Args:
        keyed: The samples.
        size: The batch size.
        whole: Whether a short last batch is left out, as with `drop_remainder`.
        padding: The shapes and values of a `padded_batch`.
        ragged: The types of the row splits of a `ragged_batch`.
    """
    window = size * -(-WINDOW // size)
    places = [] if keyed.batched else _dense_places(keyed.spec)
    is_trusted = keyed.bare or (not (keyed.guarded or keyed.fallible) and _declared(keyed.spec))
    if padding is not None:
        limits = [np.asarray(tf.nest.flatten(padding[0])[place]) for place in places]
        if any((each >= 0).any() for each in limits):
            keyed = _without_odd_shapes(keyed.boxed(), window, functools.partial(_bound, limits))
    elif places and size > 1 and not ragged and not is_trusted:
        keyed = _without_odd_shapes(keyed.boxed(), window, functools.partial(_vote, size))
    keyed = keyed.good_samples(window)

    def group(samples: Dataset) -> Dataset:
        if ragged:
            return samples.ragged_batch(size, whole, ragged[0])
        if padding is None:
            return samples.batch(size, drop_remainder=whole)
        shapes = samples.element_spec[0].shape, padding[0]
        return samples.padded_batch(size, shapes, (np.int64(0), padding[1]), whole)

    if keyed.chunks is None or keyed.fallible or ragged or padding is not None:
        batches = keyed.grouped(keyed.elements, size, group)
    else:
        batches = keyed.chunks.rebatch(size, drop_remainder=whole)
    if keyed.batched:
        rows = [-1, *keyed.key_shape]
        batches = inline_map(batches, lambda keys, batch: (tf.reshape(keys, rows), batch))
    return keyed.replace(
        elements=batches,
        spec=batches.element_spec[1],
        outline=keyed.outline.map(lambda *_: 0).batch(size, drop_remainder=whole),
        batch_size=size * (keyed.batch_size or 1),
    )


def _dense_places(spec: Any) -> list[int]:
    """Returns the flat indices of the tensors in `spec` whose shapes must agree in a batch."""
    places, place = [], 0
    for leaf in tf.nest.flatten(spec):
        if isinstance(leaf, tf.TensorSpec) and leaf.shape.rank != 0:
            places.append(place)
        place += len(flatten(leaf))
    return places


def _declared(spec: Any) -> bytes:
    """Returns the shapes in `spec` as text like that of `_shapes_of`, or b"" if one is unknown."""
    shapes = [flatten(spec)[place].shape for place in _dense_places(spec)]
    return _written(shapes) if all(shape.is_fully_defined() for shape in shapes) else b""


def shape_fault(sample: SampleId, value: Any, spec: Any) -> PendingFault | None:
    """Returns a `shape_mismatch` if a sample lacks the shapes that `spec` fixes, else `None`."""
    pairs = zip(flatten(value), flatten(spec), strict=True)
    shapes = [
        (leaf.shape, each.shape) for leaf, each in pairs if leaf.shape.rank or each.shape.rank
    ]
    if all(its == declared for its, declared in shapes):
        return None
    return _mismatch(sample, *map(_written, zip(*shapes, strict=True)))


def _written(shapes: Sequence[tf.TensorShape]) -> bytes:
    return ", ".join("x".join(map(str, shape)) for shape in shapes).encode()


def _shapes_of(boxed: tf.Tensor, spec: Any) -> tf.Tensor:
    parts = contents(boxed, spec)
    sizes = (tf.strings.as_string(tf.shape(parts[place])) for place in _dense_places(spec))
    return tf.strings.join([tf.strings.reduce_join(each, separator="x") for each in sizes], ", ")


def _without_odd_shapes(keyed: KeyedDataset, window: int, rule: Callable[..., Any]) -> KeyedDataset:
    """Drops the samples whose shapes break `rule`, which is `_vote` or `_bound`."""
    keyed = keyed.without_failed(window)
    relay, sample_keys, removal = keyed.relay, keyed.sample_keys, keyed.removal()
    mismatches: dict[SampleId, Fault] = {}
    is_declared = bool(_declared(keyed.spec))

    def settle(
        first: np.int64, state: np.ndarray, keys: np.ndarray, shapes: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        state, fits = rule(state, shapes.tolist())
        kept, lost = np.flatnonzero(fits), np.logical_not(fits).astype(int)
        for row in np.flatnonzero(lost).tolist():
            sample = sample_keys.sample(keys[row].tolist())
            pending = _mismatch(sample, shapes[row], state[0])
            relay.record([pending], sample, int(first) + row)
            if not is_declared:
                mismatches[sample] = pending.fault.of(sample)
                _stop_if_by_design(mismatches.values(), relay.account, int(first) + len(keys))
        return np.array(state, object), removal.keys_left(keys, kept, lost), kept

    def judge(votes: tf.Tensor, numbered: tuple[Any, ...]) -> tuple[Any, Any]:
        number, (keys, shapes, boxes) = numbered

        def judged() -> tuple[Any, Any]:
            call, inputs = relay.callback(settle), [number * window, votes, keys, shapes]
            state, left, kept = tf.numpy_function(call, inputs, [tf.string, tf.int64, tf.int64])
            left.set_shape([None, *keys.shape[1:]])
            kept.set_shape([None])
            return tf.reshape(state, [2]), (left, tf.gather(boxes, kept))

        are_usual = tf.reduce_all(shapes == tf.where(votes[0] == "", votes[1], votes[0]))
        return inline_cond(are_usual & ~removal.is_waiting, lambda: (votes, (keys, boxes)), judged)

    measured = inline_map(
        keyed.elements, lambda key, boxed: (key, _shapes_of(boxed, keyed.spec), boxed)
    )
    windows = keyed.grouped(measured, window).enumerate()
    fitting = windows.scan(tf.constant([_declared(keyed.spec), b""]), judge).unbatch()
    return keyed.replace(elements=fitting, removals=(*keyed.removals, removal)).unboxed()


def _stop_if_by_design(mismatches: Collection[Fault], account: Account, seen: int) -> None:
    """Stops the run if many shapes differ, since dropping them would lose good data.

    A user who has raised `max_fault_fraction` has allowed it.
    """
    among = max(account.total or seen, len(mismatches))
    is_allowed = account.accountant.policy.max_fault_fraction > FaultPolicy.max_fault_fraction
    if (
        len(mismatches) >= _MANY_MISMATCHES
        and len(mismatches) > _MISMATCH_SHARE * among
        and not is_allowed
    ):
        reason = f"{len(mismatches):,} of {among:,} samples do not have the shape of their batch"
        account.accountant.stop(
            f"{reason}, which is too many to be damage", commonest_cause(mismatches)
        )


def _bound(limits: list[np.ndarray], _: np.ndarray, shapes: Sequence[bytes]) -> tuple[Any, Any]:
    """The rule for `padded_batch`. Returns its limits as the state, and which `shapes` fit."""

    def fits(shape: bytes, limit: np.ndarray) -> bool:
        sides = np.array(shape.replace(b"x", b" ").split(), int)
        return len(sides) == len(limit) and bool(np.all((limit < 0) | (sides <= limit)))

    allowed = ", ".join("x".join(str(n) if n >= 0 else "?" for n in each) for each in limits)
    return [allowed.encode(), b""], [all(map(fits, each.split(b", "), limits)) for each in shapes]


def _vote(size: int, state: np.ndarray, shapes: Sequence[bytes]) -> tuple[Any, Any]:
    """The rule for `batch`. Returns the next state, and which of a window's `shapes` fit.

    All shapes fit for as long as each batch has one shape, which is all that `Dataset.batch` asks.
    From the first batch that has several, only the commonest shape fits. `state` holds that
    required shape, once there is one, and the commonest shape of the previous window.
    """
    required, before = state
    votes = collections.Counter(shapes)
    if before:
        votes[before] += WINDOW // 2
    commonest = votes.most_common(1)[0][0]
    disagree = any(len(set(shapes[i : i + size])) > 1 for i in range(0, len(shapes), size))
    required = required or (commonest if disagree else b"")
    return [required, commonest], [required in (b"", shape) for shape in shapes]


def _mismatch(sample: SampleId, shape: bytes, required: bytes) -> PendingFault:
    pairs, files = list(zip(shape.split(b", "), required.split(b", "), strict=True)), sample.files
    odd = next((place for place, (its, others) in enumerate(pairs) if its != others), 0)
    path = files[odd] if len(files) == len(pairs) else sample.path
    message = f"its shape is ({shape.decode()}), and others have ({required.decode()})"
    return PendingFault(Fault(code="shape_mismatch", stage="batch", path=path, message=message))
