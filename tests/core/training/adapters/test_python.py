"""A `PyDataset`, an image flow and a zip of flows lose only their bad samples, and name them."""

import errno

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

from tests.core.guards.files import adapter_of, empty, numbers, read, write_pairs
from tfrobust import UsageError, evaluate_robust, fit_robust, guarded_map
from tfrobust.faults import SampleId

Generator = tf.keras.preprocessing.image.ImageDataGenerator
FLOW = {"target_size": (4, 4), "color_mode": "grayscale", "batch_size": 5, "seed": 1}


class Pairs(keras.utils.PyDataset):
    """As tutorials write one: lists of files, an order of its own, and a decoder that is silent."""

    def __init__(self, images, masks, **options):
        super().__init__(**options)
        self.images, self.masks, self.batch_size = images, np.array(masks), 5
        self.order = np.arange(len(images))[::-1]

    def __len__(self):
        return -(-len(self.images) // self.batch_size)

    def __getitem__(self, index):
        rows = self.order[index * self.batch_size : (index + 1) * self.batch_size]
        return tuple(
            np.stack([self.load(side[n]) for n in rows]) for side in (self.images, self.masks)
        )

    def load(self, path):
        return np.asarray(Image.open(path))


@pytest.mark.parametrize("workers", [1, 2])
def test_a_data_set_that_shows_its_files_loses_one(tmp_path, workers):
    images, masks = write_pairs(tmp_path)
    empty(masks[8], images[0])
    batches, faults, adapter = read(Pairs(images, masks, workers=workers))
    assert numbers(batches, 0) == numbers(batches, 1) == [11, 10, 9, 7, 6, 5, 4, 3, 2, 1]
    assert [(fault.path, fault.related) for fault in faults] == [
        (masks[8], (images[8],)),
        (images[0], ()),
    ]
    assert adapter.account.dropped == 2


@pytest.mark.parametrize(
    ("error", "severities"),
    [(OSError(errno.EIO, "planted"), []), (ValueError("planted"), ["warning"])],
)
def test_a_batch_that_fails_once_is_read_again(tmp_path, error, severities):
    images, masks = write_pairs(tmp_path)
    dataset, errors = Pairs(images, masks), []

    def load(path):
        if path == masks[4] and errors:
            raise errors.pop()
        return Pairs.load(dataset, path)

    dataset.load = load
    adapter = adapter_of(dataset)
    errors.append(error)
    with adapter.opened(seed=None, share=None):
        assert numbers(adapter.read(0), 0) == list(range(12))[::-1]
    assert (
        not errors and [each.severity for each in adapter.account.accountant.faults] == severities
    )


def test_one_that_cannot_be_read_singly_loses_the_batch(tmp_path):
    class Fixed(Pairs):
        batch_size = property(lambda self: 5, lambda self, size: None)

    images, masks = write_pairs(tmp_path)
    empty(masks[4])
    batches, (fault,), _ = read(Fixed(images, masks))
    assert (numbers(batches, 0), fault.stage, fault.path) == (
        [11, 10, 9, 8, 7, 1, 0],
        "batch",
        masks[4],
    )


def flow(folder, kind, **changes):
    return Generator(**changes).flow_from_directory(folder, classes=[kind], class_mode=None, **FLOW)


@pytest.fixture
def folders(tmp_path):
    """Images and masks that are the same pictures, with their number in every corner."""
    paths = {"images": [], "masks": []}
    for number in range(12):
        pixels = np.arange(16, dtype=np.uint8).reshape(4, 4)
        pixels[::3, ::3] = number
        for kind, listed in paths.items():
            (tmp_path / kind).mkdir(exist_ok=True)
            listed.append(str(tmp_path / kind / f"{number:02}.png"))
            Image.fromarray(pixels).save(listed[-1])
    return paths["images"], paths["masks"]


@pytest.mark.parametrize("source", ["directory", "dataframe"])
def test_a_flow_loses_one_file_and_names_every_row(tmp_path, folders, source):
    images, _ = folders
    empty(images[7])
    if source == "directory":
        data = flow(tmp_path, "images")
    else:
        table = pd.DataFrame({"filename": images})
        data = Generator().flow_from_dataframe(table, class_mode=None, **FLOW)
    batches, (fault,), adapter = read(data)
    assert sorted(numbers(batches)) == [n for n in range(12) if n != 7] and fault.path == images[7]
    assert [s.path for batch in batches for s in batch.samples] == [
        images[n] for n in numbers(batches)
    ]
    assert adapter.has_stable_ids


def test_zipped_flows_lose_a_pair_and_keep_the_same_changes(tmp_path, folders):
    images, masks = folders
    empty(images[2], masks[7])
    flips = {"horizontal_flip": True, "vertical_flip": True}
    sides = zip(flow(tmp_path, "images", **flips), flow(tmp_path, "masks", **flips), strict=False)
    batches, faults, _ = read(sides)
    assert sorted(numbers(batches, 0)) == [n for n in range(12) if n not in (2, 7)]
    assert all(np.array_equal(*batch.data) for batch in batches)
    assert {fault.path for fault in faults} == {images[2], masks[7]}
    assert [sample for batch in batches for sample in batch.samples] == [
        SampleId(images[n], None, (masks[n],)) for n in numbers(batches, 0)
    ]


def test_a_zip_of_generators_is_taken():
    sides = (((np.full((2, 1), n)) for n in range(3)) for _ in range(2))
    assert numbers(read(zip(*sides, strict=True))[0], 1) == [0, 0, 1, 1, 2, 2]


def mistyped(path):
    return np.asarray(Image.open(path).convret("L"))


def mapped(paths, load):
    def sample(path):
        return tf.numpy_function(lambda name: load(name.decode()), [path], tf.uint8)

    return tf.data.Dataset.from_tensor_slices(paths).map(sample).batch(4)


def guarded(paths, load):
    source = tf.data.Dataset.from_tensor_slices(paths)
    return guarded_map(source, load, output_signature=tf.TensorSpec((4, 4), tf.uint8)).batch(4)


def indexed(paths, load):
    dataset = Pairs(paths, paths)
    dataset.load = load
    return dataset


@pytest.mark.parametrize("loader", [mapped, guarded, indexed])
def test_a_typo_that_every_sample_meets_is_raised_and_blames_no_file(tmp_path, capsys, loader):
    with pytest.raises((AttributeError, tf.errors.OpError), match="convret"):
        read(loader(write_pairs(tmp_path)[0], mistyped))
    assert "skipped" not in capsys.readouterr().err


@pytest.mark.parametrize("loader", [mapped, guarded, indexed])
def test_one_that_some_meet_shows_its_line_and_one_traceback(tmp_path, capsys, loader):
    images, _ = write_pairs(tmp_path)
    labels = dict.fromkeys(images[2:], 0)

    def load(path):
        return np.asarray(Image.open(path)) + np.uint8(labels[path])

    faults = read(loader(images, load))[1]
    assert {fault.path for fault in faults} == set(images[:2])
    assert all("test_python.py, line" in f.message and "labels[path]" in f.message for f in faults)
    assert capsys.readouterr().err.count("Traceback") == 1


@pytest.mark.parametrize("call", [fit_robust, evaluate_robust])
def test_a_keras_2_model_is_refused_with_what_is_needed(call):
    base = type("Model", (), {"__module__": "tf_keras.src.engine.training"})
    with pytest.raises(UsageError, match=r"Keras 2.*needs Keras 3"):
        call(type("Own", (base,), {})(), np.zeros((2, 1)))
