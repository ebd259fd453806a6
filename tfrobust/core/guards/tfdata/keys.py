"""Keys: the integers that identify samples inside tf.data, and their conversion to `SampleId`s."""

from __future__ import annotations

import collections
import itertools
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfrobust.faults import SampleId

# A key is the number of a source times this, plus a place in that source.
KEYS_IN_A_SOURCE = 2**40
# A key from here up is "marked": it stands for a plain key and a number of lost samples.
_FIRST_MARKED = 2**62
_MOST_NAMES = 4
_MOST_NUMBERS = 8
_LONGEST_NAME = 4096
_FILE_NAME = re.compile(r"(\w+://.+|.*[/\\].*\.\w{1,8}|\S+\.[A-Za-z]\w{0,7})")


class SampleKeys:
    """The keys of one pipeline. A key's `SampleId` is worked out only when it is needed."""

    def __init__(self) -> None:
        self._sources: list[Callable[[int], SampleId]] = []
        self._marks: list[tuple[int, int]] = []
        self._marked: dict[tuple[int, int], int] = {}
        self._lock = threading.Lock()

    def add(self, identify: Callable[[int], SampleId]) -> int:
        """Adds a source, and returns its first key. `identify` names the sample at an index."""
        with self._lock:
            self._sources.append(identify)
            return (len(self._sources) - 1) * KEYS_IN_A_SOURCE

    def sample(self, key: int | list[int]) -> SampleId:
        """Returns the identity of a key, or of the keys that a `zip` has joined."""
        if isinstance(key, int):
            key = self._unmarked(key)[0]
            return self._sources[key // KEYS_IN_A_SOURCE](key % KEYS_IN_A_SOURCE)
        parts = [self.sample(part) for part in key if part >= 0]  # See `RepeatPosition`.
        if len(parts) == 1:
            return parts[0]
        first = next((part for part in parts if part.path), parts[0])
        files = dict.fromkeys(path for part in parts for path in part.files)
        return first._replace(related=tuple(files)[1:])

    def samples(self, keys: Any) -> list[SampleId]:
        """Returns the identity of each row of `keys`."""
        return list(map(self.sample, np.asarray(keys).tolist()))

    def neighbours(self, key: np.ndarray) -> Iterator[SampleId]:
        """Yields up to four samples that are next to `key` in its source."""
        key = np.reshape(
            [self._unmarked(each)[0] for each in np.ravel(key).tolist()], np.shape(key)
        )
        for distance in (-1, 1, -2, 2):
            if np.all((key < 0) | (key % KEYS_IN_A_SOURCE + distance >= 0)):
                try:
                    yield self.sample((key + distance).tolist())
                except IndexError:
                    continue

    def without(
        self,
        keys: np.ndarray,
        kept: Sequence[int] | np.ndarray,
        lost: Sequence[int] | np.ndarray,
        *,
        may_wait: bool = False,
    ) -> tuple[np.ndarray, int]:
        """Returns the `kept` rows of `keys`, each marked with the samples lost just before it.

        Args:
            keys: The keys of some samples, in order. They may be marked already.
            kept: The rows to keep.
            lost: How many samples are lost at each row.
            may_wait: Whether losses after the last kept row are left for a later call. Otherwise
                they are marked on that row.

        Returns:
            The keys, and the number of losses that are marked on none of them.
        """
        keys, rows = keys.copy(), np.asarray(kept, int)
        column = keys.reshape(len(keys), -1)[:, 0]
        plain, earlier = zip(*map(self._unmarked, column.tolist()), strict=True)
        so_far = np.cumsum(np.add(earlier, lost))
        taken = so_far[rows]
        if not may_wait:
            taken[-1:] = so_far[-1]
        for row, count in zip(rows, np.diff(taken, prepend=0).tolist(), strict=True):
            column[row] = self._mark(plain[row], count) if count else plain[row]
        return keys[rows], int(so_far[-1] - taken.max(initial=0))

    def losses_in(self, keys: Any, *, is_batch: bool) -> int:
        """Returns the number of lost samples that are marked on a key, or on a batch's keys."""
        if not self._marks:
            return 0
        column = np.asarray(keys).reshape(len(keys) if is_batch else 1, -1)[:, 0]
        return sum(self._unmarked(key)[1] for key in column[column >= _FIRST_MARKED].tolist())

    def _mark(self, key: int, losses: int) -> int:
        with self._lock:
            if (key, losses) not in self._marked:
                self._marked[key, losses] = _FIRST_MARKED + len(self._marks)
                self._marks.append((key, losses))
            return self._marked[key, losses]

    def _unmarked(self, key: int) -> tuple[int, int]:
        return self._marks[key - _FIRST_MARKED] if key >= _FIRST_MARKED else (key, 0)


class Listing:
    """Numbers the distinct elements that name files. Call it with a number for the `SampleId`.

    Different elements that name the same file are items of that file.
    """

    def __init__(self) -> None:
        self._places: dict[tuple[Any, ...], int] = {}
        self._rows: list[tuple[tuple[str, ...], int, tuple[Any, ...]]] = []
        self._sharing: dict[str, list[tuple[Any, ...]]] = collections.defaultdict(list)
        self._known: dict[int, SampleId] = {}
        self._lock = threading.Lock()

    def add(self, leaves: Sequence[Any]) -> int | None:
        """Returns the place of an element, or `None` if it names no file."""
        if not (files := files_named(leaves)):
            return None
        small = (np.ravel(leaf) for leaf in leaves if np.size(leaf) <= _MOST_NUMBERS)
        numbers = (array.tolist() for array in small if array.dtype.kind in "iuf")
        values = (*files[1:], *(each for each in itertools.chain(*numbers) if each == each))
        with self._lock:
            place = self._places.setdefault((files[0], *values), len(self._rows))
            if place == len(self._rows):
                self._rows.append((files, len(self._sharing[files[0]]), values))
                self._sharing[files[0]].append(values)
        return place

    def files(self, place: int) -> tuple[str, ...]:
        """Returns the files of an element."""
        return self._rows[place][0]

    def __call__(self, place: int) -> SampleId:
        if place not in self._known:
            files, rank, values = self._rows[place]
            sharing = self._sharing[files[0]]
            item = None if len(sharing) == 1 else _item(values, rank, sharing)
            self._known[place] = SampleId(files[0], item, files[1:])
        return self._known[place]


def _item(values: tuple[Any, ...], rank: int, sharing: list[tuple[Any, ...]]) -> int:
    """Returns an element's own index in its file, such as a slice number, or else `rank`."""
    if len(values) <= 2:  # More numbers are probably a bounding box, and no index.
        for value, column in zip(values, zip(*sharing, strict=False), strict=False):
            if isinstance(value, int) and len(set(column)) == len(column):
                return value
    return rank


def rows_of(columns: Sequence[tf.Tensor], *, distinct: bool) -> Callable[[int], SampleId] | None:
    """Returns a function from a row number to its `SampleId`, if the tensors name files.

    Args:
        columns: The tensors of a `from_tensor_slices`.
        distinct: Whether equal rows are different samples, as they are on one side of a `zip`.
    """
    small = [each for each in columns if each.dtype.is_floating or each.dtype.is_integer]
    small = [each for each in small if each.shape[1:].num_elements() <= _MOST_NUMBERS]
    names = [
        each for each in columns if could_name_files(tf.TensorSpec(each.shape[1:], each.dtype))
    ]
    if not any(files_named([each[:_MOST_NUMBERS]]) for each in names):
        return None
    listing, lock = Listing(), threading.Lock()
    places: list[int | None] = []

    def identify(position: int) -> SampleId:
        with lock:
            if not places:
                arrays = [each.numpy() for each in (*names, *small)]
                arrays += [np.arange(len(arrays[0]), dtype=float)] * distinct
                places.extend(map(listing.add, zip(*arrays, strict=True)))
        place = places[position]
        return SampleId(None, position) if place is None else listing(place)

    return identify


def could_name_files(spec: Any) -> bool:
    """Returns whether an element of `spec` has a small string tensor, which may hold paths."""
    return any(
        isinstance(leaf, tf.TensorSpec)
        and leaf.dtype == tf.string
        and 0 < (leaf.shape.num_elements() or 0) <= _MOST_NAMES
        for leaf in tf.nest.flatten(spec)
    )


def files_named(leaves: Iterable[Any]) -> tuple[str, ...]:
    """Returns the strings among an element's tensors or arrays that name files, each once."""
    strings = []
    for leaf in leaves:
        leaf = leaf.numpy() if isinstance(leaf, tf.Tensor) and leaf.dtype == tf.string else leaf
        if isinstance(leaf, bytes):
            strings.append(leaf)
        elif isinstance(leaf, np.ndarray) and leaf.dtype == object:
            strings += leaf.flat[: _MOST_NAMES * _MOST_NUMBERS].tolist()
    names = (os.fsdecode(each) for each in strings if len(each) <= _LONGEST_NAME)
    return tuple(dict.fromkeys(filter(is_path, names)))


def is_path(name: str) -> bool:
    """Returns whether a string in a sample is the name of a file, present or not."""
    if not name.isprintable():
        return "\0" not in name and os.path.isfile(name)
    return bool(_FILE_NAME.fullmatch(name)) or os.path.isfile(name)
