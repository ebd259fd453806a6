import re

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from tests.segmentation.learner.runs import status_of, tiny_config
from tfrobust import Learner, load_model
from tfrobust.segmentation.export.tflite import tflite_function


def run_file(path, images):
    if path.suffix == ".tflite":
        assert path.read_bytes()[4:8] == b"TFL3"
        return tflite_function(path.read_bytes())(images)
    return onnxruntime.InferenceSession(path).run(None, {"image": images})[0]


def image_of(trained):
    return np.asarray(Image.open(trained.data / "images/000.png"), "f")[None, :27]


def test_tflite_computes_what_keras_does(trained, tmp_path, capsys):
    assert status_of("export", trained.out, "--out", tmp_path / "a.tflite") == 0
    assert re.search(r"verified.*\nSize: [\d.]+ MB.* ms", capsys.readouterr().out)
    image = image_of(trained)
    np.testing.assert_allclose(
        run_file(tmp_path / "a.tflite", image), trained.learner.model(image), atol=1e-3
    )


@pytest.mark.parametrize("name", ["a.onnx", "a.tflite"])
@pytest.mark.sampled(2)
def test_int8_says_what_it_costs(trained, tmp_path, capsys, name):
    assert status_of("export", trained.out, "--out", tmp_path / name, "--int8") == 0
    said, image = capsys.readouterr().out, image_of(trained)
    before, after = map(float, re.search(r"([\d.]+) in float32, ([\d.]+) in int8", said).groups())
    assert before == pytest.approx(trained.learner.metrics["mean_iou"], abs=0.002)
    assert after > before - 0.1 and "verified" not in said
    logits, exact = run_file(tmp_path / name, image), np.asarray(trained.learner.model(image))
    assert (logits.argmax(-1) == exact.argmax(-1)).mean() > 0.9 and np.abs(
        logits - exact
    ).max() > 1e-3


@pytest.mark.slow
def test_no_flips_leaves_out_the_mirror_image(trained, tmp_path):
    Learner(tiny_config(trained.data, tmp_path / "run", epochs=1, average_flips=True)).train()
    assert status_of("export", tmp_path / "run", "--out", tmp_path / "a.onnx", "--no-flips") == 0
    image = image_of(trained)
    plain, mirrored = (run_file(tmp_path / "a.onnx", each) for each in (image, image[:, :, ::-1]))
    averaged = load_model(tmp_path / "run")(image)
    np.testing.assert_allclose((plain + mirrored[:, :, ::-1]) / 2, averaged, atol=1e-3)
    assert np.abs(plain - averaged).max() > 0.01


def test_int8_needs_a_run(trained, tmp_path, capsys):
    assert (
        status_of("export", trained.out / "model.keras", "--out", tmp_path / "a.onnx", "--int8")
        == 2
    )
    assert "Name the run folder" in capsys.readouterr().err and not list(tmp_path.iterdir())
