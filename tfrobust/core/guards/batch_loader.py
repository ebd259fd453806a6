"""Loads batches in Python threads, with a try/except around each sample.

Each task loads just enough samples to fill one batch, straight into that batch's memory. A batch is
copied only if a sample fails that was not expected to.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from tfrobust.core.guards.buffers import Buffers
from tfrobust.core.guards.fault_relay import FaultRelay, PendingFault
from tfrobust.core.guards.load_in_threads import read_ahead
from tfrobust.core.guards.python_function import try_sample
from tfrobust.core.guards.tfdata.pipeline_ops import PipelineOp, labelled
from tfrobust.faults import Fault, FaultLog, FaultPolicy, SampleId, as_fault_log
from tfrobust.faults.bias import Census

_MOST_THREADS = 8
# A batch above this size is loaded in parts, to limit the memory that the threads hold.
_MOST_RUN_BYTES = 2**26


@dataclasses.dataclass(frozen=True)
class LoadedSample:
    """The arrays of a sample, and the warnings to record about it."""

    value: Sequence[np.ndarray]
    warnings: Sequence[Fault] = ()


class WorkerShard(NamedTuple):
    """The part of a data set that one worker of a cluster reads."""

    worker: int = 0
    workers: int = 1


class SampleSource(Protocol):
    """What `guarded_batches` reads: samples of one shape, in an order set by the epoch number.

    A "draw" is a row of integers that describes one sample to load. Its first value is the sample's
    number, and the rest are the source's own, such as the seed of a random crop.

    Attributes:
        spec: The spec of each array of one sample, which may be nested.
        total: The number of distinct samples. An epoch may draw one of them several times.
        files: The files that it reads. A resume uses them to notice that the data has changed.
        faults: Faults that were found, and printed, before the pipeline was built.
        epoch: The number of the next pass. A resumed run sets it.
    """

    spec: tuple[Any, ...]
    total: int
    files: Sequence[str]
    faults: Sequence[Fault]
    epoch: int

    def __len__(self) -> int:
        """Returns the number of samples in a pass, if no more of them fail."""

    def draws(self, epoch: int) -> np.ndarray:
        """Returns the draws of a pass."""

    def have_failed(self, draws: np.ndarray) -> np.ndarray:
        """Returns a mask of the draws that failed before. They are tried again all the same."""

    def identify(self, number: int) -> SampleId:
        """Returns the identity of the sample with this number."""

    def census(self) -> Census:
        """Returns each sample with its labels, by which losses are judged for bias."""

    def sample(self, draw: np.ndarray) -> LoadedSample:
        """Loads one draw. Its arrays, unnested, are cast to `spec` afterwards. Thread-safe.

        Raises:
            FaultError: If the sample is bad. An `OSError` costs the sample too, unless there is an
                outage. Any other exception is taken for a bug in the source, and stops the run.
        """


def guarded_batches(
    source: SampleSource,
    size: int,
    *,
    fault_log: FaultLog | None = None,
    policy: FaultPolicy | None = None,
) -> tf.data.Dataset:
    """Returns `source` in batches. A sample that fails is recorded, and the next takes its place.

    `fault_log` and `policy` are as for `guarded_map`.
    """
    loader = BatchLoader(source, size, FaultRelay(policy, as_fault_log(fault_log)), WorkerShard())
    loader.relay.account.total = source.total
    loader.relay.outages.watch(source.files)
    options = tf.data.Options()
    # There is nothing to tune, and the autotuner can delay the end of a pass by a minute.
    options.autotune.enabled = False
    options.experimental_warm_start = False  # An unread iterator must not advance the epoch.
    batches = tf.data.Dataset.with_options(loader.as_dataset(), options)
    settings = {"loader": loader, "size": size, "relay": loader.relay}
    return labelled(batches, PipelineOp("loader", settings=settings))


class BatchLoader:
    """Loads the batches of a source. In a cluster, it loads one worker's part of each batch.

    Attributes:
        size: The number of samples in a full batch of this worker.
        length: The number of batches in a pass, if no more samples fail.
        spec: The spec of a batch.
    """

    def __init__(
        self, source: SampleSource, size: int, relay: FaultRelay, share: WorkerShard
    ) -> None:
        self.source, self.relay, self._share = source, relay, share
        self.size = -(-size // share.workers)
        self.length = -(-len(range(share.worker, len(source), share.workers)) // self.size)
        self._specs = tf.nest.flatten(source.spec)
        batched = [tf.TensorSpec([None, *each.shape], each.dtype) for each in self._specs]
        self.spec = tf.nest.pack_sequence_as(source.spec, batched)
        self._threads = min(max(os.cpu_count() or 1, 2), _MOST_THREADS)
        sizes = [spec.shape.num_elements() * spec.dtype.size for spec in self._specs]
        self._run_length = min(self.size, max(_MOST_RUN_BYTES // sum(sizes), 1))
        self._buffers = [Buffers(self._run_length * each, self._threads + 2) for each in sizes]

    def batches(self, count: Callable[[int], None] | None = None) -> Iterator[list[np.ndarray]]:
        """Yields each batch of the next pass, as a list of its sample numbers and its arrays.

        Args:
            count: Called with the number of samples that are lost. By default the account counts
                them at once.
        """
        count = count or self.relay.account.leave_out
        draws = self.source.draws(self.source.epoch)[self._share.worker :: self._share.workers]
        self.source.epoch += 1
        starts = np.flatnonzero(~self.source.have_failed(draws))[:: self._run_length]
        load, positions = self.relay.callback(self._load), itertools.count()
        held: list[list[np.ndarray]] = []
        for found, columns in read_ahead(
            load, np.split(draws, starts[1:]), threads=self._threads, depth=self._threads
        ):
            for (sample, faults), position in zip(found, positions, strict=False):
                if faults:
                    count(self.relay.record(faults, sample, position))
            held.append(columns)
            while sum(len(part[0]) for part in held) >= self.size:
                joined = _joined(held)
                yield [column[: self.size] for column in joined]
                rest = [column[self.size :] for column in joined]
                held = [rest] if len(rest[0]) else []
        if any(len(part[0]) for part in held):
            yield _joined(held)

    def identify(self, numbers: np.ndarray) -> list[SampleId]:
        """Returns the identities of the samples in a batch."""
        return list(map(self.source.identify, numbers.tolist()))

    def as_dataset(
        self,
        keys_of: Callable[[np.ndarray], np.ndarray] | None = None,
        count: Callable[[int], None] | None = None,
    ) -> tf.data.Dataset:
        """Returns `batches(count)` as a data set.

        With `keys_of`, which turns sample numbers into keys, each element is `(keys, batch)`.
        """

        def generate() -> Iterator[tuple[object, ...]]:
            batches = self.batches(count)
            while batch := self.relay.callback(next)(batches, None):
                if keys_of is None:  # Outside `fit_robust`, nobody else reports the good samples.
                    self.relay.account.clear(functools.partial(self.identify, batch[0]))
                arrays = tf.nest.pack_sequence_as(self.spec, batch[1:])
                yield arrays if keys_of is None else (keys_of(batch[0]), arrays)

        spec = self.spec if keys_of is None else (tf.TensorSpec([None], tf.int64), self.spec)
        # Given types and shapes, and not a signature, tf.data takes the arrays without a copy.
        return tf.compat.v1.data.Dataset.from_generator(
            generate,
            tf.nest.map_structure(lambda each: each.dtype, spec),
            tf.nest.map_structure(lambda each: each.shape, spec),
        )

    def _load(self, run: np.ndarray) -> tuple[list[tuple[SampleId, list[PendingFault]]], list]:
        found, numbers, values = [], [], []
        for draw in run:
            sample = self.source.identify(int(draw[0]))
            loaded = try_sample(self.source.sample, draw, sample, self.relay)
            if isinstance(loaded, PendingFault):
                if loaded.error is not None and not isinstance(loaded.error, OSError):
                    raise loaded.error  # A bug in the source, which must not be blamed on a file.
                found.append((sample, [loaded]))
            else:
                found.append((sample, [PendingFault(each) for each in loaded.warnings]))
                numbers.append(draw[0])
                values.append(loaded.value)
        columns = [np.array(numbers, np.int64)]
        for index, (spec, buffers) in enumerate(zip(self._specs, self._buffers, strict=True)):
            columns.append(buffers.empty((len(values), *spec.shape), spec.dtype.as_numpy_dtype))
            for row, value in enumerate(values):
                columns[-1][row] = value[index]
        return found, columns


def _joined(parts: list[list[np.ndarray]]) -> list[np.ndarray]:
    return parts[0] if len(parts) == 1 else list(map(np.concatenate, zip(*parts, strict=True)))
