import json
import os
import shutil

import fsspec
import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.segmentation.inputs.folders import truncate, write_folder, write_pair
from tests.segmentation.learner.runs import CtrlC, tiny_config
from tfrobust import FaultLog, Learner, LearnerConfig, TooManyFaults, UsageError, load_model
from tfrobust.cli.main import main


@pytest.mark.slow
def test_an_interrupted_run_ends_as_an_undisturbed_one(trained, tmp_path, monkeypatch):
    config = tiny_config(trained.data, tmp_path)
    with pytest.raises(KeyboardInterrupt):
        Learner(config, callbacks=[CtrlC(after=9)]).train()
    monkeypatch.setattr(
        "tfrobust.segmentation.learner.data.survey_dataset",
        lambda *_, **__: pytest.fail("surveyed again"),
    )
    Learner(config).train()
    for name in "history.csv", "metrics.json":
        assert (tmp_path / name).read_text() == (trained.out / name).read_text()
    np.testing.assert_equal(load_model(tmp_path).get_weights(), trained.learner.model.get_weights())


@pytest.mark.slow
def test_more_epochs_extend_a_run_whose_data_has_changed(tmp_path, capsys):
    data = write_folder(tmp_path / "data", 8)
    truncate(data / "images/001.png")
    config = tiny_config(data, tmp_path / "run", epochs=1)
    Learner(config).train()
    write_pair(data, 1)
    history = Learner(config.replace(epochs=2)).train()
    assert "the data has changed" in capsys.readouterr().err
    assert [(each.dropped_samples or each.validation_dropped) for each in history.counts] == [1, 0]


@pytest.mark.slow
def test_rejected_pairs_count_toward_the_limit_unless_they_are_excluded(tmp_path):
    data = write_folder(tmp_path / "data", 20)
    bad = {truncate(data / f"masks/{number:03}.png") for number in range(6)}
    with pytest.raises(SystemExit):
        main(["audit", str(data), "--json", str(tmp_path / "audit.json")])
    bad |= {truncate(data / f"masks/{number:03}.png") for number in range(6, 10)}
    with pytest.raises(TooManyFaults, match="10 of 20"):
        Learner(tiny_config(data, tmp_path / "all")).train()
    Learner(tiny_config(data, tmp_path / "run", epochs=1, exclude=tmp_path / "audit.json")).train()
    assert {fault.path for fault in FaultLog(tmp_path / "run/faults.jsonl")} == bad


@pytest.mark.slow
def test_late_damage_in_validation_is_named_and_the_test_split_is_scored(tmp_path):
    for split, count in ("train", 4), ("val", 3), ("test", 2):
        write_folder(tmp_path / "data" / split, count)
    learner = Learner(tiny_config(tmp_path / "data", tmp_path / "run", minutes=0.001))
    assert learner.statistics()["rejected"] == 0
    late = truncate(tmp_path / "data/val/images/001.png")
    history = learner.train()
    assert [fault.path for fault in history.faults if fault.severity == "error"] == [late]
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert (metrics["samples"], metrics["dropped"], metrics["test"]["samples"]) == (2, 1, 2)


