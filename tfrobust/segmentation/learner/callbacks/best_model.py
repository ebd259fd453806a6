"""Decides which epochs are validated, and keeps the best weights."""

from __future__ import annotations

import math
from typing import Any

import keras
import numpy as np

from tfrobust.core.training import StatefulCallback
from tfrobust.segmentation.learner.callbacks.run_clock import RunClock
from tfrobust.segmentation.learner.data import Data
from tfrobust.segmentation.learner.run_folder import MODEL, RunFolder
from tfrobust.segmentation.learner.scoring import Scores, TiledScoring
from tfrobust.segmentation.predict.keras_file import save_model

_SHARE_OF_TIME = 0.06
_STEPS_MEASURED = 32
_PREDICTION_SPEED = 3  # How many pixels are predicted in the time that one is trained on.


class BestModel(StatefulCallback):
    """Writes the best model so far. As a `validation_freq`, it holds the epochs to validate.

    Attributes:
        latest: The scores of the epoch that is ending, if it was validated.
        best: The scores of the best epoch, if this process computed them.
        best_epoch: That epoch. Without validation data it is the last.
        best_weights: Its weights.
        encoder_seconds: What a test image costs beyond a validation image, whose features are kept.

    Args:
        scoring: What scores the validation data, if there is any.
        every: The epochs between validations. With `None`, they take a small share of the time.
        network: The part of `model` whose weights change.
        pixels: How many pixels a training sample has, if that is known.
    """

    state_key = "Validation"
    tolerates_lag = True

    def __init__(
        self,
        *,
        model: keras.Model,
        network: keras.Model,
        scoring: TiledScoring | None,
        data: Data,
        clock: RunClock,
        every: int | None,
        pixels: int | None,
        folder: RunFolder | None,
    ) -> None:
        super().__init__()
        self.latest: Scores | None = None
        self.best: Scores | None = None
        self.best_epoch: int | None = None
        self.encoder_seconds = 0.0
        self.best_weights: list[np.ndarray] = []
        self._kept, self._network = model, network
        self._scoring = scoring
        self._data = data
        self._clock = clock
        self._every = every
        self._pixels = pixels
        self._folder = folder
        self._best_score = -1.0
        self._last_time = self._cost = self._start = 0.0

    def __contains__(self, epochs_done: Any) -> bool:
        self._start = self._clock.read_clock()
        self._keep_time(self._cost or self._estimated_cost())
        is_last = self.model.stop_training or epochs_done == self._clock.epochs
        return is_last or self._is_due(epochs_done)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # The budget may end before the first epoch does.
        if self._clock.budget and not self._cost and self._clock.steps % _STEPS_MEASURED == 0:
            self._keep_time(self._estimated_cost())

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.latest, score = None, logs.get(f"val_{self._data.task.score}", math.inf)
        if self._scoring is not None and "val_mean_iou" in logs:
            self.latest = self._scoring.scores(self.model.history.counts[-1].validation_dropped)
        elif self._scoring is not None or epoch + 1 not in self:
            return
        if score > self._best_score:
            self.best, self.best_epoch, self._best_score = self.latest, epoch, min(score, 1.0)
            self.best_weights = self._network.get_weights()
            if self._folder is not None:
                with self._folder.writing(MODEL) as path:
                    save_model(self._kept, path)
        self._last_time = self._clock.read_clock()
        self._cost = self._last_time - self._start
        if self._clock.is_time_up:
            self.model.stop_training = True

    def get_state(self) -> dict[str, Any]:
        return {
            "epoch": self.best_epoch,
            "score": self._best_score,
            "weights": self.best_weights,
            "times": [self._last_time, self._cost],
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.best_epoch, self._best_score = state["epoch"], state["score"]
        self.best_weights = list(state["weights"])
        self._last_time, self._cost = state["times"]

    def _keep_time(self, cost: float) -> None:
        """Reserves the time of the last validation, and of scoring the test split."""
        validated, tested = (len(self._data.pairs(split)) for split in ("val", "test"))
        if not self._clock.is_time_up:
            self._clock.reserve = cost + tested * (cost / max(validated, 1) + self.encoder_seconds)

    def _is_due(self, epochs_done: int) -> bool:
        if self._every is not None:
            return epochs_done % self._every == 0
        clock, cost = self._clock, self._cost or self._estimated_cost()
        is_near_the_end = bool(clock.budget and clock.budget - clock.seconds < 3 * cost)
        return (clock.seconds - self._last_time) * _SHARE_OF_TIME >= cost and not is_near_the_end

    def _estimated_cost(self) -> float:
        if self._pixels is None:
            return 0.0
        trained = sum(counts.samples for counts in self.model.history.counts) * self._pixels
        predicted = sum(each.height * each.width for each in self._data.pairs("val"))
        seconds = self._clock.seconds_per_step * self._clock.steps
        return seconds * predicted / (max(trained, 1) * _PREDICTION_SPEED)
