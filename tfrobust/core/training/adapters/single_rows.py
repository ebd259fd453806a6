"""Reads one batch of a `PyDataset` sample by sample, to find those that fail.

Nearly every `PyDataset` has an attribute such as `batch_size`, so a shallow copy with a batch size
of 1 gives single samples. The copy's lists of files record which entries are read. That reveals
each sample's files, however the data set shuffles them.
"""

from __future__ import annotations

import copy
import functools
import os
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfrobust.core.guards.causes import is_bug
from tfrobust.core.guards.fault_relay import PendingFault
from tfrobust.core.guards.file_at_fault import file_in_use, input_fault
from tfrobust.core.guards.tfdata.keys import is_path
from tfrobust.core.training.batches import as_tensors, size_of
from tfrobust.faults import Fault, SampleId

_BATCH_SIZE = re.compile(r"_*(batch_?(size|sz)?|bs)", re.IGNORECASE)


def is_flow(source: Any) -> bool:
    """Returns whether `source` is an iterator of Keras's `ImageDataGenerator`."""
    return all(hasattr(source, name) for name in ("index_generator", "index_array", "n"))


def files_shown(dataset: Any) -> list[str]:
    """Returns the files that a data set lists in its attributes."""
    lists = (paths for each in holders_in(dataset) for paths in file_lists(each).values())
    return [os.fspath(path) for paths in lists for path in paths]


def shapes_of(batch: Any) -> tuple[Any, ...]:
    """Returns the shape of one sample in each part of a batch."""
    return tuple(tuple(leaf.shape[1:]) for leaf in tf.nest.flatten(batch) if leaf is not None)


def read_singly(
    dataset: Any,
    index: int,
    usual: Any = None,
    excludes: Callable[[SampleId], bool] = lambda _: False,
) -> tuple[list[Any], dict[Any, PendingFault]]:
    """Returns a batch of one for each good sample of a batch, and the fault of each bad row.

    Both are empty if the data set cannot be read in this way.

    Args:
        usual: The `shapes_of` an earlier batch, which settle which shapes are the odd ones.
        excludes: Whether the user has left a sample out.
    """
    rows, faults = {}, {}
    for row, (number, read) in enumerate(row_readers(dataset, index)):
        taken: list[str] = []
        try:
            rows[row] = read(taken), _sample_of(taken, number)
        except Exception as error:
            if is_bug(error):
                raise
            faults[row] = fault_of_row(error, taken, number)
    if any(size_of(each) != 1 for each, _ in rows.values()):
        return [], {}
    shapes = [shapes_of(each) for each, sample in rows.values() if not excludes(sample)]
    usual = usual if usual in shapes else max(shapes, key=shapes.count, default=None)
    for row, (each, sample) in list(rows.items()):
        if excludes(sample) or shapes_of(each) != usual:
            message = f"the sample has the shapes {shapes_of(each)}, and the others have {usual}"
            fault = Fault(code="shape_mismatch", stage="batch", message=message)
            faults[row] = PendingFault(fault, sample if sample.path else None)
            del rows[row]
    return [each for each, _ in rows.values()], faults


def _sample_of(files: list[str], number: int) -> SampleId:
    first, *related = dict.fromkeys(filter(os.path.isfile, files)) or [""]
    return SampleId(first, None, (*related,)) if first else SampleId(None, number)


def row_readers(dataset: Any, index: int) -> list[tuple[int, Callable[[list[str]], Any]]]:
    """Returns the number of each sample in a batch, and a function that reads it.

    That function appends the sample's files to the list that it is given.
    """
    sizes = {
        name: int(value)
        for name, value in vars(dataset).items()
        if _BATCH_SIZE.fullmatch(name) and isinstance(value, (int, np.integer))
    }
    if len(set(sizes.values())) != 1 or (size := max(sizes.values())) < 1:
        return []
    taken: list[str] = []
    single = _noting_copy(dataset, taken)
    vars(single).update(dict.fromkeys(sizes, 1))
    end = (index + 1) * size
    if dataset.num_batches is not None:
        if not dataset.num_batches <= -(-single.num_batches // size) <= dataset.num_batches + 1:
            return []
        end = min(end, single.num_batches)

    def read(number: int, files: list[str]) -> Any:
        taken.clear()
        try:
            return as_tensors(single[number])
        finally:
            files += taken

    return [(number, functools.partial(read, number)) for number in range(index * size, end)]


def fault_of_row(error: Exception, files: list[str], number: int) -> PendingFault:
    """Returns the fault of a sample that raised `error`. `files` are its files, if known."""
    files = [each for each in dict.fromkeys(files) if os.path.isfile(each) or each in str(error)]
    first, *related = files or [file_in_use(error) or ""]
    sample = SampleId(first, None, (*related,)) if first else SampleId(None, number)
    fault = input_fault(sample, error, (), function=lambda _: None)
    return PendingFault(fault, sample if first else None, error=error)


def holders_in(dataset: Any) -> list[Any]:
    """Returns a data set, and the inner ones from which it takes its samples."""
    return [dataset, *_inner(dataset).values()]


def _inner(dataset: Any) -> dict[str, Any]:
    indexed = {name: each for name, each in vars(dataset).items() if hasattr(each, "__getitem__")}
    return {
        name: each
        for name, each in indexed.items()
        if hasattr(each, "__dict__") and file_lists(each)
    }


def _noting_copy(dataset: Any, taken: list[str], *, is_inner: bool = False) -> Any:
    """Returns a shallow copy that appends to `taken` each file that it takes from a list."""
    twin, inner = copy.copy(dataset), {} if is_inner else _inner(dataset)
    vars(twin).update({name: _noting(paths, taken) for name, paths in file_lists(dataset).items()})
    vars(twin).update({name: _noting_copy(e, taken, is_inner=True) for name, e in inner.items()})
    return twin


def file_lists(dataset: Any) -> dict[str, Any]:
    """Returns the attributes that are lists of files."""
    return {
        name: value
        for name, value in vars(dataset).items()
        if isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim == 1)
        if len(value) and isinstance(value[0], (str, os.PathLike)) and is_path(os.fspath(value[0]))
    }


def _noting(paths: Any, taken: list[str]) -> Any:
    """Returns a copy of `paths` that appends each entry that is read to `taken`."""
    kind: Any = np.ndarray if isinstance(paths, np.ndarray) else list

    class Noting(kind):
        def __getitem__(self, place: Any) -> Any:
            found = paths[place]
            taken.extend(map(os.fspath, np.ravel(np.array(found, object))))
            return found

    return Noting(paths) if kind is list else paths.view(Noting)
