"""Batches from a `PyDataset` or a generator, read in Python so that their errors can be caught."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras

from tfrobust.faults import Account, Fault, SampleId, UsageError, commonest_cause
from tfrobust.guards.blame import file_in_use
from tfrobust.guards.causes import cause_of, is_bug
from tfrobust.guards.read_ahead import read_ahead
from tfrobust.liveness import watch
from tfrobust.training.adapters.adapter import Adapter
from tfrobust.training.batches import (
    Batch,
    as_tensors,
    common_spec,
    size_of,
    spec_of,
    with_batch_size,
)

_FIRST_BATCHES_TRIED = 100


class PyDatasetAdapter(Adapter):
    """A `PyDataset`, indexed directly: a batch that raises costs itself alone."""

    def __init__(self, dataset: keras.utils.PyDataset, account: Account, *, shuffle: bool) -> None:
        super().__init__(account)
        self._dataset = dataset
        self._shuffle = shuffle
        self.length = dataset.num_batches
        if self.length == 0:
            raise UsageError("The PyDataset has no batches. Check that it finds its files.")
        tried = range(min(self.length or _FIRST_BATCHES_TRIED, _FIRST_BATCHES_TRIED))
        self._first = _first_batches(self._accepted(enumerate(map(self._load, tried)), tried))
        if not self._first:
            cause = commonest_cause(account.accountant.faults)
            account.accountant.stop("no batch of the PyDataset could be loaded", cause)
        self.spec = _spec_of_most(self._first)
        self._epochs_ended = 0

    def read(self, number: int) -> Iterator[Batch]:
        indices: Sequence[int] = range(self.length or 2**62)
        if self._shuffle and self.length:
            indices = list(indices)
            random.Random(self._epochs_ended).shuffle(indices)  # The order of `Model.fit`.
        return self._accepted(enumerate(self._loaded(indices)), indices)

    def example(self) -> Batch:
        return self._first[0]

    def identity(self) -> str:
        return f"{self.length} {self._first[0].digest()}"

    def begin_epoch(self) -> None:
        self._dataset.on_epoch_begin()

    def end_epoch(self) -> None:
        self._dataset.on_epoch_end()
        self._epochs_ended += 1

    def _loaded(self, indices: Iterable[int]) -> Iterator[Any]:
        """Yields each batch or its fault, loading ahead in threads if the data set asks for it."""
        workers, depth = self._dataset.workers, self._dataset.max_queue_size
        if workers <= 1:
            return map(self._load, indices)
        return read_ahead(self._load, indices, threads=workers, depth=depth)

    def _load(self, index: int) -> Any:
        try:
            return as_tensors(self._dataset[index])
        except Exception as error:
            if is_bug(error):
                raise
            message = f"batch {index} of the PyDataset is lost: {cause_of(error)}"
            return Fault(
                code="input_error", stage="batch", path=file_in_use(error), message=message
            )

    def _accepted(
        self, loaded: Iterable[tuple[int, Any]], indices: Sequence[int]
    ) -> Iterator[Batch]:
        batches = self.account.beside("batches", self.length)
        samples = size = 0
        for position, data in loaded:
            index = SampleId(None, indices[position])
            if isinstance(data, Fault):
                # Its size is not known, so it is taken to be like its neighbour.
                self.account.lose(data, size)
                samples += size
                watch.beat()
                batches.count(index, data, position)
            elif size := size_of(data):
                batches.clear([index].copy)
                yield Batch(data, range(samples, samples + size))
                samples += size


class GeneratorAdapter(Adapter):
    """A generator. Once it has raised it cannot go on, and the log says so."""

    def __init__(self, generator: Iterator[Any], account: Account) -> None:
        super().__init__(account)
        rest = self._guarded(generator)
        self._first = _first_batches(rest)
        if not self._first:
            cause = (
                commonest_cause(account.accountant.faults)
                or "Pass a generator that is not used up."
            )
            account.accountant.stop("the generator gave no batch", cause)
        self.spec = _spec_of_most(self._first)
        self._batches = itertools.chain(self._first, rest)

    def read(self, number: int) -> Iterator[Batch]:
        return self._batches

    def example(self) -> Batch:
        return self._first[0]

    def identity(self) -> str:
        return str(self._first[0].digest())

    def _guarded(self, generator: Iterator[Any]) -> Iterator[Batch]:
        samples = 0
        for number in itertools.count():
            try:
                data = as_tensors(next(generator))
            except StopIteration:
                return
            except Exception as error:
                if is_bug(error):
                    raise
                message = (
                    f"after {number:,} batches the generator raised, and what it had left to give "
                    f"is lost: {cause_of(error)}"
                )
                fault = Fault(
                    code="input_error", stage="read", path=file_in_use(error), message=message
                )
                self.account.accountant.record(fault)
                return
            if size := size_of(data):
                yield Batch(data, range(samples, samples + size))
                samples += size


def _first_batches(batches: Iterator[Batch]) -> list[Batch]:
    """Reads two batches, as `Model.fit` does, and a third if they disagree in shape."""
    first = list(itertools.islice(batches, 2))
    if len({repr(with_batch_size(spec_of(batch.data), None)) for batch in first}) > 1:
        first += itertools.islice(batches, 1)
    return first


def _spec_of_most(batches: list[Batch]) -> Any:
    """Returns the spec that two of the first batches share, or else one that all fit."""
    specs = [with_batch_size(spec_of(batch.data), None) for batch in batches]
    for one, other in itertools.combinations(specs, 2):
        if one == other:
            return one
    spec = specs[0]
    for other in specs[1:]:
        spec = common_spec(spec, other) or spec
    return spec