def test_every_part_can_be_the_users_own(tmp_path):
    images = np.random.default_rng(0).normal(size=(12, 8, 8, 2)).astype(np.float32)
    masks = (images[..., 0] > 0).astype(np.int32)
    images[5], masks[10] = np.nan, 7
    samples = tf.data.Dataset.from_tensor_slices((images, masks))
    inputs = keras.Input((None, None, 2))
    outputs = {name: keras.layers.Conv2D(2, 1)(inputs) for name in ("edges", "classes")}
    poisoned = []

    def poison(epoch, logs):
        if epoch == 1:
            poisoned.append(learner.model.get_weights())
            learner.model.set_weights([np.full_like(each, 3e38) for each in poisoned[0]])

    spy = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: seen.append(dict(logs)))
    seen = []
    learner = Learner(
        LearnerConfig(out=tmp_path, epochs=2, logits_output="classes", warmup=0),
        model=keras.Model(inputs, outputs),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        optimizer=keras.optimizers.SGD(0.5),
        schedule=lambda done: 0.5,
        callbacks=[spy, keras.callbacks.LambdaCallback(on_epoch_end=poison)],
        train_data=samples.take(8).batch(2),
        validation_data=samples.skip(8).batch(2),
        class_names=["<b>low</b>", "$high"],
    )
    history = learner.train()
    assert {fault.code for fault in history.faults} == {"non_finite", "label_out_of_range"}
    assert (learner.metrics["samples"], learner.metrics["dropped"]) == (3, 1)
    assert learner.metrics["mean_iou"] == max(logs["val_mean_iou"] for logs in seen)
    assert poisoned
    assert learner.validate()["mean_iou"] == learner.metrics["mean_iou"]
    assert ",0.25," in (tmp_path / "history.csv").read_text()
    assert "<b>low" not in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_remote_run_goes_on_from_another_machine(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("TFROBUST_CACHE", str(tmp_path / "cache"))
    store, top = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    store.put(str(trained.data), f"{top}/data", recursive=True)
    config = tiny_config(f"{top}/data", f"{top}/run")
    with pytest.raises(KeyboardInterrupt):
        Learner(config, callbacks=[CtrlC(after=9)]).train()
    shutil.rmtree(tmp_path / "cache")
    history = Learner(config).train()
    errors = {fault.path for fault in history.faults if fault.severity == "error"}
    assert errors == {path.replace(str(trained.data), f"{top}/data") for path in trained.damaged}
    weights = load_model(f"{top}/run").get_weights()
    np.testing.assert_equal(weights, trained.learner.model.get_weights())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "vnet"}, "Choose from unet"),
        ({"loss": "dise"}, "Choose from cross_entropy"),
        ({"class_weights": [1, 2]}, "2 class weights for 3"),
        ({"out": None}, "Set out"),
        ({"workers": 2}, "supervise"),
    ],
)
def test_a_setting_that_cannot_be_used_is_refused(trained, tmp_path, changes, message):
    with pytest.raises(UsageError, match=message):
        Learner(tiny_config(trained.data, tmp_path).replace(**changes)).train()


@pytest.mark.slow
def test_a_run_goes_on_exactly_after_it_and_its_data_have_moved(trained, tmp_path, capsys):
    data = shutil.copytree(trained.data, tmp_path / "here" / "data")
    with pytest.raises(KeyboardInterrupt):
        Learner(tiny_config(data, data.with_name("run")), callbacks=[CtrlC(after=9)]).train()
    there = (tmp_path / "here").rename(tmp_path / "there")
    other = write_folder(tmp_path / "other", 1)
    for half in ("images", "masks"):
        (other / half / "000.png").rename(other / half / "other.png")
    with pytest.raises(UsageError, match="data was"):
        Learner(tiny_config(other, there / "run")).train()
    history = Learner(tiny_config(there / "data", there / "run")).train()
    assert "has changed" not in capsys.readouterr().err
    assert (there / "run/history.csv").read_text() == (trained.out / "history.csv").read_text()
    names = [os.path.relpath(fault.path, there / "data") for fault in history.faults]
    assert names == ["images/002.png", "masks/005.png"]


@pytest.mark.slow
def test_a_run_that_diverges_rewinds_and_then_takes_a_lower_rate(trained, tmp_path):
    settings = {"optimizer": "sgd", "max_rewinds": 1, "schedule": "constant", "epochs": 6}
    config = tiny_config(trained.data, tmp_path, **settings)
    with pytest.raises(TooManyFaults, match="diverged") as stop:
        Learner(config.replace(learning_rate=1e30)).train()
    assert [f.severity for f in stop.value.faults if f.code == "diverged"] == ["warning", "error"]
    history = Learner(config.replace(learning_rate=0.05)).train()
    assert history.history["loss"][-1] < history.history["loss"][0] < 10
