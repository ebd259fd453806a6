"""The interface through which training, evaluation and prediction read any kind of input."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from tfrobust.core.guards.batch_loader import WorkerShard
from tfrobust.core.training.batches import Batch
from tfrobust.faults import Account, SampleId


class Adapter(abc.ABC):
    """Yields the batches of one input of `Model.fit`, without the samples that fail to load.

    A "pass" is one reading of the input from its start to its end.

    Attributes:
        spec: The nested spec of a batch.
        length: The number of batches in a pass, if it is known.
        batch_size: The size of a full batch, if it is known.
        account: Counts the samples that are left out, and holds their total.
        has_stable_ids: Whether a sample has the same identity in every pass. Otherwise it is known
            only by its position.
        why_read_again: Why a resume must read the earlier batches again, for a message.
        divided: Whether the batches hold only this worker's share.
        has_broken_off: Whether a generator has raised, and so ended early.
    """

    spec: Any
    length: int | None = None
    batch_size: int | None = None
    has_stable_ids = False
    why_read_again: str | None = None
    divided = False
    has_broken_off = False

    def __init__(self, account: Account) -> None:
        self.account = account

    @abc.abstractmethod
    def read(self, number: int) -> Iterator[Batch]:
        """Yields the batches of the pass with this number."""

    @abc.abstractmethod
    def example(self) -> Batch | None:
        """Returns any batch, without changing what later passes yield."""

    @abc.abstractmethod
    def identity(self) -> str:
        """Returns a text that is equal on workers that were given the same data."""

    def files(self) -> Sequence[str]:
        """Returns the files that the input lists."""
        return ()

    def locate(self, sample: SampleId, row: Batch) -> SampleId:
        """Adds the files to the identity of a `row` that failed a step. It may read it again."""
        return sample

    def files_of(self, sample: SampleId) -> Sequence[str]:
        """Returns a sample's files, with any whose names are computed as it is loaded."""
        return sample.files

    def fingerprint(self) -> str:
        """Returns a text that changes when the data does, but not when its folder is moved."""
        return str(self.length)

    def opened(
        self, *, seed: int | None, share: WorkerShard | None
    ) -> contextlib.AbstractContextManager[object]:
        """Returns a context manager, inside which the input may be read.

        Args:
            seed: If given, the same seed must give the same order again.
            share: The part of each batch that this worker needs. See `divided`.
        """
        return contextlib.nullcontext()

    def skip(self, number: int) -> bool:
        """Skips a whole pass without reading it, for a resume. Returns whether that worked."""
        return False

    def place_after(self, batch: Batch) -> Any:
        """Returns the position after `batch` as JSON values for `go_to`, or `None`."""
        return None

    def go_to(self, place: Any) -> bool | None:
        """Makes the next pass start at a position from `place_after`.

        Returns:
            Whether the batches will equal those of an uninterrupted run, or `None` if the input
                cannot jump there.
        """
        return None

    def begin_epoch(self) -> None:  # noqa: B027
        """Called before each epoch."""

    def end_epoch(self) -> None:  # noqa: B027
        """Called after each epoch."""

    def abandon_pass(self) -> None:  # noqa: B027
        """Called after a whole pass, where `Model.fit` makes an iterator that it never reads."""
