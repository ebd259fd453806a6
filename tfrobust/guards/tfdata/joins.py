"""Joins streams side by side and end to end."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tfrobust.guards.tf_private import inline_cond, inline_map
from tfrobust.guards.tfdata.steps import Step, describe
from tfrobust.guards.tfdata.stream import Stream, box, empty_box, is_full, unbox

Dataset: TypeAlias = tf.data.Dataset

ZIP_ADVICE = (
    "Images and masks could go out of step. Zip the file names first, load both files in one "
    "map, and shuffle, cache and batch after that."
)


def common_batch(branches: Any) -> tuple[Any, Step | None]:
    """Takes off the `batch` that ends every branch of a zip, so that it can follow the zip."""
    steps = [_without_prefetch(branch) for branch in tf.nest.flatten(branches)]
    if any(step.kind != "batch" or "padding" in step.settings for step in steps):
        return branches, None
    if any(step.settings != steps[0].settings for step in steps):
        return branches, None
    return tf.nest.pack_sequence_as(branches, [step.inputs[0] for step in steps]), steps[0]


def _without_prefetch(dataset: Dataset) -> Step:
    step = describe(dataset)
    return _without_prefetch(step.inputs[0]) if step.kind == "prefetch" else step


def zip_streams(streams: Sequence[Stream], nesting: Any) -> Stream:
    """Zips streams, nested as `nesting` is. Where one side has failed, the whole element has."""
    streams = _alike(streams)
    # The sides that say which sample it is: one with batches, those with files, or one with an end.
    telling = (
        [each for each in streams if each.batched][:1]
        or [each for each in streams if each.named]
        or [max(streams, key=lambda each: each.total is not None)]
    )

    def join(*elements: tuple[Any, ...]) -> tuple[Any, ...]:
        keys = [part[0] for part, each in zip(elements, streams, strict=True) if each in telling]
        key = keys[0] if len(keys) == 1 else tf.concat([tf.reshape(k, [-1]) for k in keys], 0)
        if not streams[0].guarded:
            return key, tf.nest.pack_sequence_as(nesting, [value for _, value in elements])
        _, notes, boxes = zip(*elements, strict=True)

        def whole() -> tf.Tensor:
            return box([unbox(b, each.spec) for b, each in zip(boxes, streams, strict=True)])

        all_full = functools.reduce(tf.logical_and, map(is_full, boxes))
        return key, tf.strings.join(notes), inline_cond(all_full, whole, empty_box)

    return telling[0].but(
        elements=inline_map(Dataset.zip(tuple(each.elements for each in streams)), join),
        spec=tf.nest.pack_sequence_as(nesting, [each.spec for each in streams]),
        outline=Dataset.zip(tuple(each.outline for each in streams)),
        total=min(filter(None, (each.total for each in streams)), default=None),
        **_flags(streams),
    )


def merge_streams(
    streams: Sequence[Stream], merge: Callable[[list[Dataset]], Dataset], spec: Any
) -> Stream:
    """Returns the elements of all `streams`, in the order that `merge` gives them."""
    streams = _alike(streams)
    width = max(each.key_shape.num_elements() for each in streams)

    def widened(stream: Stream) -> Dataset:
        if (own := stream.key_shape.num_elements()) == width:
            return stream.elements

        def widen(key: tf.Tensor, *rest: Any) -> tuple[Any, ...]:
            key = key if stream.key_shape.rank else key[..., None]
            return tf.gather(key, [place % own for place in range(width)], axis=-1), *rest

        return inline_map(stream.elements, widen)

    totals = [each.total or 0 for each in streams]
    return streams[0].but(
        elements=merge(list(map(widened, streams))),
        spec=spec,
        outline=merge([each.outline.map(lambda *_: 0) for each in streams]),
        total=sum(totals) if all(totals) else None,
        named=any(each.named for each in streams),
        stable=all(each.stable for each in streams),
        **_flags(streams),
    )


def _alike(streams: Sequence[Stream]) -> list[Stream]:
    is_guarded = any(stream.guarded for stream in streams)
    return [stream.boxed() if is_guarded else stream for stream in streams]


def _flags(streams: Sequence[Stream]) -> dict[str, Any]:
    names = ("repeated", "fallible", "shifted")
    return {name: any(getattr(stream, name) for stream in streams) for name in names}
