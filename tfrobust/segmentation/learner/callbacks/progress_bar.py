"""Shows how training goes: a bar on a terminal, and a line now and then in a log."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

import keras
import rich.console
import rich.progress

from tfrobust.faults import say
from tfrobust.segmentation.learner.callbacks.run_clock import RunClock

_SECONDS_BETWEEN_LINES = 30.0
_SHOWN = ("loss", "mean_iou", "val_loss", "val_mean_iou", "val_object_f1")


class ProgressBar(keras.callbacks.Callback):
    """One bar for the whole run, and a line for each epoch. Call `close` when training ends."""

    tolerates_lag = True

    def __init__(self, clock: RunClock) -> None:
        super().__init__()
        self._clock, self._has_estimated = clock, not clock.budget
        self._last_line = time.monotonic()
        console = rich.console.Console(stderr=True, soft_wrap=True)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeRemainingColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not console.is_interactive,
        )
        self._task = self._bar.add_task("compiling", total=1.0)

    def on_train_begin(self, logs: Any = None) -> None:
        self._bar.start()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self._has_estimated:
            self._estimate()
        text = f"{self._epoch()}, step {batch + 1:,}: {_scores(logs)}"
        self._bar.update(self._task, completed=self._clock.done, description=text)
        if self._bar.disable and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._say(f"{text} ({self._clock.done:.0%})")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        minutes, seconds = divmod(round(self._clock.seconds), 60)
        self._say(f"{self._epoch()}: {_scores(logs)} ({minutes}:{seconds:02})")

    def on_train_end(self, logs: Any = None) -> None:
        self.close()

    def close(self) -> None:
        """Gives the terminal back."""
        if not self._bar.disable:
            self._bar.stop()

    def _estimate(self) -> None:
        """Says once how many steps will fit."""
        if seconds := self._clock.usual_seconds_per_step:
            self._has_estimated = True
            steps = float(f"{self._clock.expected_steps(seconds):.2g}")
            self._say(f"A step takes {seconds:.2g} s, so about {steps:,.0f} will fit")

    def _epoch(self) -> str:
        return f"epoch {self._clock.epoch + 1}" + (
            f"/{self._clock.epochs}" if self._clock.is_by_epochs else ""
        )

    def _say(self, line: str) -> None:
        self._last_line = time.monotonic()
        say(line)


def _scores(logs: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {float(logs[name]):.3f}" for name in _SHOWN if name in logs)
