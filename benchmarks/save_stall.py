"""How long the steps wait for a checkpoint of 400 MB, against `Model.save_weights`."""

from __future__ import annotations

import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np

from benchmarks.timing import Comparison
from tfrobust import fit_robust

ROUNDS, STEPS_BETWEEN = 5, 12


class Stalls(keras.callbacks.Callback):
    """Times the pause before the step that follows each save. Half-way to the next, it saves."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self.result, self._file = Comparison([], []), file

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch and batch % STEPS_BETWEEN == 0:
            self.result.ours.append(time.perf_counter() - self._ended)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if batch % STEPS_BETWEEN == STEPS_BETWEEN - 2:
            start = time.perf_counter()
            self.model.save_weights(self._file)
            self.result.peer.append(time.perf_counter() - start)
        self._ended = time.perf_counter()


def main() -> None:
    model = keras.Sequential([keras.Input((4096,)), *(keras.layers.Dense(4096) for _ in range(2))])
    model.compile(keras.optimizers.Adam(1e-5), "mse")
    x = np.random.default_rng(0).normal(size=(ROUNDS * STEPS_BETWEEN + 1, 4096)).astype("float32")
    with tempfile.TemporaryDirectory() as name:
        stalls = Stalls(Path(name) / "peer.weights.h5")
        saving = {"checkpoint_dir": name, "checkpoint_every": STEPS_BETWEEN}
        fit_robust(model, x, x, batch_size=1, verbose=0, callbacks=[stalls], **saving)
        megabytes = max(path.stat().st_size for path in Path(name).glob("*.zip")) / 1e6
    stalls.result.report(f"The stall of a checkpoint of {megabytes:.0f} MB", as_time=True)


if __name__ == "__main__":
    main()
