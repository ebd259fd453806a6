"""What one finished run holds, and what can be done with it."""

import csv
import json
import re

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.segmentation.inputs.folders import LEVELS, write_folder
from tfrobust import FaultLog, Learner, LearnerConfig, UsageError, load_model
from tfrobust.faults import Accountant
from tfrobust.segmentation.learner.sample_scoring import Reviewing


def test_the_log_names_exactly_the_damaged_files(trained):
    log = FaultLog(trained.out / "faults.jsonl")
    assert {fault.path for fault in log if fault.severity == "error"} == trained.damaged


def test_the_metrics_are_those_of_the_saved_best_model(trained):
    metrics = json.loads((trained.out / "metrics.json").read_text())
    rows = list(csv.DictReader((trained.out / "history.csv").read_text().splitlines()))
    scores = [float(row["val_mean_iou"]) for row in rows]
    assert (metrics["mean_iou"], metrics["best_epoch"]) == (max(scores), np.argmax(scores))
    assert metrics["mean_iou"] > 0.3  # Guessing scores 0.2.

    model, matrix = load_model(trained.out), np.zeros((3, 3), int)
    for each in trained.learner.predict_dataset("val"):
        logits = model(np.asarray(Image.open(each.key), np.float32)[None])[0]
        np.add.at(matrix, (each.mask, np.argmax(logits, -1)), 1)
    assert matrix.tolist() == metrics["confusion_matrix"]


def test_the_report_and_tensorboard_show_the_run(trained):
    page = (trained.out / "report.html").read_text()
    assert all(path in page for path in trained.damaged)
    sources = re.findall(r'src="(\w+):', page)
    assert len(sources) > 10
    assert set(sources) == {"data"}
    tags = EventAccumulator(str(trained.out / "tensorboard")).Reload().Tags()["tensors"]
    wanted = {
        "epoch/val_mean_iou",
        "step/learning_rate",
        "faults/errors",
        "image_mask_prediction/0",
    }
    assert wanted <= set(tags)


def test_each_sample_has_a_row_with_its_own_scores(trained):
    rows = list(csv.DictReader((trained.out / "samples.csv").read_text().splitlines()))
    suspicions = [float(row["suspicion"]) for row in rows]
    assert (
        suspicions == sorted(suspicions, reverse=True) and 0 <= suspicions[-1] < suspicions[0] <= 1
    )
    by_image = {row["image"]: row for row in rows}
    for split in "train", "val":
        for each in trained.learner.predict_dataset(split):
            row, same = by_image.pop(each.key), each.mask == each.classes
            either = [(each.mask == n) | (each.classes == n) for n in range(3)]
            iou = np.mean([same[region].mean() for region in either if region.any()])
            assert (row["mask"], row["split"]) == (each.key.replace("images/", "masks/"), split)
            scores = float(row["mean_iou"]), float(row["pixel_accuracy"])
            assert scores == pytest.approx((iou, same.mean()), abs=1e-6)
    assert (len(rows), by_image) == (14, {})


def test_a_run_opens_with_its_findings(trained):
    findings = {finding.code: finding for finding in trained.learner.findings}
    assert findings["many_dropped"].title == "2 of 16 samples (12%) were left out."
    page = (trained.out / "report.html").read_text()
    assert 0 < page.index(findings["small_validation"].evidence) < page.index("<h2")


def test_without_time_for_every_sample_each_split_gets_some_and_the_share_is_stated(trained):
    learner = trained.learner
    reviewing = Reviewing(learner._predictor("keras"), learner._data)
    reviewing.go_over(("val", "train"), Accountant(), seconds=0)
    assert sorted(row.split for row in reviewing.reviewer.review().rows) == ["train", "val"]
    assert "2 of 14 samples (14%)" in reviewing.coverage(2)


def test_both_runtimes_predict_an_image_a_file_and_a_batch(trained, tmp_path):
    learner, path = trained.learner, trained.data / "images/000.png"
    image = np.asarray(Image.open(path))
    np.testing.assert_array_equal(learner.predict(path), learner.predict(image))
    options = {"probabilities": True, "output_size": (10, 20)}
    keras, onnx = (learner.predict([image] * 2, runtime=r, **options) for r in ("keras", "onnx"))
    assert keras.shape == (2, 10, 20, 3)
    np.testing.assert_allclose(keras, onnx, atol=1e-4)
    other = write_folder(tmp_path, 1, [(20, 24)]) / "images/000.png"
    first, second = learner.predict([path, str(other)])
    assert (first.tolist(), second.shape) == (learner.predict(path).tolist(), (20, 24))
    with pytest.raises(UsageError, match="truncated"):
        learner.predict(trained.data / "images/002.png")


def test_statistics_and_plots(trained):
    facts = trained.learner.statistics()
    assert (sum(facts["pairs"].values()), facts["rejected"]) == (14, 2)
    pixels = list(facts["class_pixels"].values())
    assert facts["mean"][0] == pytest.approx(np.average(LEVELS, weights=pixels))
    assert len(trained.learner.plot_batch(3).axes) == 6
    assert trained.learner.plot_predictions(count=1)._repr_png_().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_bundle_alone_trains_further_on_new_data(trained, tmp_path):
    (tmp_path / "moved.zip").write_bytes((trained.out / "bundle.zip").read_bytes())
    data = write_folder(tmp_path / "new", 3, [(20, 24)])
    config = LearnerConfig(data=data, out=tmp_path / "run", epochs=1, learning_rate=1e-6)
    learner = Learner.from_bundle(tmp_path / "moved.zip", config)
    before = learner.validate(None)
    assert (before["split"], before["samples"]) == ("all", 3)
    learner.train()
    assert learner.config.filters == 4
    kernels = [each.model.trainable_weights[0].numpy() for each in (learner, trained.learner)]
    assert 0 < np.abs(kernels[0] - kernels[1]).max() < 1e-4


@pytest.mark.slow
def test_initial_weights_are_taken_from_a_run(trained):
    config = trained.learner.config.replace(initial_weights=trained.out, seed=5)
    assert Learner(config).validate()["mean_iou"] == trained.learner.metrics["mean_iou"]
    with pytest.raises(UsageError, match="another architecture"):
        Learner(config.replace(filters=6)).validate()
