"""Keeps `history.csv`, the curves and TensorBoard up to date."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfrobust.core.storage import write_bytes
from tfrobust.core.storage.tables import table_bytes
from tfrobust.core.training import StatefulCallback
from tfrobust.faults import FaultLog
from tfrobust.segmentation.learner.callbacks.best_model import BestModel
from tfrobust.segmentation.learner.callbacks.run_clock import RunClock
from tfrobust.segmentation.learner.callbacks.schedule import Schedule
from tfrobust.segmentation.learner.run_folder import HISTORY, TENSORBOARD, RunFolder

_MOST_POINTS = 400


class HistoryWriter(StatefulCallback):
    """Writes what each epoch did.

    Attributes:
        rows: The lines of `history.csv`.
        points: The step, the loss since the point before, and the learning rate, a few steps apart.
        resumes: The steps from which the run went on after a stop.
    """

    state_key = "Records"
    tolerates_lag = True

    def __init__(
        self,
        *,
        clock: RunClock,
        best_model: BestModel,
        schedule: Schedule | None,
        colours: Sequence[tuple[int, int, int]],
        folder: RunFolder | None,
        log: FaultLog,
    ) -> None:
        super().__init__()
        self.rows: list[dict[str, float]] = []
        self.points: list[list[float]] = []
        self.resumes: list[int] = []
        self._clock = clock
        self._best_model = best_model
        self._schedule = schedule
        self._colours = colours
        self._folder = folder
        self._log = log
        self._stride, self._has_rewound = 1, False
        self._counted = [0.0, 0.0]
        self._rewound = 0  # The samples of this epoch that its logs no longer cover.
        self._writer: tf.summary.SummaryWriter | None = None

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch == 0:
            self._counted, self._rewound = [0.0, 0.0], 0

    def on_rewind(self) -> None:
        self._has_rewound = True
        self._counted, self._rewound = [0.0, 0.0], self.model.history.counts[-1].samples

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        samples = self.model.history.counts[-1].samples - self._rewound
        if self._clock.steps % self._stride or samples <= self._counted[0]:
            return
        total = float(logs["loss"]) * samples  # Keras logs the mean of the epoch so far.
        loss = (total - self._counted[1]) / (samples - self._counted[0])
        self._counted = [samples, total]
        is_known = self._schedule and not self._has_rewound  # Reading it waits for a GPU.
        rate = (is_known and self._schedule and self._schedule.rate) or self._rate()
        self.points.append([self._clock.steps, loss, rate])
        if len(self.points) > _MOST_POINTS:
            self.points, self._stride = self.points[1::2], self._stride * 2
        with self._board() as is_open:
            if is_open:
                tf.summary.scalar("step/loss", loss)
                tf.summary.scalar("step/learning_rate", rate)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        counts = self.model.history.counts[-1]
        scores = {name: float(value) for name, value in logs.items()}
        scores["learning_rate"] = self._rate()
        losses = {"dropped_samples": counts.dropped_samples, "skipped_steps": counts.skipped_steps}
        place = {"epoch": epoch, "step": self._clock.steps}
        self.rows.append({**place, **scores, "samples": counts.samples, **losses})
        self.write_history()
        losses["errors"] = sum(fault.severity == "error" for fault in self._log)
        losses["warnings"] = len(self._log) - losses["errors"]
        with self._board() as is_open:
            if is_open:
                self._draw(scores, losses)
                tf.summary.flush()

    def write_history(self) -> None:
        """Writes `history.csv`. An epoch that was not validated has empty `val_` cells."""
        if self._folder is None:
            return
        columns = {key: 0 for row in sorted(self.rows, key=len, reverse=True) for key in row}
        with self._folder.writing(HISTORY) as path:
            write_bytes(path, table_bytes([columns, *(map(row.get, columns) for row in self.rows)]))

    def close(self) -> None:
        """Ends TensorBoard's file."""
        if self._writer is not None:
            with contextlib.suppress(tf.errors.OpError):
                self._writer.close()

    def get_state(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "points": self.points,
            "resumes": self.resumes,
            "stride": self._stride,
            "counted": self._counted,
            "rewound": self._rewound,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.rows, self.points = list(state["rows"]), list(state["points"])
        self._stride, self._counted = state["stride"], list(state["counted"])
        self._rewound = state.get("rewound", 0)
        self.resumes = sorted({*state["resumes"], self._clock.steps})

    def _rate(self) -> float:
        return float(keras.ops.convert_to_numpy(self.model.optimizer.learning_rate))

    def _draw(self, scores: Mapping[str, float], losses: Mapping[str, int]) -> None:
        for group, values in ("epoch", scores), ("faults", losses):
            for name, value in values.items():
                tf.summary.scalar(f"{group}/{name}", value)
        latest = self._best_model.latest
        for number, example in enumerate(latest.first if latest else ()):
            tf.summary.image(f"image_mask_prediction/{number}", example.strip(self._colours)[None])

    @contextlib.contextmanager
    def _board(self) -> Iterator[bool]:
        """Yields whether summaries are written. A full disk loses them, and no more."""
        with contextlib.suppress(tf.errors.OpError), contextlib.ExitStack() as stack:
            if self._folder is not None and self._writer is None:
                with contextlib.suppress(tf.errors.OpError):
                    path = str(self._folder.path / TENSORBOARD)
                    self._writer = tf.summary.create_file_writer(path)
            if self._writer is not None:
                stack.enter_context(self._writer.as_default(step=self._clock.steps))
            yield self._writer is not None
