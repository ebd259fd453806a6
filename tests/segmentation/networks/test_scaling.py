import keras
import numpy as np
import pytest

from tfrobust import export_onnx, onnx_backend
from tfrobust.models import input_scaling, with_input_scaling

RAW = np.random.default_rng(0).uniform(0, 65535, (1, 4, 6, 2)).astype("float32")
SCALING = {"mean": [30000.0, 5.0], "std": [20000.0, 0.0]}
SCALED = (RAW - [30000, 5]) / [20000, 1]


class Doubler(keras.Model):
    def call(self, images):
        return {"logits": 2 * images, "extra": images}


def two_outputs():
    images = keras.Input((4, 6, 2))
    outputs = [keras.layers.Rescaling(n, name=name)(images) for n, name in ((1, "a"), (2, "b"))]
    return keras.Model([images], outputs)


@pytest.mark.parametrize(
    ("build", "output"),
    [
        (Doubler, "logits"),
        (two_outputs, "b"),
        (two_outputs, 1),
        (lambda: keras.Sequential([keras.layers.Rescaling(2)]), None),
        (lambda: keras.Sequential([keras.Input((None, None, 2)), keras.layers.Rescaling(2)]), None),
    ],
)
def test_any_kind_of_model_takes_raw_pixels(build, output):
    model = with_input_scaling(build(), **SCALING, logits_output=output)
    np.testing.assert_allclose(model(RAW), 2 * SCALED, rtol=1e-5)
    assert input_scaling(model) == {"mean": [30000, 5], "std": [20000, 1]}


def test_a_fixed_size_is_kept():
    model = with_input_scaling(two_outputs(), **SCALING, logits_output="a")
    assert model.input_shape == (None, 4, 6, 2)


@pytest.mark.parametrize("output", [None, "c"])
def test_the_outputs_are_listed_when_none_is_chosen(output):
    with pytest.raises(ValueError, match="holds the logits: a, b"):
        with_input_scaling(two_outputs(), **SCALING, logits_output=output)


def test_other_channels_are_refused():
    with pytest.raises(ValueError, match="takes 2 channels, and the images have 1"):
        with_input_scaling(two_outputs(), mean=[0], std=[1])


def test_flips_are_averaged_in_prediction_and_in_onnx_but_not_in_training(tmp_path):
    network = keras.Sequential([keras.Input((None, None, 1)), keras.layers.Conv2D(2, 3, 1, "same")])
    model = with_input_scaling(network, mean=[0], std=[1], average_flips=True)
    images = np.random.default_rng(0).normal(size=(3, 4, 5, 1)).astype("float32")
    mean = (network(images) + network(images[:, :, ::-1])[:, :, ::-1]) / 2
    export_onnx(model, tmp_path / "model.onnx")
    for logits in model(images), onnx_backend.run_model(tmp_path / "model.onnx", images)[0]:
        np.testing.assert_allclose(logits, mean, atol=1e-5)
    np.testing.assert_array_equal(model(images, training=True), network(images))
