"""A row that fails the step is named as its input knows it, once."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.core.guards.test_records import shard
from tfrobust import fit_robust

Generator = tf.keras.preprocessing.image.ImageDataGenerator
VALUES = np.where(np.arange(12) == 7, np.nan, np.arange(12) / 12).astype("float32")


class Arrays(keras.utils.PyDataset):
    def __init__(self, paths):
        super().__init__()
        self.paths, self.bs = paths, 4

    def __len__(self):
        return len(self.paths) // self.bs

    def __getitem__(self, index):
        x = np.stack([np.load(path) for path in self.paths[index * self.bs :][: self.bs]])
        return x, x

    def on_epoch_end(self):
        self.paths.reverse()


def files(folder):
    for number, value in enumerate(VALUES):
        np.save(folder / f"{number}.npy", [value])
    return Arrays([str(folder / f"{number}.npy") for number in range(12)])


def records(folder):
    texts = tf.data.TFRecordDataset(shard(folder / "a.rec", [b"%f" % each for each in VALUES]))
    return texts.shuffle(12).map(lambda text: (tf.strings.to_number([text]),) * 2).batch(4)


def flows(_):
    x = VALUES.reshape(12, 1, 1, 1)
    return zip(*(Generator().flow(x, batch_size=4, seed=1) for _ in range(2)), strict=True)


@pytest.mark.parametrize(
    ("make", "name", "item"), [(files, "7.npy", None), (records, "a.rec", 7), (flows, None, 7)]
)
def test_it_is_named_once_and_costs_nothing_else(tmp_path, make, name, item):
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False)
    history = fit_robust(model, make(tmp_path), epochs=2, verbose=0)
    found = [(fault.code, fault.path, fault.item) for fault in history.faults]
    assert found == [("non_finite", name and str(tmp_path / name), item)]
    assert [counts.samples for counts in history.counts] == [11, 11]
