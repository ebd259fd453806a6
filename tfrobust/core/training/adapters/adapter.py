"""What the loops need from any kind of input."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from tfrobust.core.guards.batch_loader import WorkerShard
from tfrobust.core.training.batches import Batch
from tfrobust.faults import Account, SampleId


class Adapter(abc.ABC):
    """Batches from one of the inputs that `Model.fit` takes, without those that fail to load.

    Attributes:
        spec: The nested spec of a batch.
        length: The number of batches in a pass, where it is known.
        batch_size: The size of a full batch, where it is known.
        account: Where it reports the samples that it leaves out, and how many there are in all.
        has_stable_ids: Whether a sample has the same identity in every pass, and not only a place.
        why_read_again: Why a resume has to read the batches that were trained on, if it has to.
        divided: Whether the batches hold only this worker's share.
        has_broken_off: Whether a source has raised, and so ended before its time.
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
        """Returns any batch, without disturbing the passes."""

    @abc.abstractmethod
    def identity(self) -> str:
        """Returns a text that is equal on workers that were given the same data."""

    def files(self) -> Sequence[str]:
        """Returns the files that the input lists."""
        return ()

    def locate(self, sample: SampleId, row: Batch) -> SampleId:
        """Returns the fullest name of a `row` that has failed a step. This may take a read."""
        return sample

    def fingerprint(self) -> str:
        """Returns a text that changes when the data does, and survives a move of its folder."""
        return str(self.length)

    def opened(
        self, *, seed: int | None, share: WorkerShard | None
    ) -> contextlib.AbstractContextManager[object]:
        """Returns the block in which the source may be read.

        Args:
            seed: If given, the order must be one that this seed gives again.
            share: The part of each batch that this worker needs. See `divided`.
        """
        return contextlib.nullcontext()

    def skip(self, number: int) -> bool:
        """Leaves the source as a whole pass would, if that can be done without reading it."""
        return False

    def place_after(self, batch: Batch) -> Any:
        """Returns what `go_to` needs to go on after a batch, as JSON values, or `None`."""
        return None

    def go_to(self, place: Any) -> bool | None:
        """Has the next pass start at a place. Returns whether its batches are as they would be.

        `None` says that it cannot be done.
        """
        return None

    def begin_epoch(self) -> None:  # noqa: B027
        """Called before each epoch."""

    def end_epoch(self) -> None:  # noqa: B027
        """Called after each epoch."""

    def abandon_pass(self) -> None:  # noqa: B027
        """Called where `Model.fit` starts a pass that it never reads, after a whole one."""
