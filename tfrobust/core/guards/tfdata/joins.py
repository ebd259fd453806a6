"""`zip`, `concatenate` and `sample_from_datasets` for `KeyedDataset`s."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tfrobust.core.guards.python_function import parts_of
from tfrobust.core.guards.tf_private import Traced, inline_cond, inline_map, traced
from tfrobust.core.guards.tfdata.graph_guard import guard_functions
from tfrobust.core.guards.tfdata.keyed_dataset import KeyedDataset, box, empty_box, is_full, unbox
from tfrobust.core.guards.tfdata.pipeline_ops import PipelineOp, describe

Dataset: TypeAlias = tf.data.Dataset


def common_batch(branches: Any) -> tuple[Any, PipelineOp | None, list[list[Traced]]]:
    """If every branch of a zip ends in the same `batch`, takes it off, to follow the zip.

    Returns:
        The branches before `batch`, that operation or `None`, and the functions that each branch
            maps after it.
    """
    endings = list(map(_ending, tf.nest.flatten(branches)))
    ops = [op for op, _ in endings]
    are_plain = all(op.kind == "batch" and "padding" not in op.settings for op in ops)
    if not are_plain or any(op.settings != ops[0].settings for op in ops):
        return branches, None, []
    before = tf.nest.pack_sequence_as(branches, [op.inputs[0] for op in ops])
    return before, ops[0], [functions for _, functions in endings]


def _ending(dataset: Dataset) -> tuple[PipelineOp, list[Traced]]:
    """Returns the last operation that is no `map` or `prefetch`, and the functions after it."""
    op = describe(dataset)
    if op.kind not in ("map", "prefetch", "options", "ignore_errors"):
        return op, []
    earlier, functions = _ending(op.inputs[0])
    return earlier, [*functions, *filter(None, [op.function])]


def map_sides(keyed: KeyedDataset, sides: Sequence[Sequence[Traced]], nesting: Any) -> KeyedDataset:
    """Maps each side of a zip's elements through functions of its own."""

    def apply(zipped: Any) -> Any:
        values = parts_of(zipped, nesting)
        for place, functions in enumerate(sides):
            for function in functions:
                values[place] = function(values[place])
        return tf.nest.pack_sequence_as(nesting, values)

    return guard_functions(keyed, [traced(apply, keyed.spec)]) if any(sides) else keyed


def zip_keyed(keyed_inputs: Sequence[KeyedDataset], nesting: Any) -> KeyedDataset:
    """Zips keyed data sets, nested like `nesting`. An element fails if any of its sides does."""
    keyed_inputs = _alike(keyed_inputs)
    # The sides whose keys identify a sample: a batched one, those with files, or the largest.
    identifying = (
        [each for each in keyed_inputs if each.batched][:1]
        or [each for each in keyed_inputs if each.named]
        or [max(keyed_inputs, key=_size)]
    )

    def join(*elements: tuple[Any, ...]) -> tuple[Any, ...]:
        keys = [
            part[0]
            for part, each in zip(elements, keyed_inputs, strict=True)
            if each in identifying
        ]
        key = keys[0] if len(keys) == 1 else tf.concat([tf.reshape(k, [-1]) for k in keys], 0)
        if not keyed_inputs[0].guarded:
            return key, tf.nest.pack_sequence_as(nesting, [value for _, value in elements])
        _, notes, boxes = zip(*elements, strict=True)

        def whole() -> tf.Tensor:
            return box([unbox(b, each.spec) for b, each in zip(boxes, keyed_inputs, strict=True)])

        all_full = functools.reduce(tf.logical_and, map(is_full, boxes))
        return key, tf.strings.join(notes), inline_cond(all_full, whole, empty_box)

    totals = [each.total for each in keyed_inputs if each in identifying or not each.repeated]
    return identifying[0].replace(
        elements=inline_map(Dataset.zip(tuple(each.elements for each in keyed_inputs)), join),
        spec=tf.nest.pack_sequence_as(nesting, [each.spec for each in keyed_inputs]),
        outline=Dataset.zip(tuple(each.outline for each in keyed_inputs)),
        total=identifying[0].total and min(filter(None, totals)),
        **_flags(keyed_inputs),
    )


def merge_keyed(
    keyed_inputs: Sequence[KeyedDataset], merge: Callable[[list[Dataset]], Dataset], spec: Any
) -> KeyedDataset:
    """Returns the elements of all `keyed_inputs`, in the order that `merge` gives them."""
    keyed_inputs = _alike(keyed_inputs)
    width = max(each.key_shape.num_elements() for each in keyed_inputs)

    def widened(keyed: KeyedDataset) -> Dataset:
        if (own := keyed.key_shape.num_elements()) == width:
            return keyed.elements

        def widen(key: tf.Tensor, *rest: Any) -> tuple[Any, ...]:
            key = key if keyed.key_shape.rank else key[..., None]
            return tf.gather(key, [place % own for place in range(width)], axis=-1), *rest

        return inline_map(keyed.elements, widen)

    totals = [each.total or 0 for each in keyed_inputs]
    return keyed_inputs[0].replace(
        elements=merge(list(map(widened, keyed_inputs))),
        spec=spec,
        outline=merge([each.outline.map(lambda *_: 0) for each in keyed_inputs]),
        total=sum(totals) if all(totals) else None,
        named=any(each.named for each in keyed_inputs),
        has_records=any(each.has_records for each in keyed_inputs),
        stable=all(each.stable for each in keyed_inputs),
        **_flags(keyed_inputs),
    )


def _size(keyed: KeyedDataset) -> float:
    """Returns the number of distinct samples. A counter, as `enumerate` makes, has none."""
    if keyed.total or not tf.executing_eagerly():
        return keyed.total or 0
    return float("inf") if keyed.outline.cardinality() == tf.data.UNKNOWN_CARDINALITY else 0


def _alike(keyed_inputs: Sequence[KeyedDataset]) -> list[KeyedDataset]:
    is_guarded = any(keyed.guarded for keyed in keyed_inputs)
    return [keyed.boxed() if is_guarded else keyed for keyed in keyed_inputs]


def _flags(keyed_inputs: Sequence[KeyedDataset]) -> dict[str, Any]:
    names = ("repeated", "fallible", "shifted")
    flags = {name: any(getattr(keyed, name) for keyed in keyed_inputs) for name in names}
    return {**flags, "removals": tuple(each for keyed in keyed_inputs for each in keyed.removals)}
