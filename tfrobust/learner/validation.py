"""Validates between epochs, and keeps the best weights."""

from __future__ import annotations

import math
from typing import Any

import keras
import numpy as np

from tfrobust.faults import FaultLog
from tfrobust.learner.data import Data
from tfrobust.learner.run_folder import MODEL, RunFolder
from tfrobust.learner.schedule import Pace
from tfrobust.learner.scoring import Scorer, Scores
from tfrobust.serving import save_model
from tfrobust.training import StatefulCallback

_SHARE_OF_TIME = 0.06
_PREDICTION_SPEED = 3  # How many pixels are predicted in the time that one is trained on.


class Validation(StatefulCallback):
    """Adds the `val_` scores to an epoch's logs, and writes the best model so far.

    Attributes:
        latest: The scores of the epoch that is ending, if it was validated.
        best: The scores of the best epoch, if this process computed them.
        best_epoch: That epoch. Without validation data it is the last.
        best_weights: Its weights.

    Args:
        every: The epochs between validations. With `None`, they take a small share of the time.
        pixels: How many pixels a training sample has, if that is known.
    """

    def __init__(
        self,
        *,
        model: keras.Model,
        scorer: Scorer,
        data: Data,
        pace: Pace,
        every: int | None,
        pixels: int | None,
        folder: RunFolder | None,
        log: FaultLog,
    ) -> None:
        super().__init__()
        self.latest: Scores | None = None
        self.best: Scores | None = None
        self.best_epoch: int | None = None
        self.best_weights: list[np.ndarray] = []
        self._kept = model
        self._scorer = scorer
        self._data = data
        self._pace = pace
        self._every = every
        self._pixels = pixels
        self._folder = folder
        self._log = log
        self._best_score = -1.0
        self._last_time = self._cost = 0.0
        self._failures = 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        loader = self._data.loader
        if loader is not None and len(loader.failures) != self._failures:
            self._failures = len(loader.failures)
            self._data.enforce_limit(self._log)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.latest, start = None, self._pace.read_clock()
        is_last = self.model.stop_training or epoch + 1 == self._pace.epochs
        if not (is_last or self._is_due(epoch)):
            return
        score = math.inf
        if self._data.has("val"):
            score = self._validate(epoch, logs)
        if score > self._best_score or score == math.inf:
            self.best, self.best_epoch, self._best_score = self.latest, epoch, min(score, 1.0)
            self.best_weights = self._kept.get_weights()
            if self._folder is not None:
                with self._folder.writing(MODEL) as path:
                    save_model(self._kept, path)
        self._last_time = self._pace.read_clock()
        self._cost = self._last_time - start
        if self._pace.is_time_up:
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

    def _validate(self, epoch: int, logs: dict[str, Any]) -> float:
        """Returns the mean IoU, or NaN for a model whose outputs are not all finite."""
        self.latest = scores = self._scorer.score("val", self._log, epoch=epoch)
        self._data.enforce_limit(self._log)
        metrics, counts = scores.metrics, self.model.history.counts[-1]
        counts.validation_samples, counts.validation_dropped = (
            metrics["samples"],
            metrics["dropped"],
        )
        values = {"loss": scores.loss, **{k: metrics[k] for k in ("mean_iou", "pixel_accuracy")}}
        for name, value in values.items():
            logs[f"val_{name}"] = value if scores.is_finite and value is not None else math.nan
        return float(logs["val_mean_iou"])

    def _is_due(self, epoch: int) -> bool:
        if self._every is not None:
            return (epoch + 1) % self._every == 0
        pace, cost = self._pace, self._cost or self._estimated_cost()
        is_near_the_end = bool(pace.budget and pace.budget - pace.seconds < 3 * cost)
        return (pace.seconds - self._last_time) * _SHARE_OF_TIME >= cost and not is_near_the_end

    def _estimated_cost(self) -> float:
        if self._pixels is None:
            return 0.0
        trained = sum(counts.samples for counts in self.model.history.counts) * self._pixels
        predicted = sum(each.height * each.width for each in self._data.pairs("val"))
        return self._pace.seconds * predicted / (trained * _PREDICTION_SPEED)
