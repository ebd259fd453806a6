"""Builds tiny runs. Importing the fixture `trained` shares one among a session's tests."""

import dataclasses
import functools
import signal
from pathlib import Path

import keras
import pytest

from tests.segmentation.inputs.folders import truncate, write_folder
from tfrobust import LearnerConfig
from tfrobust.cli.main import main

TINY = {
    "filters": 4,
    "depth": 1,
    "epochs": 3,
    "batch_size": 4,
    "crop_size": 16,
    "crops_per_image": 2,
    "learning_rate": 0.03,
    "colour": 0.0,
}


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    """Tests must change neither folder."""

    data: Path
    out: Path
    damaged: set
    learner: object


class CtrlC(keras.callbacks.Callback):
    def __init__(self, after):
        super().__init__()
        self.left = after

    def on_train_batch_end(self, batch, logs=None):
        self.left -= 1
        if self.left == 0:
            signal.raise_signal(signal.SIGINT)


def status_of(*words):
    with pytest.raises(SystemExit) as ending:
        main([str(word) for word in words])
    return ending.value.code


def tiny_config(data, out, **changes):
    return LearnerConfig(data=data, out=out, **TINY).replace(**changes)


def build_run(root):
    """Trains in `root / "run"` on 16 pairs in `root / "data"`, two of them damaged."""
    from tfrobust import Learner

    data = write_folder(root / "data", 16)
    damaged = {truncate(data / "images/002.png"), truncate(data / "masks/005.png")}
    learner = Learner(tiny_config(data, root / "run"))
    learner.train()
    return TrainedRun(data, root / "run", damaged, learner)


@functools.cache
def _shared(base):
    return build_run(base / "trained")


@pytest.fixture
def trained(tmp_path_factory):
    return _shared(tmp_path_factory.getbasetemp())
