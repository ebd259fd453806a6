"""Gives keys to the records and lines of files, so that a damaged record costs only itself.

TensorFlow's reader is used up to its first error, and `RecordFile` reads the rest of that file. To
detect the error, each read is numbered before `ignore_errors`, so a failed read leaves a gap in the
numbers.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfrobust.core.guards.fault_relay import FaultRelay, PendingFault
from tfrobust.core.guards.tf_private import inline_cond, inline_map
from tfrobust.core.guards.tfdata.keyed_dataset import with_keys
from tfrobust.core.guards.tfdata.keys import SampleKeys
from tfrobust.core.guards.tfdata.record_files import (
    WHOLE_FILE,
    LostRecords,
    RecordFile,
    RecordFormat,
)
from tfrobust.core.guards.tfdata.zips import ZIP_ADVICE
from tfrobust.faults import UsageError

Dataset: TypeAlias = tf.data.Dataset

_CHUNK_LENGTH = 32


class Records:
    """Replaces one of TensorFlow's file readers. Methods that take tensors are traced.

    Args:
        form: How the reader splits a file.
        spec: The spec of a record.
        relay: Where faults are noted.
        sample_keys: Each file is added to it as a source.
        is_paired: Whether this is one side of a `zip`, which a loss of unknown size would shift.
    """

    def __init__(
        self,
        form: RecordFormat,
        spec: Any,
        relay: FaultRelay,
        sample_keys: SampleKeys,
        *,
        is_paired: bool,
    ) -> None:
        self._format, self._spec, self._is_paired = form, spec, is_paired
        self._relay, self._sample_keys = relay, sample_keys
        self._types = [leaf.dtype for leaf in tf.nest.flatten(spec)]
        self._blank = [b"" if each == tf.string else each.as_numpy_dtype(0) for each in self._types]
        self._files: dict[bytes, tuple[RecordFile, int]] = {}
        # For each opening of a file that has met an error, the rows that are left to read.
        self._remaining: dict[int, Iterator[tuple[Any, ...]]] = {}
        self._openings = itertools.count()

    def of(self, names: tf.Tensor) -> Dataset:
        """Returns the records of the files in chunks, as `(keys, notes, values)`."""
        return Dataset.from_tensor_slices(tf.reshape(names, [-1])).flat_map(self._of_file)

    @tf.autograph.experimental.do_not_convert
    def _of_file(self, name: tf.Tensor) -> Dataset:
        call = self._relay.callback
        opened = tf.reshape(tf.numpy_function(call(self._open), [name], tf.int64), [3])
        opening, first_key, most = opened[0], opened[1], opened[2]

        def before_gap(number: tf.Tensor, chunk: tuple[Any, ...]) -> tuple[Any, ...]:
            """Returns the records of a chunk that come before its first failed read."""
            (attempts, values), start = chunk, number * _CHUNK_LENGTH
            slots = tf.range(tf.size(attempts, tf.int64))
            good = tf.math.count_nonzero(attempts == number * (_CHUNK_LENGTH + 1) + slots)

            def broken() -> tf.Tensor:
                inputs = [opening, name, start + good]
                with tf.control_dependencies([tf.numpy_function(call(self._break), inputs, bool)]):
                    return tf.identity(good)

            count = inline_cond(good == tf.size(slots, tf.int64), lambda: good - 1, broken)
            keys = first_key + start + tf.range(count)
            values = tuple(tf.gather(each, tf.range(count)) for each in values)
            return count > 0, (
                keys,
                tf.fill([count], ""),
                tf.nest.pack_sequence_as(self._spec, values),
            )

        def rest(_: tf.Tensor) -> tuple[Any, ...]:
            types = [tf.int64, tf.string, *self._types]
            keys, notes, *values = tf.numpy_function(call(self._more), [opening, name], types)
            for each in (keys, notes, *values):
                each.set_shape([None])
            return tf.size(keys) > 0, (keys, notes, tf.nest.pack_sequence_as(self._spec, values))

        chunks = self._attempts(name, most).batch(_CHUNK_LENGTH + 1).enumerate()
        native = _while_any(inline_map(chunks, before_gap))
        read_in_python = _while_any(inline_map(Dataset.from_tensors(0).repeat(), rest))
        return native.concatenate(read_in_python)

    def _attempts(self, name: tf.Tensor, most: tf.Tensor) -> Dataset:
        """Returns the number and the record of each read that succeeds.

        A blank record ends each chunk, so that a reader which always fails cannot cause a hang.
        Another ends the file, so that an error in the last record leaves a gap too.
        """
        records = self._format.open(name, self._format.compression).take(most)
        blank = Dataset.from_tensors(tuple(self._blank))
        records = records if isinstance(self._spec, tuple) else Dataset.zip((records,))
        turns = Dataset.from_tensor_slices(np.array([0] * _CHUNK_LENGTH + [1], np.int64)).repeat()
        taken = Dataset.choose_from_datasets([records, blank.repeat()], turns)
        return with_keys(taken.concatenate(blank), 0).ignore_errors()

    def _open(self, name: bytes) -> np.ndarray:
        """Returns a number for this opening, the first record's key, and how many to read."""
        if name not in self._files:
            file = RecordFile(os.fsdecode(name), self._format, self._relay)
            first = self._sample_keys.add(lambda place: file.identify(place + WHOLE_FILE))
            self._files[name] = file, first - WHOLE_FILE
        opening, (file, first_key) = next(self._openings), self._files[name]
        if loss := file.check():
            self._remaining[opening] = self._rows(name, WHOLE_FILE, iter([loss]))
        most = 0 if loss else file.most_records()
        return np.array([opening, first_key, -1 if most is None else most], np.int64)

    def _break(self, opening: np.int64, name: bytes, count: np.int64) -> bool:
        if int(opening) not in self._remaining:
            records = self._files[name][0].after(int(count))
            self._remaining[int(opening)] = self._rows(name, int(count), records)
        return True

    def _more(self, opening: np.int64, name: bytes) -> list[np.ndarray]:
        if int(opening) not in self._remaining and (ending := self._files[name][0].ending()):
            self._remaining[int(opening)] = self._rows(name, ending[0], iter(ending[1:]))
        rows = list(itertools.islice(self._remaining.get(int(opening), ()), _CHUNK_LENGTH))
        if not rows:
            self._remaining.pop(int(opening), None)
        types = [np.int64, object, *(each.as_numpy_dtype for each in self._types)]
        return [np.array([row[n] for row in rows], each) for n, each in enumerate(types)]

    def _rows(self, name: bytes, index: int, records: Iterator[Any]) -> Iterator[tuple[Any, ...]]:
        """Yields the key, note and values of each record, from the one at `index`."""
        file, first_key = self._files[name]
        keys = itertools.count(first_key + index)
        for record in records:
            if not isinstance(record, LostRecords):
                leaves = record if isinstance(record, tuple) else (record,)
                yield (
                    next(keys),
                    b"",
                    *(each if type(each) is bytes else each.numpy() for each in leaves),
                )
                continue
            if self._is_paired and not record.is_exact:
                raise UsageError(f"One side of a zip has failed: {record.fault}\n{ZIP_ADVICE}")
            fault = record.fault.of(file.identify((key := next(keys)) - first_key))
            yield (
                key,
                self._relay.note(PendingFault(fault, is_estimate=not record.is_exact)),
                *self._blank,
            )
            others = self._relay.note(PendingFault(fault, together=1))
            yield from ((next(keys), others, *self._blank) for _ in range(record.records - 1))


def _while_any(chunks: Dataset) -> Dataset:
    """Returns the chunks of `(has_rows, chunk)` pairs, up to the first without rows."""
    taken = chunks.take_while(lambda has_rows, _: has_rows)
    return inline_map(taken, lambda _, chunk: chunk)
