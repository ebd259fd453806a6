"""Each private name of TensorFlow and Keras that we use is there."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.data.ops import readers

from tests.core.guards.files import numbers, read
from tests.core.training import builders
from tfrobust.core.guards.tfdata import pipeline_ops
from tfrobust.core.training import keras_private

Dataset = tf.data.Dataset
STEPS = {
    "_TensorSliceDataset": lambda d: Dataset.from_tensor_slices([1]),
    "_TensorDataset": lambda d: Dataset.from_tensors(1),
    "_RangeDataset": lambda d: d,
    "_RandomDataset": lambda d: Dataset.random(1),
    "TFRecordDatasetV2": lambda d: tf.data.TFRecordDataset(["absent"]),
    "TextLineDatasetV2": lambda d: tf.data.TextLineDataset(__file__),
    "FixedLengthRecordDatasetV2": lambda d: tf.data.FixedLengthRecordDataset(__file__, 1),
    "_TFRecordDataset": lambda d: readers._TFRecordDataset("absent"),
    "_TextLineDataset": lambda d: readers._TextLineDataset(__file__),
    "_FixedLengthRecordDataset": lambda d: readers._FixedLengthRecordDataset(__file__, 1),
    "CsvDatasetV2": lambda d: tf.data.experimental.CsvDataset("absent", [0]),
    "ParallelInterleaveDataset": lambda d: readers.ParallelInterleaveDataset(
        d, Dataset.range, 2, 1, False, None, None
    ),
    "_GroupByWindowDataset": lambda d: d.group_by_window(
        lambda n: n % 2, lambda _, w: w.batch(2), 2
    ),
    "_DirectedInterleaveDataset": lambda d: Dataset.sample_from_datasets([d, d], seed=1),
    "_ListDataset": lambda d: tf.data.experimental.from_list([1, 2]),
    "_MapAndBatchDataset": lambda d: d.apply(tf.data.experimental.map_and_batch(tf.abs, 2)),
    "_WindowDataset": lambda d: d.window(2),
    "DatasetV1Adapter": lambda d: tf.compat.v1.data.Dataset.range(4),
    "_CopyToDeviceDataset": lambda d: d.apply(tf.data.experimental.copy_to_device("/cpu:0")),
    "_ParseExampleDataset": lambda d: Dataset.from_tensors([b""]).apply(
        tf.data.experimental.parse_example_dataset({"n": tf.io.FixedLenFeature([], tf.int64, 7)})
    ),
    "_RebatchDataset": lambda d: d.batch(3).rebatch(2),
    "_MapDataset": lambda d: d.map(tf.abs),
    "_ParallelMapDataset": lambda d: d.map(tf.abs, 2),
    "_FilterDataset": lambda d: d.filter(lambda n: n > 1),
    "_TakeWhileDataset": lambda d: d.take_while(lambda n: n < 3),
    "_FlatMapDataset": lambda d: d.flat_map(Dataset.range),
    "_InterleaveDataset": lambda d: d.interleave(Dataset.range, 2),
    "_ParallelInterleaveDataset": lambda d: d.interleave(Dataset.range, 2, 2, 2),
    "_ShuffleDataset": lambda d: d.shuffle(3, seed=1),
    "_BatchDataset": lambda d: d.batch(2),
    "_ParallelBatchDataset": lambda d: d.batch(2, num_parallel_calls=2),
    "_PaddedBatchDataset": lambda d: d.map(tf.range).padded_batch(2, padding_values=np.int64(7)),
    "_UnbatchDataset": lambda d: d.batch(2).unbatch(),
    "CacheDataset": lambda d: d.cache(),
    "_OptionsDataset": lambda d: d.with_options(tf.data.Options()),
    "_PrefetchDataset": lambda d: d.prefetch(1),
    "_RepeatDataset": lambda d: d.repeat(2),
    "_TakeDataset": lambda d: d.take(2),
    "_SkipDataset": lambda d: d.skip(2),
    "_ShardDataset": lambda d: d.shard(2, 1),
    "_IgnoreErrorsDataset": lambda d: d.ignore_errors(),
    "_AssertCardinalityDataset": lambda d: d.apply(tf.data.experimental.assert_cardinality(5)),
    "_ZipDataset": lambda d: Dataset.zip({"a": d, "b": d}),
    "_ConcatenateDataset": lambda d: d.concatenate(d),
}


@pytest.mark.parametrize("name", pipeline_ops._READERS)
def test_each_step_is_recognised_and_rebuilt_to_give_the_same(name):
    dataset = STEPS[name](
        Dataset.range(5).map(lambda n: tf.gather(np.arange(5), n))
        if "Range" not in name
        else Dataset.range(5)
    )
    assert type(dataset).__name__ == name
    assert pipeline_ops.describe(dataset).kind != "opaque"
    has_own_tests = any(part in name for part in ("Record", "Csv", "_Window"))
    if not (has_own_tests or "Random" in name):
        rebuilt = [repr(batch.data) for batch in read(dataset.batch(1))[0]]
        assert rebuilt == [repr(batch) for batch in dataset.batch(1)]


def test_a_step_whose_attributes_have_moved_is_run_as_it_is():
    dataset = Dataset.range(4).map(lambda n: tf.gather([0, 1, 2], n)).take(4)
    del dataset._count
    batches, faults, _ = read(dataset.take(3).batch(2))
    assert pipeline_ops.describe(dataset).kind == "opaque"
    assert (numbers(batches), faults) == ([0, 1, 2], [])


def test_the_attributes_of_keras_callbacks(tmp_path):
    callbacks = [
        keras.callbacks.EarlyStopping(),
        keras.callbacks.ReduceLROnPlateau(),
        keras.callbacks.ModelCheckpoint(tmp_path / "model.keras"),
        keras.callbacks.TensorBoard(tmp_path),
    ]
    for callback in callbacks:
        callback.set_model(builders.built_model())
        callback.on_train_begin()
        assert set(keras_private.CALLBACK_STATE[type(callback)]) <= set(vars(callback))
        callback.on_train_end()
    assert callable(keras.Model._symbolic_build)


def test_the_variables_of_a_layer_and_of_an_optimizer():
    model = builders.built_model()
    layers = keras_private.layers_in(model)
    own = [each for layer in layers for each in keras_private.own_variables(layer)]
    assert set(map(id, own)) == set(map(id, model.variables))
    model.optimizer.build(model.trainable_variables)
    assert len(keras_private.optimized_variables(model.optimizer)) == 6
