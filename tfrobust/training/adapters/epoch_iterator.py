"""Cuts an input into epochs, and finds its place again after a restart."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

from tfrobust.guards.batch_loader import Share
from tfrobust.liveness import watch
from tfrobust.training.adapters.adapter import Adapter
from tfrobust.training.batches import Batch
from tfrobust.training.distribute.cluster import Cluster


@dataclasses.dataclass
class _Epoch:
    """How far one epoch read, and whether it met the end of its pass."""

    batches: int = 0
    ended: bool = False


Mark = tuple[int, Any, Batch | None]


class EpochIterator:
    """The batches of each epoch, for this worker.

    Args:
        adapter: The input.
        steps: The most batches in an epoch. Without it, an epoch is one pass.
        is_training: Whether an epoch of `steps` batches goes on where the last one stopped.
    """

    def __init__(self, adapter: Adapter, *, steps: int | None, is_training: bool) -> None:
        self.adapter = adapter
        self.is_shared = False
        self._steps = steps
        self._is_training = is_training
        self._continues = is_training and steps is not None
        self._share: Share | None = None
        self._epochs: list[_Epoch] = []
        self._batches: Iterator[Batch] | None = None
        self._last: Batch | None = None
        self._first_digest: int | None = None
        self._replays = False
        self.passes = self._delivered = 0

    @property
    def length(self) -> int | None:
        """The number of batches that an epoch should have, where it is known."""
        return self._steps or self.adapter.length

    @contextlib.contextmanager
    def opened(self, cluster: Cluster, *, seed: int | None, divide: bool = True) -> Iterator[None]:
        """Opens the adapter. Workers that hold the same data `divide` it among them."""
        if cluster.size > 1:
            identities = set(cluster.gather_bytes(self.adapter.identity().encode()))
            self.is_shared = len(identities) == 1 and identities != {b""}
            if self.is_shared and divide:
                self.adapter.account.is_shared = True
                self._share = Share(cluster.index, cluster.size)
            elif len(identities) > 1 and cluster.is_chief:
                self.adapter.account.accountant.say_once(
                    "the workers hold different data, so each reads all its own"
                )
        self._replays = seed is not None
        with self.adapter.opened(seed=seed, share=self._share):
            try:
                yield
            finally:
                self._batches = None

    def begin_epoch(self) -> None:
        """Starts an epoch."""
        if not (self._is_training and self._epochs):
            self.adapter.end_epoch()  # As Keras does at the start of `fit` and of each `evaluate`.
        self.adapter.begin_epoch()
        self._epochs.append(_Epoch())
        if not self._continues:
            self._batches = None

    def end_epoch(self) -> None:
        """Ends an epoch."""
        if self._epochs[-1].ended and self._steps is None:
            self.adapter.abandon_pass()
        self.adapter.end_epoch()

    def next(self) -> Batch | None:
        """Returns the next batch, or `None` at the end of the epoch. A share may be empty."""
        epoch = self._epochs[-1]
        if epoch.ended or epoch.batches == self._steps:
            return None
        batch = None if self._batches is None else next(self._batches, None)
        if batch is None and epoch.batches == 0:
            self._batches = self.adapter.read(self.passes)
            self.passes, self._delivered = self.passes + 1, 0
            batch = next(self._batches, None)
        if batch is None:
            epoch.ended, self._batches = True, None
            if self._steps is not None and epoch.batches:
                self.adapter.account.accountant.say_once(
                    f"the data ran out after {epoch.batches:,} of {self._steps:,} steps, so the "
                    "epoch ends there. Add repeat() to a data set to fill every epoch."
                )
            return None
        epoch.batches += 1
        self._last, batch.start = batch, self._delivered
        self._delivered += batch.size
        if self._replays and self._first_digest is None:
            self._first_digest = batch.digest()
        if self._share is None or self.adapter.divided:
            return batch
        index, count = self._share
        return batch.take(
            range(-(-batch.size * index // count), -(-batch.size * (index + 1) // count))
        )

    def mark(self) -> Mark:
        """Returns a token of where it stands, which is cheap enough to take after every batch."""
        return len(self._epochs), self._epochs and copy.copy(self._epochs[-1]), self._last

    def position(self, mark: Mark | None = None) -> dict[str, Any]:
        """Returns what `replay` needs to come back to `mark`, or here. Any thread may call this."""
        count, latest, last = mark or self.mark()
        epochs = [*self._epochs[: count - 1], latest] if count else []
        return {
            "epochs": [[epoch.batches, epoch.ended] for epoch in epochs],
            "first_digest": self._first_digest,
            "digest": last and last.digest(),
        }

    def replay(self, position: dict[str, Any], *, within_epoch: bool) -> bool:
        """Reads up to a saved position. Returns whether the same batches were found.

        If the very first batch differs, reading the ended epochs would gain nothing.
        """
        epochs, first_digest = position["epochs"], position["first_digest"]
        was_skipped = differs = False
        for number, (batches, ended) in enumerate(epochs, 1):
            is_open = within_epoch and number == len(epochs)
            self.begin_epoch()
            was_skipped = not (is_open or self._continues) and self.adapter.skip(self.passes)
            if was_skipped:
                self.passes += 1
                self._first_digest = first_digest
            for _ in range(0 if was_skipped else batches + ended):
                if differs and not is_open:
                    break
                self.next()
                watch.beat()
                differs = self._first_digest != first_digest
            if not is_open:
                self._epochs[-1] = _Epoch(batches, ended)
                self.end_epoch()
        if was_skipped or position["digest"] is None:
            return True
        return not differs and self._last is not None and self._last.digest() == position["digest"]
