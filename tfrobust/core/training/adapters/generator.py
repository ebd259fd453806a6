"""Batches from a generator, read in Python so that its errors can be caught."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from tfrobust.core.guards.causes import explained, is_bug, may_be_typo
from tfrobust.core.guards.file_at_fault import file_in_use
from tfrobust.core.training.adapters.adapter import Adapter
from tfrobust.core.training.batches import (
    Batch,
    as_tensors,
    common_spec,
    size_of,
    spec_of,
    with_batch_size,
)
from tfrobust.faults import Account, Fault, commonest_cause, counted


class GeneratorAdapter(Adapter):
    """The adapter for a generator or another iterator. Once it raises, the rest of it is lost."""

    why_read_again = "a generator cannot be moved on in any other way"

    def __init__(self, generator: Iterator[Any], account: Account) -> None:
        super().__init__(account)
        rest = self._guarded(generator)
        self._first = first_batches(rest)
        if not self._first:
            cause = (
                commonest_cause(account.accountant.faults)
                or "Pass a generator that is not used up."
            )
            account.accountant.stop("the generator gave no batch", cause)
        self.spec = spec_of_most(self._first)
        self._batches = itertools.chain(self._first, rest, self._ending())

    def read(self, number: int) -> Iterator[Batch]:
        return self._batches

    def example(self) -> Batch:
        return self._first[0]

    def identity(self) -> str:
        return str(self._first[0].digest())

    def _ending(self) -> Iterator[Batch]:
        """Counts the batch that raised, once the batches before it have been handed out."""
        if self.has_broken_off:
            self.account.leave_out(self._first[0].size, is_estimate=True)
        yield from ()

    def _guarded(self, generator: Iterator[Any]) -> Iterator[Batch]:
        samples = 0
        for number in itertools.count():
            try:
                data = as_tensors(next(generator))
            except StopIteration:
                return
            except Exception as error:
                if is_bug(error) or (may_be_typo(error) and not number):
                    raise
                message = (
                    f"after {counted(number, 'batch')} the generator raised, and what it had left "
                    f"to give is lost: {explained(error)}"
                )
                fault = Fault(
                    code="input_error", stage="read", path=file_in_use(error), message=message
                )
                self.account.accountant.record(fault)
                self.has_broken_off = True
                return
            if size := size_of(data):
                yield Batch(data, range(samples, samples + size))
                samples += size


def first_batches(batches: Iterator[Batch]) -> list[Batch]:
    """Reads two batches, as `Model.fit` does, and a third if they disagree in shape."""
    first = list(itertools.islice(batches, 2))
    if len({repr(with_batch_size(spec_of(batch.data), None)) for batch in first}) > 1:
        first += itertools.islice(batches, 1)
    return first


def spec_of_most(batches: list[Batch]) -> Any:
    """Returns the spec that two of the first batches share, or else one that all fit."""
    specs = [with_batch_size(spec_of(batch.data), None) for batch in batches]
    for one, other in itertools.combinations(specs, 2):
        if one == other:
            return one
    spec = specs[0]
    for other in specs[1:]:
        spec = common_spec(spec, other) or spec
    return spec
