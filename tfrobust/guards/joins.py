"""Joins streams side by side and end to end."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import tensorflow as tf

from tfrobust.guards.inspection import last_step
from tfrobust.guards.keys import MOST_NAMES, make_key
from tfrobust.guards.stream import Stream, box, empty_box, is_full, unbox
from tfrobust.guards.tf_private import Node

ZIP_ADVICE = (
    "Images and masks could go out of step. Zip the file names first, load both files in one "
    "map, and shuffle, cache and batch after that."
)


def common_batch(branches: Any) -> tuple[Any, Node | None]:
    """Takes off the `batch` that ends every branch of a zip, so that it can follow the zip."""
    nodes = [_without_prefetch(branch) for branch in tf.nest.flatten(branches)]
    if any(node.kind != "batch" or "padding" in node.settings for node in nodes):
        return branches, None
    if any(node.settings != nodes[0].settings for node in nodes):
        return branches, None
    return tf.nest.pack_sequence_as(branches, [node.inputs[0] for node in nodes]), nodes[0]


def _without_prefetch(dataset: tf.data.Dataset) -> Node:
    node = last_step(dataset)
    return _without_prefetch(node.inputs[0]) if node.kind == "prefetch" else node


def zip_streams(nested: Any) -> Stream:
    """Zips streams. Where one side has failed, the whole element has."""
    streams = tf.nest.flatten(nested)
    lead = next((stream for stream in streams if stream.batched), None)

    def join(*elements: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
        keys, findings, boxes = zip(*elements, strict=True)
        if lead is not None:
            key = next(key for key, each in zip(keys, streams, strict=True) if each is lead)
        else:
            named = zip(keys, streams, strict=True)
            key = make_key(keys[0][0], [k[1 + i] for k, each in named for i in range(each.names)])

        def whole() -> tf.Tensor:
            return box([unbox(b, each.spec) for b, each in zip(boxes, streams, strict=True)])

        all_full = functools.reduce(tf.logical_and, map(is_full, boxes))
        return key, tf.strings.join(findings), tf.cond(all_full, whole, empty_box)

    totals = [stream.total for stream in streams if stream.total]
    return Stream(
        elements=tf.data.Dataset.zip(tuple(stream.elements for stream in streams)).map(join),
        spec=tf.nest.pack_sequence_as(nested, [stream.spec for stream in streams]),
        outline=tf.data.Dataset.zip(tuple(stream.outline for stream in streams)),
        names=min(sum(stream.names for stream in streams), MOST_NAMES),
        total=min(totals, default=None),
        batch_size=lead and lead.batch_size,
        **_flags(streams),
    )


def concatenate_streams(first: Stream, second: Stream, spec: Any) -> Stream:
    """Returns the elements of `first`, then those of `second`, whose positions follow on."""
    elements = second.elements
    if first.total and not second.batched:

        def follow_on(key: tf.Tensor, *rest: tf.Tensor) -> tuple[tf.Tensor, ...]:
            position = tf.strings.to_number(key[:1], tf.int64) + first.total
            return tf.concat([tf.strings.as_string(position), key[1:]], 0), *rest

        elements = elements.map(follow_on)
    outlines = [stream.outline.map(lambda *_: 0) for stream in (first, second)]
    return dataclasses.replace(
        first,
        elements=first.elements.concatenate(elements),
        spec=spec,
        outline=outlines[0].concatenate(outlines[1]),
        names=max(first.names, second.names),
        total=first.total + second.total if first.total and second.total else None,
        **_flags([first, second]),
    )


def _flags(streams: list[Stream]) -> dict[str, Any]:
    names = ("repeated", "guarded", "fallible", "shifted")
    return {name: any(getattr(stream, name) for stream in streams) for name in names}
