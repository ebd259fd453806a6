"""Each row knows which sample it is, and a fault is put on the file that caused it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tifffile
from PIL import Image

from tests.core.guards.files import decode, numbers, read, write_pairs
from tfrobust import FaultLog, FaultPolicy, TooManyFaults, guarded_map
from tfrobust.core.training.adapters.arguments import adapter_for
from tfrobust.faults import Accountant, SampleId

Dataset = tf.data.Dataset
slices = Dataset.from_tensor_slices


def samples(batches):
    return [sample for batch in batches for sample in batch.samples]


PIPELINES = {
    "shuffle": lambda rows: slices(rows).shuffle(20).batch(6),
    "batches shuffled": lambda rows: slices(rows).batch(3).shuffle(9).map(lambda x: x * 1),
    "enumerate": lambda rows: slices(rows).shuffle(20).enumerate().map(lambda _, x: x).batch(6),
    "concatenate": lambda rows: slices(rows[:8]).concatenate(slices(rows[8:])).shuffle(9).batch(6),
    "filter": lambda rows: slices(rows).skip(1).filter(lambda x: x % 3 > 0).repeat(2).batch(6),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_an_element_is_known_by_its_position_in_the_source(name):
    batches, _, adapter = read(PIPELINES[name](np.arange(20)))
    assert samples(batches) == [SampleId(None, number) for number in numbers(batches)] != []
    assert adapter.has_stable_ids


@pytest.mark.parametrize("nest", [lambda x: x, lambda x: [x, x], lambda x: {"a": x}])
@pytest.mark.parametrize("y", [None, np.arange(20)])
def test_a_row_of_arrays_is_known_by_its_position_and_packed_as_keras_packs_it(nest, y):
    x, account = nest(np.arange(20)), Accountant().account("training")
    adapter = adapter_for(x, y, None, batch_size=6, steps=None, shuffle=True, account=account)
    batches = list(adapter.read(0))
    rows = [int(row) for batch in batches for row in tf.nest.flatten(batch.data)[0]]
    assert [sample.item for sample in samples(batches)] == rows != sorted(rows)
    expected = keras.tree.lists_to_tuples(keras.utils.pack_x_y_sample_weight(x, y))
    tf.nest.assert_same_structure(batches[0].data, expected)


def test_zipped_files_are_one_sample(tmp_path):
    images, masks = write_pairs(tmp_path, 4)
    pairs = Dataset.zip((slices(images).map(decode), slices(masks).map(decode))).batch(3)
    assert samples(read(pairs)[0]) == [
        SampleId(image, None, (mask,)) for image, mask in zip(images, masks, strict=True)
    ]


def test_samples_that_share_a_file_are_its_items(tmp_path):
    (path,), _ = write_pairs(tmp_path, 1)

    def load(name, number):
        return tf.cast(decode(name)[0, 0, 0], tf.int64) + tf.gather(np.arange(44), number)

    listed = slices(([path] * 40, np.arange(6, 46))).shuffle(40)
    computed = Dataset.range(6, 46).map(lambda number: (path, number))
    for source in (listed, computed):
        _, faults, _ = read(source.map(load).batch(4))
        assert sorted((fault.path, fault.item) for fault in faults) == [(path, 44), (path, 45)]
    with pytest.raises(TooManyFaults):
        read(slices(([path] * 60, np.arange(14, 74))).map(load).batch(4))
    twice = read(slices([path] * 2).map(decode).batch(2))[0]
    assert samples(twice) == [SampleId(path)] * 2


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("kind", ["python", "numpy_function"])
def test_the_file_at_fault_is_named_whatever_decodes_it(tmp_path, kind, side):
    files = [[str(tmp_path / f"{n}.{ending}") for n in range(4)] for ending in ("tif", "raw")]
    for image, mask in zip(*files, strict=True):
        tifffile.imwrite(image, np.zeros((40, 40), np.uint8))
        np.zeros(1600, np.uint8).tofile(mask)
    with open(files[side][0], "r+b") as file:
        file.truncate(700)

    def load(image, mask):
        return tifffile.imread(image.decode()) + np.fromfile(mask, np.uint8).reshape(40, 40)

    if kind == "python":
        loaded = guarded_map(slices(tuple(files)), load)
    else:
        loaded = slices(tuple(files)).map(lambda *pair: tf.numpy_function(load, pair, tf.uint8))
    (fault,) = read(loaded.batch(2))[1]
    assert (fault.path, fault.related) == (files[side][0], (files[1 - side][0],))


def test_a_file_whose_name_is_computed_in_python_is_named(tmp_path):
    images, masks = write_pairs(tmp_path, 4)
    Image.fromarray(np.random.default_rng(0).integers(255, size=(9, 9), dtype="u1")).save(masks[2])
    with open(masks[2], "r+b") as file:
        file.truncate(70)
    log = FaultLog(echo=False)

    def load(path):
        return [np.array(Image.open(each)) for each in (path, path.replace(".png", "-mask.png"))]

    assert len(list(guarded_map(slices(images), load, fault_log=log))) == 3
    assert [(fault.path, fault.related) for fault in log] == [(masks[2], (images[2],))]


def test_a_sample_that_later_reads_well_no_longer_counts():
    epoch = tf.Variable(0, dtype=tf.int64)

    def load(number):
        return tf.gather([1], tf.cast(number % 10 == epoch, tf.int32))

    log = FaultLog(echo=False)
    dataset = guarded_map(Dataset.range(60).shuffle(60), load, fault_log=log, policy=FaultPolicy())
    for _ in range(10):
        assert len(list(dataset)) == 54
        epoch.assign_add(1)
    assert sorted(fault.item for fault in log) == list(range(60))
