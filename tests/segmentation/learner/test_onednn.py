import os

import cv2
import keras
import numpy as np
import pytest
import tensorflow as tf

from tfrobust import LearnerConfig
from tfrobust.segmentation.learner import onednn
from tfrobust.segmentation.networks import lone_images


@pytest.fixture
def gains(monkeypatch, tmp_path):
    """What the measurements of this machine will give, each once."""
    monkeypatch.setenv("TFROBUST_CACHE", str(tmp_path))
    monkeypatch.delenv(onednn.VARIABLE, raising=False)
    monkeypatch.setattr(onednn, "_measured_gain", (values := []).pop)
    return values


def chosen(**keys):
    onednn.choose_onednn(LearnerConfig(**keys))
    return os.environ.pop(onednn.VARIABLE, None)


@pytest.mark.parametrize(("gain", "setting"), [(1.3, "1"), (1.05, None)])
def test_a_timed_run_measures_once(gains, gain, setting):
    gains.append(gain)
    assert [chosen(minutes=2), chosen(dims=3)] == [setting] * 2
    assert not gains


def test_a_choice_or_a_repeatable_run_is_not_measured(gains):
    assert [chosen(epochs=3), chosen(minutes=0.5)] == [None, None]
    assert chosen(dims=3, deterministic=True) is None
    assert [chosen(onednn=True), chosen(onednn=False, minutes=2)] == ["1", "0"]
    os.environ[onednn.VARIABLE] = "0"
    assert chosen(minutes=2) == "0"


@pytest.mark.slow
def test_both_kernels_can_be_timed():
    assert 0 < onednn._measured_gain() < np.inf


@pytest.mark.parametrize(
    ("setting", "has_avx512", "gpus", "are_slow"),
    [("1", False, 0, True), ("0", False, 0, False), ("1", True, 0, False), ("1", False, 1, False)],
)
def test_only_the_slow_kernel_is_avoided(monkeypatch, setting, has_avx512, gpus, are_slow):
    monkeypatch.setenv(onednn.VARIABLE, setting)
    monkeypatch.setattr(cv2, "checkHardwareSupport", lambda _: has_avx512)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: ["GPU"] * gpus)
    assert lone_images.are_slow() is are_slow


@pytest.mark.parametrize(("count", "computed"), [(1, 2), (2, 2), (3, 3)])
def test_doubling_a_lone_image_changes_no_output(count, computed):
    images, seen = np.random.normal(size=(count, 4, 4, 2)).astype("float32"), []
    normalise = keras.layers.BatchNormalization()

    def model(batch, **options):
        seen.append(len(batch))
        return normalise(batch, **options)

    outputs = lone_images.at_least_two(model, images, training=True)
    np.testing.assert_allclose(outputs, normalise(images, training=True), atol=1e-5)
    assert seen == [computed]
