"""Loads whole batches in Python, with a try/except around each sample.

A guard on each element costs several tf.data steps for each sample, which is more than it takes
to fetch one from a cache. Here tf.data sees only runs of samples, and a run is as long as it must
be to fill one batch. `rebatch` then copies nothing, unless a sample has failed unexpectedly.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import tensorflow as tf

from tfrobust.faults import Fault, FaultLog, FaultPolicy, as_fault_log
from tfrobust.guards.buffers import Buffers
from tfrobust.guards.keys import MOST_NAMES, SampleKey
from tfrobust.guards.ledger import Finding, Ledger, Population, encode
from tfrobust.guards.python_guard import try_sample
from tfrobust.guards.shutdown import before_exit
from tfrobust.guards.stream import Share, Stream, boxed_batches, pack

Dataset: TypeAlias = tf.data.Dataset

_MOST_THREADS = 16
_PASSES_AT_ONCE = 4
# A larger batch is loaded in parts, which bounds the memory that all threads hold.
_MOST_RUN_BYTES = 2**26


@dataclasses.dataclass(frozen=True)
class Warned:
    """The arrays of a sample, and the warnings to record about it."""

    value: Sequence[np.ndarray]
    warnings: Sequence[Fault] = ()


class SampleSource(Hashable, Protocol):
    """Samples of one shape, which depend on the number of the pass alone.

    A draw is a row of integers that says what a sample is made from.

    Attributes:
        spec: The arrays of one sample.
        total: How many distinct samples there are. A pass may draw one several times.
        files: The files that it reads, by which a resume notices that the data changed.
        faults: Faults found before the pipeline was built, and already shown.
        epoch: The number of the next pass, which a resumed run sets.
    """

    spec: tuple[tf.TensorSpec, ...]
    total: int
    files: Sequence[str]
    faults: Sequence[Fault]
    epoch: int

    def __len__(self) -> int:
        """Returns the number of samples in a pass, if no more of them fail."""

    def draws(self, epoch: int) -> np.ndarray:
        """Returns the draws of a pass."""

    def have_failed(self, draws: np.ndarray) -> np.ndarray:
        """Returns which draws are expected to fail. Each is still tried."""

    def paths_of(self, draw: np.ndarray) -> tuple[str, ...]:
        """Returns the files of a draw."""

    def sample(self, draw: np.ndarray) -> Warned:
        """Returns the arrays of a draw, of any type that widens to `spec`. Thread-safe."""


@dataclasses.dataclass(frozen=True)
class BatchNote:
    """How `guarded_batches` was called, so that the rescue can build it into its own stream."""

    source: SampleSource
    size: int
    ledger: Ledger


BATCH_NOTES: weakref.WeakKeyDictionary[Dataset, BatchNote] = weakref.WeakKeyDictionary()


def guarded_batches(
    source: SampleSource,
    size: int,
    *,
    fault_log: FaultLog | None = None,
    policy: FaultPolicy | None = None,
) -> Dataset:
    """Returns `source` in batches. A sample that fails is recorded, and the next takes its place.

    `fault_log` and `policy` are as for `guarded_map`.
    """
    ledger = Ledger(policy or FaultPolicy(max_fault_fraction=1.0), [as_fault_log(fault_log)])
    options = tf.data.Options()
    # There is nothing to tune, and the tuner's thread can hold up the end of a pass for a minute.
    options.autotune.enabled = False
    options.experimental_warm_start = False  # An iterator that is never read must not use a pass.
    batches = _Loading(source, size, ledger, Share(0, 1)).batches(keyed=False).with_options(options)
    BATCH_NOTES[batches] = BatchNote(source, size, ledger)
    return batches


def stream_of(note: BatchNote, ledger: Ledger, share: Share | None) -> Stream:
    """Returns the batches of `note`, or this worker's part of each, with their keys."""
    share = share or Share(0, 1)
    size = -(-note.size // share.count)
    batches = _Loading(note.source, size, ledger, share).batches(keyed=True)
    return Stream(
        elements=boxed_batches(batches),
        spec=batches.element_spec[1],
        outline=Dataset.range(share.index, len(note.source), share.count).batch(size),
        names=MOST_NAMES,
        total=note.source.total,
        origin=note.source,
        batch_size=size,
        repeated=True,
        shifted=True,
    )


class _Loading:
    """The steps of the pipeline. Methods with tensors as arguments are traced."""

    def __init__(self, source: SampleSource, size: int, ledger: Ledger, share: Share) -> None:
        self._source = source
        self._size = size
        self._ledger = ledger
        self._share = share
        self._draws = functools.lru_cache(_PASSES_AT_ONCE)(
            lambda epoch: source.draws(epoch)[share.index :: share.count]
        )
        self._threads = min(max(os.cpu_count() or 1, 2), _MOST_THREADS)
        sizes = [spec.shape.num_elements() * spec.dtype.size for spec in source.spec]
        self._run_length = min(size, max(_MOST_RUN_BYTES // sum(sizes), 1))
        self._buffers = [Buffers(self._run_length * each, self._threads + 2) for each in sizes]

    @tf.autograph.experimental.do_not_convert
    def batches(self, *, keyed: bool) -> Dataset:
        """Returns the batches, or `(keys, batch)` pairs."""

        def settled(report: tuple[tf.Tensor, ...], keys: tf.Tensor, batch: Any) -> Any:
            tf.numpy_function(self._enter, report, tf.bool)
            return (keys, batch) if keyed else batch

        runs = Dataset.from_tensors(0).map(self._runs).rebatch(1)
        loaded = runs.map(self._loaded, self._threads, deterministic=True)
        return loaded.map(settled).rebatch(self._size)

    def _runs(self, _: tf.Tensor) -> tf.Tensor:
        """Returns the pass, start and end of each run. A pass is planned as it begins."""
        return tf.reshape(tf.numpy_function(self._plan, [], tf.int64), [-1, 3])

    def _loaded(self, run: tf.Tensor) -> tuple[Any, ...]:
        rows = [
            tf.TensorSpec([None, *each.shape], each.dtype)
            for each in (tf.TensorSpec([1 + MOST_NAMES], tf.string), *self._source.spec)
        ]
        findings, *parts = tf.numpy_function(
            self._load, [run], [tf.string, *(each.dtype for each in rows)]
        )
        keys, *batch = pack(rows, parts)
        return (run, findings), keys, tuple(batch)

    @before_exit()
    def _plan(self) -> np.ndarray:
        epoch = self._source.epoch
        self._source.epoch += 1
        draws = self._draws(epoch)
        starts = np.flatnonzero(~self._source.have_failed(draws))[:: self._run_length]
        edges = [0, *starts[1:], len(draws)]
        return np.array([(epoch, *ends) for ends in itertools.pairwise(edges)], np.int64)

    @before_exit()
    def _load(self, run: np.ndarray) -> list[np.ndarray]:
        ((epoch, start, stop),) = run.tolist()
        findings, keys, samples = [], [], []
        for place, draw in enumerate(self._draws(epoch)[start:stop], start):
            position = place * self._share.count + self._share.index
            key = SampleKey(position, self._source.paths_of(draw))
            sample, found = try_sample(self._source.sample, draw, (key,), self._ledger)
            if sample is not None:
                found = encode(Finding(each, (key,)) for each in sample.warnings)
                keys.append(key.as_row())
                samples.append(sample.value)
            findings.append(found)
        columns = []
        for index, (spec, buffers) in enumerate(zip(self._source.spec, self._buffers, strict=True)):
            column = buffers.empty((len(samples), *spec.shape), spec.dtype.as_numpy_dtype)
            for row, sample in enumerate(samples):
                column[row] = sample[index]
            columns.append(column)
        key_rows = np.array(keys, object).reshape(-1, 1 + MOST_NAMES)
        return [np.array(findings, object), key_rows, *columns]

    @before_exit()
    def _enter(self, run: np.ndarray, findings: np.ndarray) -> np.bool_:
        """Enters the findings of a run. Runs come here in order, as the limits need."""
        among = Population(self._source, self._source.total)
        for row in np.flatnonzero(findings):
            self._ledger.enter(among, int(run[0, 1] + row), findings[row])
        return np.True_
