"""What a release stored must open for ever. Never regenerate the files in a `version_*` folder."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

from tfrobust import FaultLog, FaultPolicy, Learner, LearnerConfig, fit_robust, load_model

VERSION_1, VERSION_2, VERSION_3 = sorted(Path(__file__).parent.glob("version_*"))

# The policy that each release's script ran under, and the epochs in which it met its bad row.
SCRIPTS = {
    VERSION_1: (FaultPolicy(isolate=False, spike_factor=None), [0, 1]),
    VERSION_2: (FaultPolicy(), [0]),
    VERSION_3: (FaultPolicy(), [0]),
}


@pytest.fixture(params=SCRIPTS, ids=lambda path: path.name)
def original(request):
    return request.param


@pytest.fixture
def stored(original, tmp_path):
    """A copy, in which the run's absolute paths lead to the copy."""
    folder = shutil.copytree(original, tmp_path / "example")
    for name in ("config.toml", "data.json", "faults.jsonl"):
        path = folder / "run" / name
        path.write_text(path.read_text().replace("/example/", f"{folder}/"))
    return folder


def train_script(folder, policy, *callbacks):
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
    options |= {"policy": policy, "checkpoint_dir": folder}
    history = fit_robust(model, x, x[:, :1], callbacks=[stopping, *callbacks], **options)
    return np.concatenate([weight.ravel() for weight in model.get_weights()]), history


def test_a_checkpoint_resumes_in_the_middle_of_its_epoch(original, stored):
    policy, epochs = SCRIPTS[original]
    steps = []
    spy = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda step, logs: steps.append(step))
    weights, history = train_script(stored / "checkpoint", policy, spy)
    assert steps == [3, 0, 1, 2, 3]
    assert [(fault.epoch, fault.step) for fault in history.faults] == [(n, 1) for n in epochs]
    np.testing.assert_allclose(weights, np.load(stored / "weights.npy"), atol=1e-5)


def test_a_fault_log_is_read_whole(original):
    first, second = FaultLog(original / "run" / "faults.jsonl")
    assert {first.path, second.path} == {
        "/example/data/images/002.png",
        "/example/data/masks/005.png",
    }
    assert (first.code, first.severity, first.stage) == ("truncated", "error", "decode")
    assert first.related and first.message and first.time


def test_a_configuration_keeps_its_values(original):
    config = LearnerConfig.from_toml(original / "run" / "config.toml")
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


@pytest.mark.sampled(3)
def test_a_run_folder_is_extended(stored):
    before = (stored / "run" / "history.csv").read_text().splitlines()
    history = Learner(
        LearnerConfig.from_toml(stored / "run" / "config.toml").replace(epochs=3)
    ).train()
    assert history.epoch == [0, 1, 2]
    assert (stored / "run" / "history.csv").read_text().splitlines()[:-1] == before


@pytest.mark.slow
def test_a_runs_tables_still_give_the_splits_and_the_samples_to_leave_out(tmp_path):
    run, chosen = VERSION_2 / "run", tmp_path / "chosen.csv"
    chosen.write_text("".join((run / "samples.csv").read_text().splitlines(keepends=True)[:2]))
    config = LearnerConfig.from_toml(run / "config.toml").replace(
        data=VERSION_2 / "data", splits=run / "splits.csv", exclude=chosen, max_fault_fraction=0.5
    )
    learner = Learner(config.replace(out=tmp_path / "run", epochs=1))
    excluded = [
        Path(fault.path).name for fault in learner.train().faults if fault.code == "excluded"
    ]
    assert excluded == ["007.png"]
    assert "images/000,val," in (tmp_path / "run" / "splits.csv").read_text()


@pytest.mark.parametrize("kind", ["objects", "multilabel", "volumes"])
def test_a_bundle_of_each_kind_predicts_as_it_did(kind):
    stored = np.load(VERSION_3 / f"{kind}.npz")
    learner = Learner.from_bundle(VERSION_3 / f"{kind}.zip")
    for runtime in ("onnx", "keras"):
        predicted = learner.predict(stored["image"], probabilities=True, runtime=runtime)
        np.testing.assert_allclose(predicted, stored["probabilities"], atol=1e-3)
    assert (learner.predict(stored["image"]) == stored["result"]).mean() > 0.99
