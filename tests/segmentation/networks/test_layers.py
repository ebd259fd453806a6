"""The fast layers compute what the stock ones do."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfrobust.segmentation.networks.layers.convolution import FastConv2D
from tfrobust.segmentation.networks.layers.normalization import FusedBatchNormalization
from tfrobust.segmentation.networks.layers.resampling import MaxPool, Upsample

SIZES = [(1, 1), (5, 8), (6, 7)]


def noise(*shape, seed=0):
    return tf.constant(np.random.default_rng(seed).normal(size=shape), tf.float32)


def values_and_gradients(function, images, weights=()):
    with tf.GradientTape() as tape:
        tape.watch(images)
        outputs = function(images)
    return outputs, *tape.gradient(outputs, [images, *weights], noise(*outputs.shape, seed=1))


def assert_alike(ours, stock, images):
    for layer in ours, stock:
        layer.build(images.shape)
    stock.set_weights(ours.get_weights())
    got = values_and_gradients(lambda x: ours(x, training=True), images, ours.trainable_weights)
    wanted = values_and_gradients(
        lambda x: stock(x, training=True), images, stock.trainable_weights
    )
    for pair in zip(got, wanted, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("width", [2, 7])
def test_convolution(size, width):
    options = {"padding": "same", "use_bias": False}
    layers = FastConv2D(width, 3, **options), keras.layers.Conv2D(width, 3, **options)
    assert_alike(*layers, noise(2, *size, 4))


@pytest.mark.parametrize("size", SIZES)
def test_pooling(size):
    layers = MaxPool(2, padding="same"), keras.layers.MaxPooling2D(2, padding="same")
    assert_alike(*layers, noise(2, *size, 3))


def test_tied_pixels_share_one_gradient():
    flat = tf.ones((1, 3, 3, 1))
    _, gradient = values_and_gradients(lambda x: MaxPool(2, padding="same")(x, training=True), flat)
    np.testing.assert_allclose(np.sum(gradient), np.sum(noise(1, 2, 2, 1, seed=1)), rtol=1e-5)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("method", ["nearest", "bilinear"])
def test_upsampling(size, method):
    coarse = noise(2, *((side + 1) // 2 for side in size), 3)
    like = tf.zeros((2, *size, 1))

    def stock(images):
        return tf.image.resize(images, 2 * tf.shape(images)[1:3], method)[:, : size[0], : size[1]]

    got = values_and_gradients(lambda x: Upsample(interpolation=method)([x, like]), coarse)
    for pair in zip(got, values_and_gradients(stock, coarse), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)


def test_normalisation():
    ours, stock = (
        FusedBatchNormalization(momentum=0.9),
        keras.layers.BatchNormalization(momentum=0.9),
    )
    assert_alike(ours, stock, 3 + 2 * noise(4, 16, 16, 3))
    for pair in zip(ours.get_weights(), stock.get_weights(), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-3)


def test_frozen_normalisation_uses_and_keeps_its_statistics():
    layer, images = FusedBatchNormalization(trainable=False), 3 + noise(2, 4, 4, 3)
    np.testing.assert_allclose(layer(images, training=True), images, rtol=1e-3)
    assert not layer.moving_mean.numpy().any()


def test_a_replica_with_no_samples_leaves_the_statistics_alone():
    layer = FusedBatchNormalization(momentum=0.9)
    layer(tf.zeros((0, 4, 4, 3)), training=True)
    np.testing.assert_array_equal(layer.moving_variance, np.ones(3))
    np.testing.assert_array_equal(layer.moving_mean, np.zeros(3))
