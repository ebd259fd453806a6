"""Each kind of run learns, resumes exactly, survives a bad file, and predicts from its bundle."""

import csv
import json
from unittest.mock import Mock

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.segmentation.datasets import case, write_cells, write_chest, write_nifti, write_volumes
from tests.segmentation.inputs.folders import truncate, write_folder
from tests.segmentation.learner.runs import TINY, CtrlC, status_of
from tfrobust import Learner, LearnerConfig, load_model
from tfrobust.segmentation.inputs.features import Features
from tfrobust.segmentation.reports import plots

FLAT = TINY | {"epochs": 4, "crops_per_image": 32, "scale": (1, 1)}
SOLID = {key: FLAT[key] for key in ("filters", "depth", "learning_rate", "colour", "scale")}
SOLID |= {"dims": 3, "patch_size": (8, 16, 16), "batch_size": 2, "flip_horizontal": False}


def interrupted_and_resumed(config, after=5):
    with pytest.raises(KeyboardInterrupt):
        Learner(config, callbacks=[CtrlC(after)]).train()
    learner = Learner(config)
    learner.train()
    return learner


def assert_same_weights(*runs):
    np.testing.assert_equal(*(load_model(run).get_weights() for run in runs))


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.slow
def test_objects(tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "curves_figure", drawn := Mock(wraps=plots.curves_figure))
    data, run, out = write_cells(tmp_path / "data"), tmp_path / "run", tmp_path / "out"
    bad = truncate(data / "masks/04.png")
    learner = interrupted_and_resumed(LearnerConfig(data=data, out=run, **FLAT))
    assert [fault.path for fault in learner.faults if fault.severity == "error"] == [bad]
    assert learner.metrics["objects"]["f1_by_iou"]["0.50"] > 0.8
    assert any("training, with borders as a class" in call.args[1] for call in drawn.call_args_list)
    assert status_of("predict", run / "bundle.zip", data / "images/01.png", "--out", out) == 0
    numbers = tifffile.imread(out / "01.tif")
    assert len(rows_of(out / "objects.csv")) == numbers.max() == 3
    np.testing.assert_array_equal(learner.predict(data / "images/01.png"), numbers)


@pytest.mark.slow
def test_overlapping_classes(tmp_path):
    data, run, out = write_chest(tmp_path / "data"), tmp_path / "run", tmp_path / "out"
    learner = interrupted_and_resumed(LearnerConfig(data=data, out=run, task="multilabel", **FLAT))
    assert [each["name"] for each in learner.metrics["classes"]] == ["clavicle", "lung"]
    assert learner.metrics["mean_iou"] > 0.9
    assert status_of("predict", run, data / "images", "--out", out) == 0
    assert all(
        np.asarray(Image.open(out / f"{name}/03.png"))[13, 12] for name in ("lung", "clavicle")
    )
    assert status_of("evaluate", run, "--json", out / "scores.json") == 0
    assert json.loads((out / "scores.json").read_text())["mean_iou"] == pytest.approx(
        learner.metrics["mean_iou"], abs=0.005
    )


def test_a_semantic_run_on_overlapping_classes_names_the_flag(tmp_path):
    learner = Learner(LearnerConfig(data=write_chest(tmp_path), encoder_weights="none"))
    assert "--task multilabel" in learner.plan()


@pytest.mark.slow
def test_volumes(tmp_path):
    data, run, out = write_volumes(tmp_path / "data"), tmp_path / "run", tmp_path / "out"
    bad = truncate(data / "imagesTr/case_3.nii.gz")
    config = LearnerConfig(data=data, out=run, epochs=12, **SOLID)
    learner = interrupted_and_resumed(config)
    assert [fault.path for fault in learner.faults if fault.severity == "error"] == [bad]
    assert learner.metrics["cases"]["mean_dice"] > 0.85
    Learner(config.replace(out=tmp_path / "calm")).train()
    assert_same_weights(run, tmp_path / "calm")

    def stored_otherwise(volume):
        return volume.as_reoriented([[2, 1], [0, -1], [1, 1]])

    image, labels = (each.repeat(2, axis=2) for each in case(20))
    path = write_nifti(tmp_path / "thin.nii.gz", image, (1, 1, 1), stored_otherwise)
    assert status_of("predict", run, path, "--out", out) == 0
    written = nibabel.load(out / "thin.nii.gz")
    np.testing.assert_array_equal(written.affine, nibabel.load(path).affine)
    assert (nibabel.as_closest_canonical(written).get_fdata() == labels).mean() > 0.96
    assert status_of("evaluate", run, "--cases", out / "cases.csv") == 0
    again, first = rows_of(out / "cases.csv"), rows_of(run / "cases.csv")
    assert [float(row["dice"]) for row in again] == pytest.approx(
        [float(row["dice"]) for row in first], abs=0.01
    )
    assert {(row["class"], row["unit"]) for row in again} == {("front", "mm"), ("back", "mm")}


@pytest.mark.slow
def test_folds_make_equal_steps_score_every_case_once_and_are_averaged(tmp_path):
    data, run = write_volumes(tmp_path / "data", 6), tmp_path / "run"
    config = LearnerConfig(data=data, out=run, minutes=0.1, fold="all/2", **SOLID)
    learner = interrupted_and_resumed(config, after=1)
    assert len({fold["steps"] for fold in learner.metrics["folds"]}) == 1
    rows = rows_of(run / "cases.csv")
    assert (len(rows), len({row["image"] for row in rows}), {row["fold"] for row in rows}) == (
        12,
        6,
        {"1", "2"},
    )
    volume = case(9)[0].T
    *each, both = (
        Learner.from_bundle(folder).predict(volume, probabilities=True, runtime="onnx")
        for folder in (run / "fold-1", run / "fold-2", run)
    )
    np.testing.assert_allclose(both, np.mean(each, axis=0), atol=0.05)
    assert status_of("predict", run, data / "imagesTs", "--out", tmp_path / "out") == 0
    assert status_of("evaluate", run, "--cases", tmp_path / "again.csv") == 0
    assert len(rows_of(tmp_path / "again.csv")) == 12
    learner.predict(volume)
    learner.train()  # It finds its folds done, and then predicts with the new average.
    assert not learner._predictors and rows_of(run / "cases.csv") == rows


@pytest.mark.slow
def test_a_frozen_encoder_runs_once_for_each_image_and_a_resume_is_exact(tmp_path, monkeypatch):
    monkeypatch.setattr("tfrobust.segmentation.learner.job.write_bundle", lambda *_, **__: None)
    data, computed, compute = write_folder(tmp_path / "data", 8), [], Features._computed
    bad = truncate(data / "images/002.png")
    monkeypatch.setattr(Features, "_computed", lambda *given: computed.append(1) or compute(*given))
    options = {"encoder": "dinov2_small", "encoder_weights": "none", "resize": 32, "epochs": 3}
    config = LearnerConfig(data=data, out=tmp_path / "calm", batch_size=2, **options)
    learner = Learner(config)
    assert [fault.path for fault in learner.train().faults if fault.severity == "error"] == [bad]
    assert len(computed) == 7
    assert learner.validate()["mean_iou"] == pytest.approx(learner.metrics["mean_iou"], abs=0.01)
    assert learner.model(np.zeros((1, 50, 21, 3))).shape == (1, 50, 21, 3)
    interrupted_and_resumed(config.replace(out=tmp_path / "run", cache_megabytes=0))
    assert_same_weights(tmp_path / "run", tmp_path / "calm")
