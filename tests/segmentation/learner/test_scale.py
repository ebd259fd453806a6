"""A `resize` that the plan chose is a scale."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from tests.segmentation.inputs.folders import write_folder
from tests.segmentation.learner.runs import tiny_config
from tests.segmentation.learner.test_plan import POLYPS, planned
from tfrobust import Learner, LearnerConfig, load_model
from tfrobust.segmentation.learner import assembly
from tfrobust.serving import read_bundle

RELEASED = Path(__file__).parents[2] / "released/version_2"


def test_only_the_plans_own_size_is_a_scale():
    config = planned(POLYPS)
    assert config.resize_from == POLYPS.size
    assert planned(POLYPS, resize=config.resize).resize_from is None
    assert config.replace(resize=64).resize_from is None
    assert config.replace(resize=config.resize, epochs=2).resize_from == POLYPS.size


@pytest.mark.slow
def test_training_and_every_prediction_shrink_each_size_alike(tmp_path):
    data = write_folder(tmp_path / "data", 8)
    config = tiny_config(data, tmp_path / "run", epochs=1, resize=24, resize_from=48)
    learner = Learner(config)
    learner.train()
    source = assembly.build_source(config, learner._data, learner.model)
    for each in learner._data.pairs("train"):
        assert source._sizes[each.pair] == (each.height // 2, each.width // 2)

    bands = learner.model.input.shape[-1]
    scene = np.random.default_rng(0).integers(0, 255, (1, 100, 140, bands)).astype("float32")
    bundle = read_bundle(shutil.copy(tmp_path / "run/bundle.zip", tmp_path / "moved.zip"))
    assert bundle.preparation.resized(scene[0]).shape[:2] == (50, 70)
    bundle.export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.get_modelmeta().custom_metadata_map["resize"] == "null"
    expected = bundle.predictor("onnx").predict(scene, probabilities=True)
    for logits in session.run(None, {"image": scene})[0], load_model(tmp_path / "run")(scene):
        scores = np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)
        np.testing.assert_allclose(scores, expected, atol=1e-4)
    tuned = Learner.from_bundle(tmp_path / "moved.zip", LearnerConfig(data=data))
    assert tuned.config.resize_from == (48, 48)
    for each in learner, tuned:
        np.testing.assert_allclose(each.predict(scene, probabilities=True), expected, atol=1e-4)


def test_a_released_bundle_keeps_its_one_size_until_it_is_given_a_scale(tmp_path):
    with zipfile.ZipFile(RELEASED / "run/bundle.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["manifest.json"]) | {"resize": [8, 8]}
    with zipfile.ZipFile(path := tmp_path / "bundle.zip", "w") as archive:
        for name, content in (members | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, content)
    scene = np.zeros((64, 96, 1), "float32")
    assert read_bundle(path).predictor("onnx").preparation.resized(scene).shape == (8, 8, 1)
    model = Learner.from_bundle(path, LearnerConfig(resize_from=16)).model
    assert model.get_layer("preparation")(np.zeros((1, 64, 96, model.input.shape[3]))).shape[
        1:3
    ] == (32, 48)
