"""Decides when a run is saved, and whether a saved one is this run."""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import keras

from tfrobust.core.liveness import watch
from tfrobust.core.storage import fingerprint_files, is_remote
from tfrobust.core.training.checkpoint import callback_state, description, values, zip_file
from tfrobust.core.training.checkpoint.data_record import DataRecord, Stored
from tfrobust.core.training.checkpoint.fit_calls import FitCall
from tfrobust.core.training.checkpoint.folder import CheckpointFolder
from tfrobust.core.training.checkpoint.moved_data import moved
from tfrobust.core.training.checkpoint.resumed_rates import choice_of_rates
from tfrobust.core.training.checkpoint.state import RunState, State
from tfrobust.core.training.distribute.cluster import Cluster
from tfrobust.core.training.progress import Progress
from tfrobust.faults import Accountant, UsageError, say

FORMAT_VERSION = 2
_SECONDS_BETWEEN_SAVES = 60.0
_LARGEST_SHARE_OF_TIME = 0.02


class Checkpointer:
    """The checkpoints of one run. The chief reads and writes them for the whole cluster.

    Attributes:
        seed: The seed of the shuffles that have none. It is the same after a restart.
        has_saved: Whether the run has a checkpoint.
        healthy: A state from before the trouble that the resumed run was in, if it was in any.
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
        self.has_saved = False
        self.healthy: State | None = None
        self._location, self._every = location, every
        self._cluster, self._accountant = cluster, accountant
        self._folder: CheckpointFolder | None = None
        self._saved: State | None = None
        self._run: RunState | None = None
        self._first_step = self._last_step = 0
        self._next_time = time.monotonic() + _SECONDS_BETWEEN_SAVES

    @contextlib.contextmanager
    def opened(
        self,
        model: keras.Model,
        settings: Mapping[str, Any],
        splits: Mapping[str, Sequence[Any]],
        epochs: int,
    ) -> Iterator[None]:
        """Holds the folder, reads its newest checkpoint, and refuses one of another run."""
        location = os.fspath(self._location)
        location = location if is_remote(location) else os.path.abspath(location)
        self._data = DataRecord(splits)
        if len(set(self._cluster.gather_bytes(self._data.digest()))) > 1:
            self._data = DataRecord({})  # One more file can change the share of every worker.
        described = description.describe(model, settings)
        stage = FitCall.of(model, location, described, self._data)
        self._description = {**described, "the length of the stages before": stage.steps_before}
        with contextlib.ExitStack() as stack:
            data = b""
            if self._cluster.is_chief:
                opened = CheckpointFolder.opened(self._location, stage.number, self._accountant)
                self._folder = stack.enter_context(opened)
                data = self._folder.read()
            if data := self._cluster.from_chief(data):
                self._accept(zip_file.from_bytes(data), model, stage, epochs)
            self.seed = self._saved["seed"] if self._saved else shared_seed(self._cluster)
            del data
            try:
                yield
                stage.steps = self._run.progress.total_steps if self._run else None
            finally:
                if self._run is not None:
                    stage.leave(model, self._description, self._stored_data())

    def resume(self, run: RunState) -> None:
        """Restores the checkpoint that was read, if any, and finds its place in the data."""
        adapter = run.batches.adapter
        self._fingerprint, self._first_file = (
            adapter.fingerprint(),
            min(adapter.files(), default=None),
        )
        if self._saved is None:
            self._run = run
            return
        saved, own = self._saved, self._saved["own"]
        run.progress = progress = Progress.from_dict(saved["progress"])
        run.rate.set(own.get("rate_factor", 1.0))
        run.trainer.train_step.set_state(own)
        self.restore_state(run)
        self._run = run
        callback_state.replay_epochs(run.callbacks, progress.ended_epochs)
        faults = own.get("faults") or {"accountant": {"faults": saved["faults"]}}
        move = own.get("first_file"), self._first_file
        run.set_faults(moved(faults, *move))
        self.healthy = own.get("healthy")
        self._first_step = self._last_step = progress.total_steps
        # Checkpoints of versions 1 and 2 hold only the first part of a fingerprint of arrays.
        parts = self._fingerprint.split("+")[: own["fingerprints"][0].count("+") + 1]
        current = ["+".join(parts), fingerprint_files(moved(own["bad_files"], *move))]
        changed = self._cluster.any(current != own["fingerprints"])
        if changed or saved.get("has_diverged"):
            self._accountant.start_over(samples=changed)
        if changed and self._has_ended:
            self._say("the data has changed, but the run has ended. More epochs would train on it")
        elif changed:
            self._say(
                f"the data has changed, so epoch {progress.epoch + 1} starts from its beginning"
            )
        if changed:
            if progress.is_within_epoch:
                del own["position"]["epochs"][-1], progress.counts[-1]
            progress.step = 0
        step = f", after step {progress.step:,}" if progress.step else ""
        self._say(f"resuming from {self._location} at epoch {progress.epoch + 1}{step}")
        run.batches.passes = progress.first_epoch
        is_exact = run.batches.replay(own["position"], within_epoch=progress.is_within_epoch)
        if not (is_exact or changed):
            self._accountant.say_once(
                "this input cannot be replayed: it gave other batches this time, so the run goes "
                "on, but not exactly as it would have. Seed whatever is random in it."
            )
        if run.evaluator is not None and own["validation_position"]:
            run.evaluator.batches.replay(own["validation_position"], within_epoch=False)
        watch.saved(progress.total_steps)

    def restore_state(self, run: RunState) -> None:
        """Sets the variables and the callbacks as they were saved."""
        saved = self._saved
        assert saved is not None
        try:
            if isinstance(saved["learned"], list):
                lists, variables = (
                    (saved["learned"], saved["own"]["variables"]),
                    run.trainer.train_step.variables,
                )
                saved["learned"] = values.from_version_1(run.model, variables, *lists)
                saved["own"]["variables"] = {}
            if not run.assign(saved):
                self._accountant.say_once(
                    "other layers are frozen than when the checkpoint was saved. Every weight is "
                    "restored, and the optimizer starts afresh on those that it did not train."
                )
        except description.Mismatch as mismatch:
            self._refuse(str(mismatch))
        rates = self._choose_rates(stored := run.rate.rates())
        run.rate.set(run.rate.value, rates)
        if rates != stored and self._cluster.is_chief:
            shown = [", ".join(f"{rate:.3g}" for rate in each) for each in (rates, stored)]
            self._accountant.say_once(
                f"going on at the learning rate {shown[0]}, in place of the checkpoint's {shown[1]}"
            )
        callback_state.restore_states(run.callbacks, saved["callbacks"])

    def forget(self) -> None:
        """Frees the checkpoint that was read."""
        self._saved = None

    def is_due(self, total_steps: int) -> bool:
        """Returns whether enough steps, or enough time, have passed since the last save."""
        if self._every is None:
            return time.monotonic() >= self._next_time
        return total_steps // self._every > self._last_step // self._every

    def save(
        self,
        run: RunState,
        state: State,
        *,
        healthy: State | None = None,
        has_diverged: bool = False,
    ) -> None:
        """Writes `state` with the run's faults. Every worker must call this.

        Args:
            healthy: What a resumed run goes back to if it diverges.
            has_diverged: Whether the run has stopped for that, so that its rate may be changed.
        """
        start = time.monotonic()
        with watch.may_be_slow():
            self._cluster.share_faults(self._accountant)
            bad_files = [
                f.path for f in self._accountant.faults if f.path and f.stage != "checkpoint"
            ]
            if run.progress.total_steps > self._first_step and not run.progress.is_within_epoch:
                self._data.settle()
            own = {
                **state["own"],
                "faults": run.faults(),
                "healthy": healthy,
                "first_file": self._first_file,
                "bad_files": bad_files,
                "fingerprints": [self._fingerprint, fingerprint_files(bad_files)],
            }
            others = self._cluster.gather_bytes(b"" if self._folder else zip_file.to_bytes(own))[1:]
            if self._folder is not None:
                stored = {
                    "version": FORMAT_VERSION,
                    "description": self._description,
                    "data": self._stored_data(),
                    "seed": self.seed,
                    "has_diverged": has_diverged,
                    **{part: state[part] for part in ("progress", "callbacks", "learned")},
                    "workers": [own, *map(zip_file.from_bytes, others)],
                }
                self._folder.write(stored, lambda: watch.saved(state["progress"]["total_steps"]))
        now = time.monotonic()
        self.has_saved, self._last_step = True, run.progress.total_steps
        self._next_time = now + max(_SECONDS_BETWEEN_SAVES, (now - start) / _LARGEST_SHARE_OF_TIME)

    def _accept(self, saved: State, model: keras.Model, stage: FitCall, epochs: int) -> None:
        if saved["version"] > FORMAT_VERSION:
            raise UsageError(
                f"The checkpoints in {self._location} are from a newer tfrobust. Upgrade."
            )
        then, now = saved["description"], self._description
        changes = description.differences(then, now, rates=not saved.get("has_diverged"))
        self._has_ended = Progress.from_dict(saved["progress"]).has_ended(epochs)
        changes = changes or self._data.difference(saved.get("data"), has_ended=self._has_ended)
        if changes := self._cluster.from_chief(changes.encode()).decode():
            self._refuse(changes)
        self._choose_rates = choice_of_rates(model, stage, then, now)
        self._description, self.has_saved = description.carried_over(then, now), True
        self._saved = {**saved, "own": saved["workers"][self._cluster.index]}

    def _stored_data(self) -> Stored:
        errors = sum(fault.severity == "error" for fault in self._accountant.faults)
        return self._data.stored(bad_samples=errors)

    def _refuse(self, changes: str) -> NoReturn:
        raise UsageError(
            f"The checkpoints in {self._location} are of another run: {changes}. "
            "To resume that run, undo the change. To begin another, use a new checkpoint folder."
        ) from None

    def _say(self, message: str) -> None:
        if self._cluster.is_chief:
            say(message)


def shared_seed(cluster: Cluster) -> int:
    """Returns a new seed, the same on every worker."""
    return cluster.gather(1 + secrets.randbelow(2**31 - 2))[0][0]
