"""A fault is remembered for the whole run, but the data and the threads behind it are not."""

import gc
import traceback
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfrobust import FaultLog, fit_robust, guarded_map

Dataset = tf.data.Dataset


def iterators():
    gc.collect()
    return sum(issubclass(type(each), tf.data.Iterator) for each in gc.get_objects())


@pytest.mark.parametrize("batch_size", [None, 4])
def test_a_failed_graph_function_leaves_no_iterator(batch_size):
    texts = Dataset.from_tensor_slices(["1", "1", "1", "x"] * 5)
    texts = texts.batch(batch_size) if batch_size else texts
    log, before = FaultLog(echo=False), iterators()
    numbers = guarded_map(texts, tf.strings.to_number, fault_log=log)
    assert sum(float(np.sum(each)) for each in numbers) == 15
    assert (len(log), iterators()) == (5, before)


def test_the_arrays_of_failed_python_calls_are_freed():
    arrays = []

    def parse(number):
        pixels = np.zeros(4, np.float32)
        arrays.append(weakref.ref(pixels))
        if number % 2:
            raise ValueError("planted")
        return pixels + 1

    def load(number):
        try:
            return parse(number)
        except ValueError as error:
            raise RuntimeError("cannot be parsed") from error

    log = FaultLog(echo=False)
    loaded = guarded_map(
        Dataset.range(100), load, output_signature=tf.TensorSpec([4]), fault_log=log
    )
    assert (len(list(loaded)), len(log)) == (50, 50)
    gc.collect()
    assert sum(each() is not None for each in arrays) <= 10


def test_a_bug_keeps_its_traceback_behind_a_shuffle():
    def load(number):
        return {}["misspelt"]

    loaded = guarded_map(Dataset.range(300), load, output_signature=tf.TensorSpec([1])).shuffle(
        300, seed=0
    )
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(KeyError, match="misspelt") as raised:
        fit_robust(model, loaded.batch(4).map(lambda x: (x, x)), verbose=0)
    assert traceback.extract_tb(raised.value.__traceback__)[-1].name == "load"
