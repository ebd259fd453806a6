"""Cuts an input into epochs, and returns to the saved position after a restart."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

from tfrobust.core.guards import native_log
from tfrobust.core.guards.batch_loader import WorkerShard
from tfrobust.core.liveness import watch
from tfrobust.core.training.adapters.adapter import Adapter
from tfrobust.core.training.batches import Batch
from tfrobust.core.training.distribute.cluster import Cluster
from tfrobust.faults import say

_MANY_BATCHES = 100
_FIRST_NOTICE, _LATER_NOTICES = 1.0, 10.0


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
        self._share: WorkerShard | None = None
        self._epochs: list[_Epoch] = []
        self._batches: Iterator[Batch] | None = None
        self._last: Batch | None = None
        self._first_digest: int | None = None
        self._replays = False
        self._place: Any = None
        self.passes = self._delivered = self._dropped = 0
        self._given = self._dropped_before = 0  # The samples of this epoch, and earlier losses.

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
                self._share = WorkerShard(cluster.index, cluster.size)
            elif len(identities) > 1 and cluster.is_chief:
                self.adapter.account.accountant.say_once(
                    "the workers hold different data, so each reads all its own"
                )
        self._replays = seed is not None
        try:
            with native_log.filtered(), self.adapter.opened(seed=seed, share=self._share):
                if self._share and not self.adapter.divided:
                    self.adapter.account.is_a_copy = not cluster.is_chief
                yield
        finally:
            self._batches = None

    def begin_epoch(self) -> None:
        """Starts an epoch."""
        if not (self._is_training and self._epochs):
            self.adapter.end_epoch()  # As Keras does at the start of `fit` and of each `evaluate`.
        self.adapter.begin_epoch()
        self._epochs.append(_Epoch())
        self._given, self._dropped_before = 0, self.adapter.account.dropped
        if not self._continues:
            self._batches = None

    def end_epoch(self) -> None:
        """Ends an epoch."""
        self.adapter.account.warn_of_bias()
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
            self._batches = self._read(self.passes)
            self.passes, self._delivered = self.passes + 1, 0
            batch = next(self._batches, None)
        if batch is None:
            epoch.ended, self._batches = True, None
            if self._steps is not None and epoch.batches:
                self._end_early(epoch.batches, self._steps)
            return None
        epoch.batches += 1
        self._last, batch.start = batch, self._delivered
        self._delivered += batch.size
        self._given += batch.size
        if self._replays and self._first_digest is None:
            self._first_digest = batch.digest()
        if self._share is None or self.adapter.divided:
            return batch
        index, count = self._share
        return batch.take(
            range(-(-batch.size * index // count), -(-batch.size * (index + 1) // count))
        )

    def _read(self, number: int) -> Iterator[Batch]:
        batches = self.adapter.read(number)
        return (
            self._without_excluded(batches)
            if self.adapter.account.accountant.exclusion
            else batches
        )

    def _without_excluded(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        adapter, account = self.adapter, self.adapter.account
        for batch in batches:
            if not adapter.has_stable_ids and account.accountant.exclusion.has_positions(
                account.name
            ):
                account.accountant.say_once(
                    "exclude names samples by position, and in this input a position may hold "
                    "another sample each time. They are left out only once they fail again."
                )
            is_known = (adapter.has_stable_ids or sample.path for sample in batch.samples)
            rows = enumerate(zip(batch.samples, is_known, strict=True))
            kept = [
                row for row, (sample, known) in rows if not (known and account.excludes(sample))
            ]
            account.leave_out(batch.size - len(kept))
            if kept:
                yield batch if len(kept) == batch.size else batch.take(kept)

    def _end_early(self, batches: int, steps: int) -> None:
        """Handles data that ends before `steps`. If it raised, the missing steps count as lost."""
        account = self.adapter.account
        if not self.adapter.has_broken_off:
            account.accountant.say_once(
                f"the data ran out after {batches:,} of {steps:,} steps, so the "
                "epoch ends there. Add repeat() to a data set to fill every epoch."
            )
            return
        size = self.adapter.batch_size or -(-self._given // batches)
        known = self._given + account.dropped - self._dropped_before
        account.leave_out(max(steps * size - known, 0), is_estimate=True)

    def newly_dropped(self) -> int:
        """Returns how many samples the input has left out since this was last asked."""
        before, self._dropped = self._dropped, self.adapter.account.dropped
        return self._dropped - before

    def mark(self) -> Mark:
        """Returns the current position in a form that is cheap to take after every batch."""
        return len(self._epochs), self._epochs and copy.copy(self._epochs[-1]), self._last

    def position(self, mark: Mark | None = None) -> dict[str, Any]:
        """Returns the position at `mark`, or now, as JSON values for `replay`. Thread-safe."""
        count, latest, last = mark or self.mark()
        epochs = [*self._epochs[: count - 1], latest] if count else []
        return {
            "epochs": [[epoch.batches, epoch.ended] for epoch in epochs],
            "first_digest": self._first_digest,
            "digest": last and last.digest(),
            "place": self.adapter.place_after(last) if last else self._place,
        }

    def replay(self, position: dict[str, Any], *, within_epoch: bool) -> bool:
        """Goes to a saved position. Returns whether the batches there are the same as before."""
        place = position.get("place") if self._is_training else None  # Version 1 has none.
        if place is None or (is_exact := self.adapter.go_to(place)) is None:
            is_exact = self._read_up_to(position, within_epoch)
            self.newly_dropped()  # The saved counts hold them.
            return is_exact
        self._epochs = [_Epoch(*epoch) for epoch in position["epochs"]]
        self._first_digest, self._place = position["first_digest"], place
        self._batches = self._read(self.passes)
        self.passes += 1
        return is_exact

    def _read_up_to(self, position: dict[str, Any], within_epoch: bool) -> bool:
        """Reaches a position by skipping whole passes if it can, and reading the other batches.

        If the very first batch differs from the saved one, no exact resume is possible, and the
        finished epochs are not read.
        """
        epochs, first_digest = position["epochs"], position["first_digest"]
        progress = _Progress(sum(batches for batches, _ in epochs), self.adapter.why_read_again)
        was_skipped = differs = False
        for number, (batches, ended) in enumerate(epochs, 1):
            is_open = within_epoch and number == len(epochs)
            self.begin_epoch()
            is_a_pass = not self._continues or (
                self._batches is None and (ended or batches == self.adapter.length)
            )
            if was_skipped := is_a_pass and not is_open and self.adapter.skip(self.passes):
                self.passes += 1
                self._first_digest, progress.left = first_digest, progress.left - batches
            for _ in range(0 if was_skipped else batches + ended):
                if differs and not is_open:
                    break
                self.next()
                progress.advance()
                differs = self._first_digest != first_digest
            if not is_open:
                self._epochs[-1] = _Epoch(batches, ended)
                self.end_epoch()
        if was_skipped or position["digest"] is None:
            return True
        if self._last is None:  # Every pass was skipped, and the open epoch has not begun to read.
            return not epochs[-1][0]
        return not differs and self._last.digest() == position["digest"]


class _Progress:
    """Prints the progress of a resume that reads batches again, if it takes long."""

    def __init__(self, batches: int, reason: str | None) -> None:
        self.left = self._total = batches
        self._reason = reason
        self._due = time.monotonic() + _FIRST_NOTICE

    def advance(self) -> None:
        self.left -= 1
        watch.beat()
        is_long = self._reason and self.left >= _MANY_BATCHES
        if is_long or (self.left > 0 and time.monotonic() >= self._due):
            reason = f". They cannot be skipped, since {self._reason}" if self._reason else ""
            done = f"{self._total - self.left:,} of {self._total:,}"
            say(f"reading the batches that were trained on, to resume exactly: {done}{reason}")
            self._reason, self._due = None, time.monotonic() + _LATER_NOTICES
