"""Batches from a `PyDataset`, which is indexed directly so that its errors can be caught."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import random
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.core.guards.batch_loader import WorkerShard
from tfrobust.core.guards.causes import explained, is_bug
from tfrobust.core.guards.fault_relay import FaultRelay, PendingFault
from tfrobust.core.guards.file_at_fault import file_in_use, with_problem
from tfrobust.core.guards.load_in_threads import read_ahead
from tfrobust.core.liveness import watch
from tfrobust.core.training.adapters.adapter import Adapter
from tfrobust.core.training.adapters.census import census_of_attributes
from tfrobust.core.training.adapters.generator import first_batches, spec_of_most
from tfrobust.core.training.adapters.single_rows import (
    files_shown,
    is_flow,
    read_singly,
    row_readers,
    shapes_of,
)
from tfrobust.core.training.batches import Batch, as_tensors, size_of
from tfrobust.core.training.step.diagnosis import holds_non_finite
from tfrobust.faults import Account, Fault, SampleId, UsageError, commonest_cause

_FIRST_BATCHES_TRIED = 100
_LONGEST_TURN = 10.0


@dataclasses.dataclass(frozen=True)
class Loaded:
    """A loaded batch, without its bad samples.

    Attributes:
        data: Its tensors, or `None` if no sample is left.
        faults: The fault of each bad row. The key `None` stands for the whole batch.
        numbers: For a Keras image flow, the index in the flow of each row, bad rows included.
    """

    data: Any
    faults: dict[int | None, PendingFault] = dataclasses.field(default_factory=dict)
    numbers: np.ndarray | None = None


class PythonBatches(Adapter):
    """The base of the adapters whose batches are loaded by Python code."""

    why_read_again = "Python code may keep state"

    def __init__(self, account: Account, files: Sequence[str]) -> None:
        super().__init__(account)
        self._relay, self._files = FaultRelay(), files
        self._bad: set[SampleId] = set()
        self._starts: list[tuple[int, int]] = []  # The first position and index of each batch.

    def opened(
        self, *, seed: int | None, share: WorkerShard | None
    ) -> AbstractContextManager[None]:
        return self._relay.reporting_to(self.account, self._files)

    def example(self) -> Batch:
        return self._first[0]

    def files(self) -> Sequence[str]:
        return self._files

    def identity(self) -> str:
        return f"{self.length} {self._first[0].digest()}"

    def _identify(self, numbers: Any) -> list[SampleId]:
        raise NotImplementedError

    def _measure(self, loads: Iterator[Loaded]) -> list[Loaded]:
        """Learns the spec from the first batches, and returns the batches that it loaded."""
        tried: list[Loaded] = []

        def usable() -> Iterator[Batch]:
            for loaded in itertools.islice(loads, _FIRST_BATCHES_TRIED):
                tried.append(loaded)
                if loaded.data is not None:
                    yield Batch(loaded.data, range(size_of(loaded.data)))
                elif all(each.data is None for each in tried):
                    found = [pending for each in tried for pending in each.faults.values()]
                    # All its batches count as all its samples, however few they are.
                    self._relay.raise_if_bug(found, are_all=len(tried) == self.length)

        with self.opened(seed=None, share=None):
            self._first = first_batches(usable())
            if not self._first:
                list(self._accepted(enumerate(tried)))
                cause = commonest_cause(self.account.accountant.faults)
                self.account.accountant.stop("no batch could be loaded", cause)
        self.spec = spec_of_most(self._first)
        return tried

    def _accepted(self, loads: Iterable[tuple[int, Loaded]]) -> Iterator[Batch]:
        """Records the faults of each `(index, batch)` of a pass, and yields the good rows."""
        batches, bad = self.account.beside("batches", self.length), set()
        start = size = 0
        self._starts = []
        for position, (index, loaded) in enumerate(loads):
            watch.beat()
            self._starts.append((start, index))
            if whole := loaded.faults.get(None):
                # Its size is unknown, so that of the previous batch is used.
                lost = dataclasses.replace(
                    whole, together=size or self.batch_size or 1, is_estimate=True
                )
                self._relay.enter([lost], SampleId(), start)
                batches.count(SampleId(None, index), whole.fault, position)
                start += lost.together
                continue
            batches.clear([SampleId(None, index)].copy)
            size = len(loaded.faults) + (0 if loaded.data is None else size_of(loaded.data))
            numbers = (
                loaded.numbers
                if loaded.numbers is not None and len(loaded.numbers) == size
                else None
            )
            for row, pending in loaded.faults.items():
                assert row is not None
                sample = pending.sample or SampleId(None, start + row)
                sample = sample if numbers is None else self._identify(numbers[[row]])[0]
                bad.add(sample)
                self._relay.enter(
                    [dataclasses.replace(pending, sample=sample)], sample, start + row
                )
            kept = np.delete(np.arange(size), np.array(list(loaded.faults), int))
            if len(kept) and numbers is not None:
                yield Batch(loaded.data, numbers[kept], self._identify)
            elif len(kept):
                yield Batch(loaded.data, start + kept)
            start += size
        # The training loop knows only positions, so report the files that are good again here.
        self.account.clear((self._bad - bad).copy)
        self._bad = bad


class PyDatasetAdapter(PythonBatches):
    """A `PyDataset`. A batch that raises is read again one sample at a time, if it allows that."""

    def __init__(self, dataset: keras.utils.PyDataset, account: Account, *, shuffle: bool) -> None:
        super().__init__(account, files_shown(dataset))
        self._dataset, self._shuffle = dataset, shuffle
        self._turn = threading.Lock()
        self._has_excluded = any(account.excludes(SampleId(path)) for path in self._files)
        self._usual: Any = None
        account.census = functools.partial(census_of_attributes, dataset)
        self.length = dataset.num_batches
        if self.length == 0:
            raise UsageError("The PyDataset has no batches. Check that it finds its files.")
        if is_flow(dataset):
            self.has_stable_ids, account.total = True, dataset.n
        self._measure(map(self._load, range(self.length or 2**62)))
        self._epochs_ended = 0

    def read(self, number: int) -> Iterator[Batch]:
        indices: Sequence[int] = range(self.length or 2**62)
        if self._shuffle and self.length:
            indices = list(indices)
            random.Random(self._epochs_ended).shuffle(indices)  # The order of `Model.fit`.
        workers, depth = self._dataset.workers, self._dataset.max_queue_size
        loads: Iterator[Loaded] = map(self._load_in_turn, indices)
        if workers > 1:
            loads = read_ahead(
                self._relay.callback(self._load), indices, threads=workers, depth=depth
            )
        return self._accepted(zip(indices, loads, strict=True))

    def locate(self, sample: SampleId, row: Batch) -> SampleId:
        """Reads the sample again alone to learn its files, and names them if the values match."""
        if self.has_stable_ids or sample.item is None or not self._files:
            return sample
        if not self._turn.acquire(timeout=_LONGEST_TURN):
            return sample
        states, files = (random.getstate(), np.random.get_state()), list[str]()
        try:
            start, index = max(each for each in self._starts if each[0] <= sample.item)
            read = row_readers(self._dataset, index)[sample.item - start][1]
            again = Batch(read(files), range(1))
        except Exception:  # It cannot be read alone, so only its position is known.
            return sample
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            self._turn.release()
        is_same = again.digests([0]) == row.digests([0]) or (
            holds_non_finite(again.data) and holds_non_finite(row.data)
        )
        first, *related = dict.fromkeys(files or [""])
        return SampleId(first, None, (*related,)) if is_same and first else sample

    def begin_epoch(self) -> None:
        self._dataset.on_epoch_begin()

    def end_epoch(self) -> None:
        self._dataset.on_epoch_end()
        self._epochs_ended += 1

    def _identify(self, numbers: Any) -> list[SampleId]:
        return samples_of_flows([self._dataset], np.asarray(numbers)[:, None])

    def _load_in_turn(self, index: int) -> Loaded:
        with self._turn:  # `locate` must not draw from the random numbers of a batch.
            return self._load(index)

    def _load(self, index: int) -> Loaded:
        dataset, faults = self._dataset, dict[int | None, PendingFault]()
        seen = getattr(dataset, "total_batches_seen", None) if is_flow(dataset) else None

        def read() -> Any:
            if seen is not None and dataset.workers <= 1:
                dataset.total_batches_seen = seen  # It seeds this batch, also after an outage.
            return dataset[index]

        def attempt() -> tuple[Any, Exception | None]:
            try:
                return as_tensors(self._relay.outages.read(read, remember=seen is None)), None
            except Exception as error:
                if is_bug(error):
                    raise
                return None, error

        data, failure, rows = None, None, list[Any]()
        if self._has_excluded and seen is None:  # Only reading a sample shows which files it has.
            rows, faults = read_singly(dataset, index, self._usual, self.account.excludes)
        if faults:
            return Loaded(_stacked(rows), faults)
        data, failure = attempt()
        if failure is None:
            self._usual = shapes_of(data)
        else:
            which = f"batch {index} of the PyDataset"
            rows, faults = read_singly(dataset, index, self._usual, self.account.excludes)
            # Where no sample fails alone, the error may have passed.
            data = _stacked(rows) if faults else attempt()[0]
            if data is None and (rows or not faults):
                return Loaded(None, {None: lost_batch(which, failure)})
            if not faults:
                message = f"{which} failed once, and was read again: {explained(failure)}"
                warning = Fault(
                    code="input_error", severity="warning", stage="batch", message=message
                )
                self.account.accountant.record(warning)
        if seen is None:
            return Loaded(data, faults)
        size = dataset.batch_size
        return Loaded(data, faults, dataset.index_array[index * size : (index + 1) * size].copy())


def lost_batch(which: str, error: Exception) -> PendingFault:
    """Returns the fault of a batch that is lost whole."""
    path = file_in_use(error)
    message = f"{which} is lost: {with_problem(path, explained(error))}"
    fault = Fault(code="input_error", stage="batch", path=path, message=message)
    return PendingFault(fault, error=error)


def samples_of_flows(flows: Sequence[Any], numbers: Any) -> list[SampleId]:
    """Returns the identity of each row of `numbers`, which has a column for each Keras flow."""
    listed = [
        (place, flow.filepaths) for place, flow in enumerate(flows) if hasattr(flow, "filepaths")
    ]
    samples = []
    for row in np.asarray(numbers).tolist():
        first, *related = [str(paths[row[place]]) for place, paths in listed] or [""]
        samples.append(SampleId(first, None, (*related,)) if first else SampleId(None, row[0]))
    return samples


def _stacked(rows: list[Any]) -> Any:
    """Returns batches of one sample as one batch, or `None` if they do not fit together."""
    try:
        return tf.nest.map_structure(_joined, *rows) if rows else None
    except (ValueError, TypeError, tf.errors.InvalidArgumentError):
        return None


def _joined(*parts: Any) -> Any:
    return None if parts[0] is None else tf.concat(parts, 0)
