"""Saves the whole state of a run, and brings it back."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import keras

from tfrobust.faults import Accountant, UsageError, say
from tfrobust.liveness import watch
from tfrobust.storage import fingerprint_files
from tfrobust.training.adapters.epoch_iterator import EpochIterator
from tfrobust.training.checkpoint import archive, callback_state, description, values
from tfrobust.training.checkpoint.folder import CheckpointFolder
from tfrobust.training.distribute.cluster import Cluster
from tfrobust.training.progress import Progress
from tfrobust.training.step.train_step import TrainStep

FORMAT_VERSION = 2
_SECONDS_BETWEEN_SAVES = 60.0
_LARGEST_SHARE_OF_TIME = 0.02


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """The parts of a run whose state is saved."""

    model: keras.Model
    train_step: TrainStep
    batches: EpochIterator
    validation_batches: EpochIterator | None
    callbacks: callback_state.Callbacks


class Checkpointer:
    """The checkpoints of one run. The chief reads and writes them for the whole cluster.

    Attributes:
        seed: The seed of the shuffles that have none. It is the same after a restart.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        every: int | None,
        cluster: Cluster,
        accountant: Accountant,
    ) -> None:
        if every is not None and every < 1:
            raise UsageError(f"checkpoint_every is {every}. Give a number of steps, 1 or more.")
        self.seed = 0
        self._location = location
        self._every = every
        self._cluster = cluster
        self._accountant = accountant
        self._folder: CheckpointFolder | None = None
        self._saved: dict[str, Any] | None = None
        self._description: dict[str, Any] = {}
        self._fingerprint = ""
        self._last_step = 0
        self._next_time = time.monotonic() + _SECONDS_BETWEEN_SAVES

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Holds the folder, and reads its newest checkpoint."""
        with contextlib.ExitStack() as stack:
            data = b""
            if self._cluster.is_chief:
                opened = CheckpointFolder.opened(self._location, self._accountant.record)
                self._folder = stack.enter_context(opened)
                data = self._folder.read()
            if data := self._cluster.from_chief(data):
                self._saved = archive.from_bytes(data)
                if self._saved["version"] > FORMAT_VERSION:
                    raise UsageError(
                        f"The checkpoints in {self._location} are from a newer tfrobust. Upgrade."
                    )
            self.seed = self._saved["seed"] if self._saved else shared_seed(self._cluster)
            yield

    def check(self, run: Run, settings: Mapping[str, Any]) -> None:
        """Refuses a checkpoint of another model or configuration, before any callback acts."""
        self._description = description.describe(run.model, settings)
        self._fingerprint = run.batches.adapter.fingerprint()
        if self._saved is not None:
            saved = self._saved["description"]
            if changes := description.differences(saved, self._description):
                self._refuse(changes)
            self._description = saved

    def resume(self, run: Run) -> Progress | None:
        """Restores the checkpoint that was read, if any, and finds its place in the data."""
        if self._saved is None:
            return None
        saved, own = self._saved, self._saved["workers"][self._cluster.index]
        progress = Progress.from_dict(saved["progress"])
        run.train_step.prepare(own["traced_shapes"])
        self.restore_state(run)
        callback_state.replay_epochs(run.callbacks, progress.ended_epochs)
        self._accountant.set_state(own.get("accountant") or {"faults": saved["faults"]})
        self._last_step = progress.total_steps
        current = [self._fingerprint, fingerprint_files(own["bad_files"])]
        changed = any(flag for (flag,) in self._cluster.gather(current != own["fingerprints"]))
        position = own["position"]
        if changed:
            self._say(
                f"the data has changed, so epoch {progress.epoch + 1} starts from its beginning"
            )
            if progress.step:
                del position["epochs"][-1], progress.counts[-1]
            progress.step = 0
        step = f", after step {progress.step:,}" if progress.step else ""
        self._say(f"resuming from {self._location} at epoch {progress.epoch + 1}{step}")
        run.batches.passes = progress.first_epoch
        if not run.batches.replay(position, within_epoch=progress.step > 0) and not changed:
            self._accountant.say_once(
                "this input cannot be replayed: it gave other batches this time, so the run goes "
                "on, but not exactly as it would have. Seed whatever is random in it."
            )
        if run.validation_batches is not None and own["validation_position"]:
            run.validation_batches.replay(own["validation_position"], within_epoch=False)
        watch.saved(progress.total_steps)
        return progress

    def restore_state(self, run: Run) -> None:
        """Sets the variables and the callbacks as they were saved."""
        assert self._saved is not None
        model, variables = run.model, run.train_step.step.variables
        shared = self._saved["learned"]
        own = self._saved["workers"][self._cluster.index]["variables"]
        try:
            is_old = self._saved["version"] == 1
            stored = (
                values.from_version_1(model, variables, shared, own) if is_old else shared | own
            )
            if not values.assign(model, variables, stored):
                self._accountant.say_once(
                    "other layers are frozen than when the checkpoint was saved. Every weight is "
                    "restored, and the optimizer starts afresh on those that it did not train."
                )
        except description.Mismatch as mismatch:
            self._refuse(str(mismatch))
        callback_state.restore_states(run.callbacks, self._saved["callbacks"])

    def forget(self) -> None:
        """Frees the checkpoint that was read."""
        self._saved = None

    def is_due(self, total_steps: int) -> bool:
        """Returns whether enough steps, or enough time, have passed since the last save."""
        if self._every is None:
            return time.monotonic() >= self._next_time
        return total_steps // self._every > self._last_step // self._every

    def save(self, run: Run, progress: Progress) -> None:
        """Writes a checkpoint. Every worker must call this."""
        start = time.monotonic()
        with watch.patient():
            self._cluster.share_faults(self._accountant)
            shared, local = values.values_of(run.model, run.train_step.step.variables)
            faults = self._accountant.faults
            bad_files = [f.path for f in faults if f.path and f.stage != "checkpoint"]
            own = {
                "variables": local,
                "accountant": self._accountant.get_state(),
                "traced_shapes": run.train_step.step.programs.shapes(),
                "position": run.batches.position(),
                "validation_position": run.validation_batches and run.validation_batches.position(),
                "bad_files": bad_files,
                "fingerprints": [self._fingerprint, fingerprint_files(bad_files)],
            }
            others = self._cluster.gather_bytes(b"" if self._folder else archive.to_bytes(own))[1:]
            if self._folder is not None:
                state = {
                    "version": FORMAT_VERSION,
                    "description": self._description,
                    "seed": self.seed,
                    "progress": progress.to_dict(),
                    "callbacks": callback_state.states_of(run.callbacks),
                    "learned": shared,
                    "workers": [own, *map(archive.from_bytes, others)],
                }
                if self._folder.write(archive.to_bytes(state)):
                    watch.saved(progress.total_steps)
        now = time.monotonic()
        self._last_step = progress.total_steps
        self._next_time = now + max(_SECONDS_BETWEEN_SAVES, (now - start) / _LARGEST_SHARE_OF_TIME)

    def _refuse(self, changes: str) -> NoReturn:
        raise UsageError(
            f"The checkpoints in {self._location} are of another run: {changes}. "
            "Undo the change, or use a new checkpoint folder."
        ) from None

    def _say(self, message: str) -> None:
        if self._cluster.is_chief:
            say(message)


def shared_seed(cluster: Cluster) -> int:
    """Returns a new seed, the same on every worker."""
    return cluster.gather(1 + secrets.randbelow(2**31 - 2))[0][0]
