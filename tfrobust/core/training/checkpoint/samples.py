"""The samples that an input is known to hold, as far as that can be told without reading it."""

from __future__ import annotations

import collections
import functools
import hashlib
import inspect
import math
import os
import secrets
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.core.guards.tfdata import inspection
from tfrobust.core.guards.tfdata.keys import is_path
from tfrobust.core.storage import fingerprint_files
from tfrobust.core.training.adapters.zipped import flows_in

# What has become of a sample: it is there as it was, or with another content or target, or it
# exists and is no longer used, or it has been deleted.
SAME, CHANGED, UNUSED, DELETED = "same", "changed", "unused", "deleted"

_MOST_STORED = 1024
_SLIGHT = 0.05  # Of the spread between rows.
_VALUES_AT_ONCE = 2**22
_VALUES_OF_A_ROW = 4096
_SHORTEST_TABLE = 8
_LONGEST_RANGE = 2**24


class Rows:
    """Arrays of one length. A row is known by its values in the first, which holds the inputs."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self.count = len(arrays[0])
        digests, sums = zip(*map(_digests_and_sums, arrays), strict=True)
        self._inputs, self._sums = digests[0], np.stack(sums, axis=1)
        self._wholes = functools.reduce(lambda a, b: a * np.uint64(1_000_003) + b, digests)

    def excerpt(self) -> dict[str, Any]:
        """Returns what a checkpoint keeps. Rows with NaN are left out, so they may be repaired."""
        chosen = _some_of(np.flatnonzero(np.isfinite(self._sums).all(axis=1)))
        kept = {"inputs": self._inputs, "wholes": self._wholes, "sums": self._sums}
        return {"count": self.count, "places": chosen} | {k: v[chosen] for k, v in kept.items()}

    def fates(self, excerpt: Mapping[str, Any]) -> np.ndarray:
        """Returns what has become of each sample of an earlier excerpt."""
        found = np.isin(excerpt["wholes"], self._wholes), np.isin(excerpt["inputs"], self._inputs)
        if 2 * found[0].sum() < len(found[0]) and self._is_nearly(excerpt):
            return np.full(len(found[0]), SAME)
        return np.select(found, [SAME, CHANGED], UNUSED)

    def _is_nearly(self, excerpt: Mapping[str, Any]) -> bool:
        """Returns whether the rows are in their places, with slightly other values.

        So they are if another machine has computed them, or a repair has moved the mean by which
        they were standardised.
        """
        then, now = excerpt["sums"], self._sums[np.minimum(excerpt["places"], self.count - 1)]
        if then.shape != now.shape:
            return False
        with np.errstate(all="ignore"):
            is_close = np.abs(now - then) <= _SLIGHT * then.std(axis=0)
        return is_close.all(axis=1).mean() > 0.9


class Files:
    """A list of files. A file is known by its path, or after a move by its name and content."""

    def __init__(self, paths: Sequence[Any]) -> None:
        names = map(os.fspath, paths)
        self._paths = {name if "://" in name else os.path.abspath(name) for name in names}
        self._digest = functools.cache(lambda path: fingerprint_files([path])[:16])
        self.count = len(self._paths)

    def excerpt(self) -> dict[str, Any]:
        """Returns what a checkpoint keeps."""
        paths = sorted(self._paths)
        chosen = [paths[place] for place in _some_of(np.arange(self.count))]
        return {"count": self.count, "paths": chosen, "digests": list(map(self._digest, chosen))}

    def fates(self, excerpt: Mapping[str, Any]) -> np.ndarray:
        """Returns what has become of each sample of an earlier excerpt."""
        by_name = collections.defaultdict(list)
        for path in self._paths:
            by_name[os.path.basename(path)].append(path)
        digests_of = functools.cache(lambda name: set(map(self._digest, by_name[name])))

        def fate(path: str, digest: str) -> str:
            if path in self._paths:  # One that cannot be found now is left to the reader.
                return SAME if self._digest(path) == digest or not os.path.isfile(path) else CHANGED
            if digest in digests_of(name := os.path.basename(path)):
                return SAME
            if self._digest(path) == digest:
                return UNUSED
            return CHANGED if by_name[name] else DELETED

        return np.array(list(map(fate, excerpt["paths"], excerpt["digests"])), str)

    def has_file_since(self, moment: float) -> bool:
        """Returns whether any file was put there after `moment`, by `time.time`."""
        return any(os.path.getctime(path) > moment for path in filter(os.path.isfile, self._paths))


def samples_of(data: Sequence[Any]) -> dict[str, Rows | Files]:
    """Returns the samples of `x`, `y` and `sample_weight`, by where they were found."""
    x = data[0]
    if isinstance(x, tf.data.Dataset):
        if files := inspection.files_in(x):
            return {"files": Files(files)}
        return _rows(list(_arrays_in(x)) or list(_ranges_in(x)))
    if is_python(x):
        return _held_by(x)
    leaves = (
        np.asarray(each) if isinstance(each, np.memmap) else each
        for each in keras.tree.flatten(data)
    )
    return _rows(list(filter(_is_array, leaves)))


def cuts_in(dataset: tf.data.Dataset) -> list[list[str]]:
    """Returns the kind and the settings of each step that decides which samples are used."""
    cuts = []
    for part, step in inspection.steps_of(dataset):
        if "repeat" in inspection.kinds_in(part):  # Here a count is the length of the run.
            continue
        if "cut" in step.settings:
            cuts.append([step.kind, repr(list(map(int, step.settings["cut"])))])
            cuts += [["shuffle", order] for order in _fixed_orders_in(part)]
        elif step.kind == "filter" and step.function is not None:
            constants = (
                node.attr["value"].tensor for node in step.function.nodes if node.op == "Const"
            )
            numbers = [number for each in constants for number in (*each.int_val, *each.int64_val)]
            cuts.append([step.kind, repr(sorted(numbers))])
    return cuts


def is_python(x: Any) -> bool:
    """Returns whether Python code makes the batches of an input, and so may change its samples."""
    return isinstance(x, keras.utils.PyDataset | zip) or inspect.isgenerator(x)


def _rows(arrays: list[Any]) -> dict[str, Rows | Files]:
    longest = max(map(len, arrays), default=0)
    return {"rows": Rows([each for each in arrays if len(each) == longest])} if longest else {}


def _arrays_in(dataset: tf.data.Dataset) -> Iterator[Any]:
    for _, step in inspection.steps_of(dataset):
        if step.settings.get("rows"):
            yield from filter(_is_array, step.settings["tensors"])


def _ranges_in(dataset: tf.data.Dataset) -> Iterator[np.ndarray]:
    for _, step in inspection.steps_of(dataset):
        if step.settings.get("range"):
            start, stop, stride = map(int, step.settings["tensors"])
            if (stop - start) // stride <= _LONGEST_RANGE:
                yield np.arange(start, stop, stride)


def _fixed_orders_in(dataset: tf.data.Dataset) -> Iterator[str]:
    """Yields a text for each shuffle that keeps one order, which is the same if the order is."""
    for part, step in inspection.steps_of(dataset):
        if step.kind == "shuffle" and step.settings["is_frozen"]:
            yield vars(part).setdefault("_tfrobust_order", f"the order {secrets.token_hex(4)}")
        elif step.kind == "shuffle" and not step.settings["reshuffles"]:
            yield f"the seeds {list(map(int, step.settings['seeds']))}"


def _held_by(source: Any) -> dict[str, Rows | Files]:
    """Returns the tables among a data set's attributes, or among a generator's arguments."""
    if inspect.isgenerator(source):
        code, values = source.gi_code, inspect.getgeneratorlocals(source)
        given = (*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars)
        held = {name: values.get(name) for name in given}
    elif isinstance(source, zip):
        held = vars(flows[0]) if (flows := flows_in(source)) else {}
    else:
        held = vars(source)
    tables: dict[str, Any] = {
        name: value for name, value in held.items() if _is_array(value) or _is_list(value)
    }
    # Beside other tables, a column of fractions may be weights, which one more sample changes.
    tables = {name: each for name, each in tables.items() if not _is_fractions(each)} or tables
    # Much shorter ones are settings, such as the weights of classes.
    shortest = max(_SHORTEST_TABLE, max(map(len, tables.values()), default=0) // 20)
    return {
        f"files in {name}" if _lists_files(table) else f"rows in {name}": (
            Files(table) if _lists_files(table) else Rows([table])
        )
        for name, table in tables.items()
        if len(table) >= shortest
    }


def _is_array(value: Any) -> bool:
    if isinstance(value, tf.Tensor):
        return value.shape.rank > 0 and value.dtype.is_numpy_compatible
    is_pandas = hasattr(type(value), "iloc")
    is_in_memory = isinstance(value, np.ndarray) and not isinstance(value, np.memmap)
    return is_pandas or (is_in_memory and value.ndim > 0 and value.dtype.names is None)


def _is_list(value: Any) -> bool:
    plain = (int, float, str, os.PathLike, np.generic)
    return isinstance(value, list | tuple) and all(isinstance(each, plain) for each in value)


def _is_fractions(table: Any) -> bool:
    return len(table) > 0 and isinstance(np.asarray(table[:1])[0], np.floating)


def _lists_files(table: Any) -> bool:
    if not isinstance(table, list | tuple | np.ndarray):
        return False
    return all(isinstance(each, str | os.PathLike) for each in table) and is_path(str(table[0]))


def _some_of(places: np.ndarray) -> np.ndarray:
    """Returns scattered places, since an even stride could meet only one fold."""
    return np.random.default_rng(0).choice(places, min(len(places), _MOST_STORED), replace=False)


def _digests_and_sums(table: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns a digest of each row, the same for any type of number, and a weighted sum."""
    array = np.asarray(table)
    width = math.prod(array.shape[1:])
    stride = width // _VALUES_OF_A_ROW | 1  # An even one could meet only one channel.
    count = len(range(0, width, stride))
    factors = np.frombuffer(hashlib.shake_128().digest(8 * count), "<u8") | np.uint64(1)
    weights = (factors.view(np.int64) / 2**63).astype(np.float32)
    digests, sums = np.empty(len(array), np.uint64), np.empty(len(array), np.float32)
    step = max(_VALUES_AT_ONCE // max(width, 1), 1)
    for start in range(0, len(array), step):
        part = array[start : start + step]
        part = part.reshape(len(part), width)[:, ::stride]
        if part.dtype.kind in "OSU":
            part = np.frompyfunc(_as_number, 1, 1)(part)
        with np.errstate(all="ignore"):
            values = np.ascontiguousarray(part.real, np.float32)
            sums[start : start + step] = np.einsum("ij,j->i", values, weights)
        digests[start : start + step] = values.view(np.uint32) @ factors
    return digests, sums


def _as_number(cell: Any) -> float:
    """A path counts by its last part, which a move leaves as it is."""
    if isinstance(cell, str | bytes | os.PathLike):
        text = cell.encode(errors="replace") if isinstance(cell, str) else os.fsencode(cell)
        return zlib.crc32(os.path.basename(text))
    return float(cell) if isinstance(cell, int | float | np.number) else 0
