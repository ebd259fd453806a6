"""A model gives one answer for a file and an array, through Keras, ONNX and the predictor."""

import dataclasses
import functools

import keras
import numpy as np
import onnxruntime
import pytest

from tests.segmentation.predict.builders import noise, predictor_of, threshold
from tfrobust import UsageError, export_onnx, load_model
from tfrobust.faults import FaultError
from tfrobust.segmentation.predict.preparation import Preparation
from tfrobust.serving import Predictor, save_model

BYTES = Preparation(depth="uint8")
UNIT = Preparation(depth="float32", full_scale=1.0)
VOLUMES = Preparation(depth="float32", full_scale=1.0, per_volume=True)
SHRUNK = BYTES.resizing((12, 16), (32, 32))
SQUEEZED = BYTES.resizing((12, 16))
IMAGE = noise(1, 40, 56, 1)


def logits_of(predictor, images):
    """The first logit is 0, so the probabilities tell the second."""
    scores = predictor.predict(images, probabilities=True).astype(np.float64)
    return np.log(scores[..., 1] / scores[..., 0])


@pytest.fixture(scope="module")
def ways(tmp_path_factory):
    """Returns each way to run a model that shows the pixels it is given, as a 256th of a logit."""

    @functools.cache
    def build(preparation):
        folder, gain = tmp_path_factory.mktemp("model"), 1 if preparation.full_scale == 1 else 256
        kernel = keras.initializers.Constant([[[[0, 1 / gain]]]])
        images = keras.Input((None, None, 1))
        network = keras.Model(images, keras.layers.Conv2D(2, 1, kernel_initializer=kernel)(images))
        save_model(preparation.around(network), folder / "model.keras")
        model = load_model(folder / "model.keras")
        export_onnx(model, folder / "model.onnx")
        session = onnxruntime.InferenceSession(folder / "model.onnx")
        assert session.get_outputs()[0].shape == ["batch", "height", "width", 2]
        runs = [
            lambda x: np.asarray(model(x.astype("f")))[..., 1],
            lambda x: session.run(["logits"], {"image": x.astype("f")})[0][..., 1],
            functools.partial(logits_of, Predictor.from_keras(model)),
            functools.partial(logits_of, Predictor.from_onnx(folder / "model.onnx")),
        ]
        return lambda x: [run(x) * gain for run in runs]

    return build


def assert_all_see(results, expected, tolerance=0.01):
    for result in results:
        np.testing.assert_allclose(result, expected[..., 0], atol=tolerance)


@pytest.mark.parametrize(
    "given", [IMAGE, IMAGE.astype("f"), IMAGE / 255, IMAGE.astype(np.uint16) * 257]
)
def test_another_range_is_brought_to_that_of_training(ways, given):
    assert_all_see(ways(BYTES)(given), IMAGE)
    if given.dtype != np.float32:
        assert_all_see(ways(UNIT)(given), IMAGE / 255, 1e-4)


@pytest.mark.parametrize("dark", [IMAGE // 128, (IMAGE // 128).astype("f"), IMAGE / 64, IMAGE * 0])
def test_a_dark_image_stays_dark(ways, dark):
    assert_all_see(ways(BYTES)(dark), dark)


def test_an_image_that_overshoots_white_is_left_alone(ways):
    assert_all_see(ways(BYTES)(IMAGE + 20.0), IMAGE + 20.0)


@pytest.mark.parametrize("missing", [np.nan, np.inf, -3e38])
def test_missing_pixels_are_filled_with_the_mean(ways, missing):
    given, expected = IMAGE.astype("f"), IMAGE.astype("f")
    given[:, :5], expected[:, :5] = missing, IMAGE[:, 5:].mean()
    assert_all_see(ways(BYTES)(given), expected)


def test_a_batch_is_scaled_as_one_volume(ways):
    volume = noise(4, 20, 24, 1) * np.arange(1.0, 5).reshape(4, 1, 1, 1)
    expected = (volume - volume.mean()) / volume.std()
    for given in (volume, volume * 27 - 1000, expected):
        assert_all_see(ways(VOLUMES)(given), expected, 1e-4)


@pytest.mark.parametrize("preparation", [SHRUNK, SQUEEZED])
@pytest.mark.parametrize("size", [(32, 32), (97, 130), (9, 7)])
def test_a_saved_model_resizes_as_the_predictor_does(ways, preparation, size):
    *others, last = ways(preparation)(noise(1, *size, 1))
    assert_all_see(others, last[..., None], 0.05)


def predictor_with(preparation, run=threshold, channels=1):
    runtime = predictor_of(run, channels=channels)._runtime
    return Predictor(dataclasses.replace(runtime, preparation=preparation))


@pytest.mark.parametrize(
    ("preparation", "size", "seen"),
    [(SHRUNK, (320, 64), (120, 32)), (SHRUNK, (16, 16), (6, 8)), (SQUEEZED, (320, 64), (12, 16))],
)
def test_only_a_planned_size_keeps_the_scale(preparation, size, seen):
    shapes = []
    predictor = predictor_with(preparation, lambda x: shapes.append(x.shape[1:3]) or threshold(x))
    assert predictor.predict(noise(*size)).shape == size and shapes == [seen]


def test_grey_colour_and_opacity_are_converted_as_in_files():
    grey = IMAGE[0]
    forms = grey[..., 0], grey.repeat(3, -1), np.dstack([grey, grey, grey, grey * 0 + 255])
    for channels in (1, 3):
        predictor = predictor_with(BYTES, lambda x: threshold(x[..., -1:]), channels)
        for image in forms:
            np.testing.assert_array_equal(predictor.predict(image), grey[..., 0] > 127)


@pytest.mark.parametrize(
    ("preparation", "image", "cause"),
    [
        (BYTES, IMAGE / 127.5 - 1, "raw pixel values"),
        (BYTES, noise(8, 8, 4), "opacity"),
        (VOLUMES, IMAGE[0], "whole volume"),
    ],
)
def test_what_cannot_be_known_is_refused(preparation, image, cause):
    with pytest.raises(UsageError, match=cause):
        predictor_with(preparation).predict(image)


def test_an_image_without_a_measurement_gets_no_mask():
    with pytest.raises(FaultError, match="NaN"):
        predictor_with(BYTES).predict(np.full((4, 4), np.nan))
