"""A try/except around a plain Python function, inside tf.data."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from tfrobust.core.guards.fault_relay import PendingFault
from tfrobust.core.guards.python_function import PythonFunction, try_sample
from tfrobust.core.guards.tfdata.keyed_dataset import (
    KeyedDataset,
    box,
    contents,
    empty_box,
    flatten,
    is_full,
    pack,
)
from tfrobust.faults import SampleId, files_of


def guard_python(keyed: KeyedDataset, function: PythonFunction) -> KeyedDataset:
    """Maps `function` over `keyed`. An element that raises is marked as failed."""
    keyed = keyed.named_by_values().boxed()
    relay, sample_keys, specs = keyed.relay, keyed.sample_keys, flatten(function.output_spec)
    blanks = [np.zeros(0, spec.dtype.as_numpy_dtype) for spec in specs]
    # TensorFlow keeps a callback for ever, so it must not refer to `keyed` and its data.
    spec, is_batched, opens_files = keyed.spec, keyed.batched, not keyed.has_records

    def call(key: np.ndarray, *parts: np.ndarray) -> list[Any]:
        value = tf.nest.pack_sequence_as(spec, parts, expand_composites=True)
        if is_batched:
            samples = sample_keys.samples(key)
            first, *rest = files_of(samples) or [None]
            sample = SampleId(first, samples[0].item, (*rest,))
        else:
            sample = sample_keys.sample(key.tolist())
        others = () if is_batched else sample_keys.neighbours(key)
        made = try_sample(
            function.arrays, value, sample, relay, others=others, opens_files=opens_files
        )
        if not isinstance(made, PendingFault):
            return [b"", *made]
        return [
            relay.note(dataclasses.replace(made, together=len(key)) if is_batched else made),
            *blanks,
        ]

    def attempt(key: tf.Tensor, note: tf.Tensor, boxed: tf.Tensor) -> tuple[tf.Tensor, ...]:
        def run() -> tuple[tf.Tensor, tf.Tensor]:
            inputs, types = [key, *contents(boxed, keyed.spec)], [spec.dtype for spec in specs]
            found, *outputs = tf.numpy_function(relay.callback(call), inputs, [tf.string, *types])
            found = tf.reshape(found, [])
            made = tf.cond(found == "", lambda: box(pack(function.output_spec, outputs)), empty_box)
            return note + found, made

        return key, *tf.cond(is_full(boxed), run, lambda: (note, empty_box()))

    calls = function.parallel_calls
    elements = keyed.elements.map(attempt, calls, deterministic=None if calls is None else True)
    return keyed.replace(elements=elements, spec=function.output_spec)
