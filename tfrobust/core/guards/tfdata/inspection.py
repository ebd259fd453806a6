"""Answers questions about a pipeline by looking at its operations, without running it."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfrobust.core.guards.batch_loader import SampleSource
from tfrobust.core.guards.python_function import PythonFunction
from tfrobust.core.guards.tf_private import Traced
from tfrobust.core.guards.tfdata.functions import (
    CALLS_PYTHON,
    files_read,
    is_infallible,
    is_unseeded,
    states_of,
)
from tfrobust.core.guards.tfdata.keys import is_path
from tfrobust.core.guards.tfdata.pipeline_ops import PipelineOp, describe, parents

Dataset: TypeAlias = tf.data.Dataset

_SELECTING = {"shuffle", "repeat", "take", "skip", "shard", "cache", "prefetch", "options"}
_SAFE_KINDS = _SELECTING | {"memory", "map", "batch", "zip"}


def steps_of(dataset: Dataset) -> Iterator[tuple[Dataset, PipelineOp]]:
    """Yields each data set of a pipeline with the operation that made it, last to first."""
    yield dataset, describe(dataset)
    for parent in parents(dataset):
        yield from steps_of(parent)


def kinds_in(dataset: Dataset) -> set[str]:
    """Returns the kinds of operation in a pipeline."""
    return {op.kind for _, op in steps_of(dataset)}


def settings_in(dataset: Dataset, name: str) -> list[Any]:
    """Returns the setting `name` of each operation that has it, last to first."""
    return [op.settings[name] for _, op in steps_of(dataset) if name in op.settings]


def can_fail(dataset: Dataset) -> bool:
    """Returns whether reading a sample of a pipeline can raise."""
    return any(
        op.kind not in _SAFE_KINDS or (op.function and not is_infallible(op.function))
        for _, op in steps_of(dataset)
    )


def functions_in(dataset: Dataset) -> list[Any]:
    """Returns the user's functions in a pipeline."""
    functions = (op.settings.get("function", op.function) for _, op in steps_of(dataset))
    return list(filter(None, functions))


def files_read_for(dataset: Dataset, files: Sequence[str]) -> list[str]:
    """Returns the paths that a pipeline reads for the element that consists of `files`."""
    value: Any = list(map(tf.constant, files))
    for function in reversed(functions_in(dataset)):
        wanted = [tf.TensorSpec((), tf.string)] * len(tf.nest.flatten(value))
        if not isinstance(function, Traced) or tf.nest.flatten(function.input_spec) != wanted:
            break
        value = tf.nest.pack_sequence_as(function.input_spec, tf.nest.flatten(value))
        if (read := files_read(function, value)) or states_of(function):
            return read
        try:
            value = function.run_on_own_thread(value, function.function.captured_inputs)
        except tf.errors.OpError:
            break
    return []


def states_in(dataset: Dataset) -> set[str]:
    """Lists the ways in which a pipeline's functions may depend on their earlier calls."""
    return {
        state
        for function in functions_in(dataset)
        for state in (
            [CALLS_PYTHON] if isinstance(function, PythonFunction) else states_of(function)
        )
    }


def draws_unseeded(dataset: Dataset) -> bool:
    """Returns whether a pipeline is random in a way that no resume can repeat."""
    traced = (each for each in functions_in(dataset) if isinstance(each, Traced))
    return any(settings_in(dataset, "is_frozen")) or any(map(is_unseeded, traced))


def freezes_an_order(dataset: Dataset) -> bool:
    """Returns whether a pipeline has a `cache` after a `shuffle`."""
    caches = (each for each, op in steps_of(dataset) if op.kind in ("cache", "file_cache"))
    return any("shuffle" in kinds_in(cache) for cache in caches)


def last_repeat(dataset: Dataset) -> Dataset | None:
    """Returns a pipeline's endless `repeat`, if no later operation changes the order."""
    op = describe(dataset)
    if op.kind in ("map", "guard", "batch", "prefetch", "options", "ignore_errors"):
        return last_repeat(op.inputs[0])
    return dataset if op.settings.get("times", 0) < 0 else None


def why_read_again(dataset: Dataset) -> str | None:
    """Returns why a resume cannot jump into the endless `repeat`, or `None` if it can."""
    if (repeat := last_repeat(dataset)) is None:
        return (
            "its repeat() has a count, or is followed by a step other than map, batch or prefetch"
        )
    if kinds_in(describe(repeat).inputs[0]) & {"opaque", "choose", "loader", "repeat"}:
        return "a step before its repeat() keeps state"
    if (states := states_in(dataset) - {CALLS_PYTHON}) and not draws_unseeded(dataset):
        return f"a function in it {min(states)}, and so may depend on all its earlier calls"
    return None


def sample_sources(dataset: Dataset) -> list[SampleSource]:
    """Returns the source of each `guarded_batches` in a pipeline."""
    return [loader.source for loader in settings_in(dataset, "loader")]


def files_in(dataset: Dataset) -> list[str]:
    """Returns the files that a pipeline lists."""
    files = [path for source in sample_sources(dataset) for path in source.files]
    for array in arrays_in(dataset, only_strings=True):
        if array.size and _is_file_name(array.flat[0]):
            files += [os.fsdecode(name) for name in array.flat]
    return list(dict.fromkeys(files))


def digest_of(dataset: Dataset, *, file_names: bool) -> str:
    """Returns a digest of what a pipeline holds in memory, with or without its files' paths."""
    digest = hashlib.sha256()
    for array in arrays_in(dataset):
        if array.dtype != object:
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        elif array.size and (file_names or not _is_file_name(array.flat[0])):
            digest.update(b"\0".join(array.flat))
    return digest.hexdigest()


def share_a_reshuffled_source(training: Dataset, validation: Dataset) -> bool:
    """Returns whether two pipelines are cut from one shuffle that changes in each epoch.

    Their samples would then mix.
    """
    first, second = _cut_shuffles(training), _cut_shuffles(validation)
    apart = (first[shuffle] ^ second[shuffle] for shuffle in first.keys() & second.keys())
    # Two that only `take` are the start of one order, and overlap on purpose.
    return any(kind != "take" for cuts in apart for kind, _ in cuts)


def _cut_shuffles(dataset: Dataset) -> dict[int, set[tuple[str, int]]]:
    """Maps each reshuffling operation to the `take`, `skip` and `shard` that read from it."""
    cuts: dict[int, set[tuple[str, int]]] = {}
    for cut, op in steps_of(dataset):
        for earlier, its_op in steps_of(cut) if op.kind in ("take", "skip", "shard") else ():
            if its_op.settings.get("reshuffles"):
                cuts.setdefault(id(earlier), set()).add((op.kind, id(cut)))
    return cuts


def arrays_in(dataset: Dataset, *, only_strings: bool = False) -> Iterator[np.ndarray]:
    """Yields the tensors that a pipeline holds in memory."""
    for tensor in itertools.chain(*settings_in(dataset, "tensors")):
        if tensor.dtype == tf.string:
            yield np.asarray(tensor.numpy(), dtype=object)
        elif not (only_strings or tensor.dtype in (tf.variant, tf.resource)):
            yield np.asarray(tensor.numpy())


def _is_file_name(name: bytes) -> bool:
    return is_path(os.fsdecode(name))
