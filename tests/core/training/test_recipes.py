"""The scripts in `pipelines/` that use `fit_robust` and `evaluate_robust`."""

import os
import runpy

import numpy as np
import pytest
from PIL import Image

from tests.conftest import REPOSITORY
from tests.core.guards.files import empty
from tfrobust.core.training.step.step_counter import StepCounter

pytestmark = pytest.mark.slow


def recipe(name):
    return runpy.run_path(str(REPOSITORY / "pipelines" / name))["main"]


def test_the_keras_unet_names_four_bad_pairs_and_trains_on_the_rest(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    for split, count in (("train", 16), ("val", 4)):
        (tmp_path / split).mkdir()
        for number in range(count):
            side = 24 if number == 11 else 16
            pixels = random.integers(256, size=(side, side), dtype=np.uint8)
            Image.fromarray(pixels).save(tmp_path / split / f"{number}.png")
            Image.fromarray(pixels // 128).save(tmp_path / split / f"{number}-mask.png")
    train = tmp_path / "train"
    os.truncate(train / "2.png", 150)
    empty(train / "5.png")
    (train / "8-mask.png").unlink()
    used, step = set(), StepCounter.passed

    def spy(self, work, *rest):
        used.update(sample.path for sample in work.batch.samples)
        return step(self, work, *rest)

    monkeypatch.setattr(StepCounter, "passed", spy)
    monkeypatch.chdir(tmp_path)

    history = recipe("keras_unet.py")(tmp_path, epochs=3)

    named = {os.path.basename(fault.path) for fault in history.faults}
    assert (named, len(history.faults)) == ({"2.png", "5.png", "8-mask.png", "11.png"}, 4)
    assert used == {str(train / f"{n}.png") for n in range(16) if n not in (2, 5, 8, 11)}
    assert np.isfinite(history.history["val_loss"]).all() and (tmp_path / "unet.keras").exists()


def test_the_detection_evaluation_matches_boxes_to_their_own_images():
    result = recipe("detection_evaluation.py")()
    assert result.metrics == {"precision": 1.0, "recall": 1.0, "boxes": 57.0}
    assert (result.samples, result.dropped) == (29, 1)
