"""What format version 1 stored must open for ever. Never regenerate the files in `version_1`."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

from tfrobust import FaultLog, FaultPolicy, Learner, LearnerConfig, fit_robust, load_model

STORED = Path(__file__).parent / "version_1"


@pytest.fixture
def stored(tmp_path):
    """A copy, in which the run's absolute paths lead to the copy."""
    folder = shutil.copytree(STORED, tmp_path / "example")
    for name in ("config.toml", "data.json", "faults.jsonl"):
        path = folder / "run" / name
        path.write_text(path.read_text().replace("/example/", f"{folder}/"))
    return folder


def train_script(folder, *callbacks):
    """The script whose checkpoint is stored. It was stopped after 3 of its 8 steps."""
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Dense(3, use_bias=False),
        keras.layers.BatchNormalization(),
        keras.layers.Dropout(0.2),
    ]
    model = keras.Sequential([keras.Input((2,)), *layers, keras.layers.Dense(1)])
    model.compile("adam", "mse", metrics=["mae"])
    x = np.linspace(-1, 1, 32, dtype="float32").reshape(16, 2)
    x[5] = np.nan
    stopping = keras.callbacks.EarlyStopping("loss", patience=5)
    options = {"batch_size": 4, "epochs": 2, "shuffle": False, "verbose": 0, "checkpoint_every": 1}
    options["policy"] = FaultPolicy(isolate=False, spike_factor=None)  # As it was then.
    history = fit_robust(
        model, x, x[:, :1], checkpoint_dir=folder, callbacks=[stopping, *callbacks], **options
    )
    return np.concatenate([weight.ravel() for weight in model.get_weights()]), history


def test_a_checkpoint_resumes_in_the_middle_of_its_epoch(stored):
    steps = []
    spy = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda step, logs: steps.append(step))
    weights, history = train_script(stored / "checkpoint", spy)
    assert steps == [3, 0, 1, 2, 3]
    assert [(fault.epoch, fault.step) for fault in history.faults] == [(0, 1), (1, 1)]
    np.testing.assert_allclose(weights, np.load(stored / "weights.npy"), atol=1e-5)


def test_a_fault_log_is_read_whole():
    first, second = FaultLog(STORED / "run" / "faults.jsonl")
    assert {first.path, second.path} == {
        "/example/data/images/002.png",
        "/example/data/masks/005.png",
    }
    assert (first.code, first.severity, first.stage) == ("truncated", "error", "decode")
    assert first.related and first.message and first.time


def test_a_configuration_keeps_its_values():
    config = LearnerConfig.from_toml(STORED / "run" / "config.toml")
    assert (config.filters, config.depth, config.epochs, config.crop_size) == (2, 1, 2, (16, 16))


def test_a_bundle_and_a_run_predict_as_they_did(stored):
    image = np.asarray(Image.open(stored / "data" / "images" / "000.png"), "float32")
    expected = np.load(stored / "probabilities.npy")
    learner = Learner.from_bundle(shutil.move(stored / "run" / "bundle.zip", stored))
    for runtime in ("keras", "onnx"):
        predicted = learner.predict(image, probabilities=True, runtime=runtime)
        np.testing.assert_allclose(predicted, expected, atol=1e-4)
    logits = load_model(stored / "run")(np.atleast_3d(image)[None])[0]
    np.testing.assert_allclose(keras.ops.softmax(logits), expected, atol=1e-4)


def test_a_run_folder_is_extended(stored):
    before = (stored / "run" / "history.csv").read_text().splitlines()
    history = Learner(
        LearnerConfig.from_toml(stored / "run" / "config.toml").replace(epochs=3)
    ).train()
    assert history.epoch == [0, 1, 2]
    assert (stored / "run" / "history.csv").read_text().splitlines()[:-1] == before
