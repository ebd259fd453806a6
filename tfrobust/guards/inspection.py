"""What can be learnt of a pipeline from its steps, without running it."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tfrobust.guards import tf_private
from tfrobust.guards.batch_guard import BATCH_NOTES, SampleSource
from tfrobust.guards.guarded_map import GUARD_NOTES
from tfrobust.guards.keys import is_path
from tfrobust.guards.python_guard import PythonFunction
from tfrobust.guards.tf_private import Node

Dataset: TypeAlias = tf.data.Dataset


def last_step(dataset: Dataset) -> Node:
    """Describes a step. `guarded_map` is one step, `guard`, and `guarded_batches` is `loader`."""
    if dataset in GUARD_NOTES:
        return Node("guard", (GUARD_NOTES[dataset].source,))
    if dataset in BATCH_NOTES:
        return Node("loader", settings={"size": BATCH_NOTES[dataset].size})
    return tf_private.describe(dataset)


def steps_of(dataset: Dataset) -> Iterator[tuple[Dataset, str]]:
    """Yields each data set of a pipeline with its kind."""
    node = last_step(dataset)
    yield dataset, node.kind
    for parent in node.inputs if node.kind in ("guard", "loader") else tf_private.parents(dataset):
        yield from steps_of(parent)


def kinds_in(dataset: Dataset) -> set[str]:
    """Returns the kinds of step in a pipeline."""
    return {kind for _, kind in steps_of(dataset)}


def batch_size_of(dataset: Dataset) -> int | None:
    """Returns the size of a pipeline's last `batch`."""
    batches = (step for step, kind in steps_of(dataset) if kind in ("batch", "loader"))
    return next((last_step(step).settings["size"] for step in batches), None)


def remembers(dataset: Dataset) -> bool:
    """Returns whether a function in a pipeline may keep state from one pass to the next."""
    for step, kind in steps_of(dataset):
        function = GUARD_NOTES[step].function if kind == "guard" else last_step(step).function
        if isinstance(function, PythonFunction):
            return True
        if function is not None:
            operations = function.function.graph.get_operations()
            if function.function.variables or any("PyFunc" in each.type for each in operations):
                return True
    return False


def sample_sources(dataset: Dataset) -> list[SampleSource]:
    """Returns the source of each `guarded_batches` in a pipeline."""
    return [BATCH_NOTES[step].source for step, kind in steps_of(dataset) if kind == "loader"]


def files_in(dataset: Dataset) -> list[str]:
    """Returns the files that a pipeline lists."""
    files = [path for source in sample_sources(dataset) for path in source.files]
    for array in _arrays_in(dataset, only_strings=True):
        if array.size and _is_file_name(array.flat[0]):
            files += [os.fsdecode(name) for name in array.flat]
    return list(dict.fromkeys(files))


def digest_of(dataset: Dataset, *, file_names: bool) -> str:
    """Returns a digest of what a pipeline holds in memory, with or without its files' paths."""
    digest = hashlib.sha256()
    for array in _arrays_in(dataset):
        if array.dtype != object:
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        elif array.size and (file_names or not _is_file_name(array.flat[0])):
            digest.update(b"\0".join(array.flat))
    return digest.hexdigest()


def share_a_reshuffled_source(training: Dataset, validation: Dataset) -> bool:
    """Returns whether two pipelines are cut with `take` and `skip` from one changing order."""
    first, second = _cut_shuffles(training), _cut_shuffles(validation)
    return any(first[shuffle] != second[shuffle] for shuffle in first.keys() & second.keys())


def _cut_shuffles(dataset: Dataset) -> dict[int, set[int]]:
    """Maps each reshuffling step to the `take` and `skip` steps that read from it."""
    cuts: dict[int, set[int]] = {}
    for cut, kind in steps_of(dataset):
        if kind in ("take", "skip"):
            for step, earlier_kind in steps_of(cut):
                if earlier_kind == "shuffle" and tf_private.describe(step).settings["reshuffles"]:
                    cuts.setdefault(id(step), set()).add(id(cut))
    return cuts


def _arrays_in(dataset: Dataset, *, only_strings: bool = False) -> Iterator[np.ndarray]:
    for step, kind in steps_of(dataset):
        if kind == "memory":
            for tensor in tf_private.describe(step).settings["tensors"]:
                if tensor.dtype == tf.string or not (
                    only_strings or tensor.dtype in (tf.variant, tf.resource)
                ):
                    array = tensor.numpy()
                    yield np.asarray(array, dtype=object if isinstance(array, bytes) else None)


def _is_file_name(name: bytes) -> bool:
    return is_path(os.fsdecode(name))
