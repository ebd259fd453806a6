"""Every sample of a run is counted once, under its own identity."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tifffile

from tests.core.training import builders
from tfrobust import FaultLog, TooManyFaults, fit_robust, segmentation_dataset


def flaky(count, fails):
    images, labels = builders.arrays(count)

    def load(number):
        if fails(number):
            raise OSError("planted")
        return images[number], labels[number]

    def sample(number):
        image, label = tf.numpy_function(load, [number], (tf.float32, tf.int32))
        return tf.ensure_shape(image, (4, 4, 2)), tf.ensure_shape(label, ())

    return tf.data.Dataset.range(count).map(sample).batch(8)


@pytest.mark.costly
def test_reads_that_fail_now_and_then_do_not_add_up():
    epoch = [0]
    clock = keras.callbacks.LambdaCallback(on_epoch_begin=lambda n, logs: epoch.__setitem__(0, n))
    data = flaky(40, lambda number: number % 8 == epoch[0])
    log = FaultLog(echo=False)
    history = fit_robust(
        builders.make_model(), data, epochs=4, callbacks=[clock], fault_log=log, verbose=0
    )
    assert sorted(fault.item for fault in log) == [n for n in range(40) if n % 8 < 4]
    assert [counts.samples for counts in history.counts] == [35] * 4


def test_each_bad_slice_of_a_stack_counts_toward_the_limit(tmp_path):
    images = np.random.default_rng(0).random((30, 8, 8), "float32")
    masks = (images > 0.5).astype("uint8")
    images[::2] = np.nan
    for kind, pixels in (("images", images), ("masks", masks)):
        (tmp_path / kind).mkdir()
        tifffile.imwrite(tmp_path / kind / "stack.tif", pixels, photometric="minisblack")
    model = builders.compiled(keras.Sequential([keras.layers.Conv2D(2, 1)]))
    with pytest.raises(TooManyFaults, match="10 of 30 samples") as stop:
        fit_robust(model, segmentation_dataset(tmp_path), verbose=0)
    assert {fault.item for fault in stop.value.faults} == set(range(0, 30, 2))
