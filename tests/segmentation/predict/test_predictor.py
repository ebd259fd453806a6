import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tests.segmentation.predict.builders import noise, predictor_of, threshold
from tfrobust import UsageError, create_model
from tfrobust.faults import FaultError
from tfrobust.serving import Predictor

sizes = st.tuples(st.integers(1, 70), st.integers(1, 70))


@given(size=sizes, output=st.none() | sizes, tile=st.integers(8, 40), fixed=st.booleans())
def test_tiles_give_what_the_whole_image_gives(size, output, tile, fixed):
    def run(images):
        assert images.shape[1:3] == (tile, tile) if fixed else max(images.shape[1:3]) <= tile
        return threshold(images)

    image = noise(*size, 1)
    predictor = predictor_of(run, size=(tile, tile) if fixed else (None, None), tile_size=tile)
    wanted = tf.nn.softmax(tf.image.resize(threshold(image), output or size)).numpy()
    got = predictor.predict(image, probabilities=True, output_size=output)
    np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_a_real_network_shows_no_seams():
    model = create_model("unet", num_classes=3, in_channels=1, filters=2, depth=1)
    image = noise(300, 333, 1) / 255
    tiled = Predictor.from_keras(model, tile_size=128).predict(image, probabilities=True)
    np.testing.assert_allclose(tiled, tf.nn.softmax(model(image[None])[0]), atol=1e-5)


def test_tiles_that_disagree_are_blended():
    levels = iter(range(9))
    predictor = predictor_of(lambda x: np.full((*x.shape[:3], 2), next(levels), "f"), tile_size=256)
    logits = np.full((500, 500), np.nan)
    for rows, columns, block in predictor.logits(np.zeros((500, 500))):
        logits[rows, columns] = block[..., 0]
    assert (logits[0, 0], logits[-1, -1]) == (0, 8)
    assert max(np.abs(np.diff(logits, axis=axis)).max() for axis in (0, 1)) < 0.05


@pytest.mark.parametrize("resize", [None, (32, 32)])
def test_memory_stays_bounded_with_many_classes(resize):
    def run(images):
        return np.zeros((*images.shape[:3], 64), "f")

    image = noise(2000, 700)
    tracemalloc.start()
    predictor_of(run, classes=64, tile_size=256, resize=resize).predict(image)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < image.size * 64 * 4 / 3


def test_the_model_sees_the_scale_of_training():
    seen = []
    predictor = predictor_of(lambda x: seen.append(x.shape) or threshold(x), resize=(8, 16))
    image = np.zeros((40, 64), np.uint8)
    image[:, 32:] = 255
    np.testing.assert_array_equal(predictor.predict(image), image // 255)
    assert seen == [(1, 8, 16, 1)]


def test_a_batch_and_a_fixed_batch_size():
    def run(images):
        assert len(images) == 4
        return threshold(images)

    images = noise(3, 5, 6, 1)
    np.testing.assert_array_equal(predictor_of(run, batch=4).predict(images), images[..., 0] > 127)


def test_a_model_that_needs_multiples_of_its_stride_gets_them():
    images = keras.Input((None, None, 1))
    below = keras.layers.UpSampling2D(4)(keras.layers.MaxPooling2D(4)(images))
    logit = keras.layers.Concatenate()([below, images])[..., 1:] - 127.5
    image = noise(37, 50)
    got = Predictor.from_keras(keras.Model(images, logit)).predict(image)
    np.testing.assert_array_equal(got, image > 127)


def test_coarse_logits_are_enlarged_in_place():
    image = np.zeros((50, 70), np.uint8)
    image[20:, 40:] = 255
    got = predictor_of(lambda x: threshold(x[:, 1::2, 1::2])).predict(image)
    np.testing.assert_array_equal(got, image // 255)


def test_an_error_of_the_model_propagates():
    with pytest.raises(ZeroDivisionError):
        predictor_of(lambda _: 1 / 0).predict(noise(4, 4))


def test_nothing_is_made_of_nan():
    with pytest.raises(FaultError, match="the image has NaN"):
        predictor_of(threshold).predict(np.full((4, 4), np.nan))
    with pytest.raises(FaultError, match="output is NaN"):
        predictor_of(lambda x: threshold(x) * np.nan).predict(noise(4, 4))


@pytest.mark.parametrize("shape", [(4, 4, 3), (0, 4, 1), (4,), (0, 4, 4, 1)])
def test_a_wrong_shape(shape):
    with pytest.raises(UsageError, match=r"\(height, width, 1\)"):
        predictor_of(threshold).predict(np.zeros(shape))


@pytest.mark.parametrize("size", [(None, None), (None, None, None)])
def test_a_result_of_no_size_is_refused(size):
    with pytest.raises(UsageError, match="output_size"):
        predictor_of(threshold, size=size).predict(noise(4, 8, 8, 1), output_size=(0, 0))
