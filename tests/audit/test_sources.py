import gzip
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.segmentation.data.builders import codes, encoded, names, photo, save
from tfrobust import UsageError, audit_dataset


def errors(report):
    return sorted((fault.code, fault.item) for fault in report.errors)


def table():
    x = np.random.default_rng(0).normal(size=(60, 6)).astype("f")
    return x, np.arange(60) % 3


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y, self.batch_size = x, y, 10

    def __len__(self):
        return len(self.x) // self.batch_size

    def __getitem__(self, n):
        rows = slice(n * self.batch_size, (n + 1) * self.batch_size)
        return self.x[rows], self.y[rows]


def pipeline(x, y):
    return tf.data.Dataset.from_tensor_slices((x, y)).shuffle(60).batch(7)


def generator(x, y):
    return ((x[n : n + 10], y[n : n + 10]) for n in range(0, 60, 10))


INPUTS = {
    "arrays": lambda x, y: (x, y),
    "pipeline": pipeline,
    "endless pipeline": lambda x, y: pipeline(x, y).repeat(),
    "PyDataset": Batches,
    "generator": generator,
    "endless generator": lambda x, y: (each for each in itertools.cycle(generator(x, y))),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_every_input_gets_the_same_verdict(kind):
    x, y = table()
    assert not audit_dataset(INPUTS[kind](x, y)).findings
    x[7, 1], x[20], x[33] = np.nan, 1e6 * x[20], x[30]
    report = audit_dataset(INPUTS[kind](x, y))
    assert codes(report) == {"non_finite": 1, "outlier": 1, "duplicate": 1}
    assert (errors(report), report.pairs, report.usable) == ([("non_finite", 7)], 60, 59)
    assert [each.pixels for each in report.classes] == [20, 19, 20]


def test_nan_in_many_samples_is_taken_for_missing_values():
    x, y = table()
    x[::2, 0] = np.nan
    report = audit_dataset((x, y))
    assert (report.usable, codes(report)) == (60, {"non_finite": 1})


def test_what_cannot_be_audited_is_refused_with_the_remedy():
    endless = tf.data.Dataset.random(seed=0).batch(4)
    for given, remedy in (endless, "one pass"), (object(), "Give a folder"):
        with pytest.raises(UsageError, match=remedy):
            audit_dataset(given)


def example(image, label):
    made = tf.train.Example()
    made.features.feature["image"].bytes_list.value.append(image)
    if label is not None:
        made.features.feature["label"].int64_list.value.append(label)
    return made.SerializeToString()


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_records_need_no_parser(tmp_path, compression):
    records = [example(encoded(photo(), ".jpg"), n % 2) for n in range(40)]
    records[3], records[9] = example(encoded(photo(), ".jpg")[:700], 1), b"\xff\xff\xff"
    records[12] = example(encoded(photo(), ".jpg"), None)
    with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord"), compression) as writer:
        for record in records:
            writer.write(record)
    report = audit_dataset(tmp_path)
    assert errors(report) == [("corrupt", 9), ("odd_features", 12), ("truncated", 3)]
    assert (report.pairs, report.usable, len(report.classes)) == (40, 37, 2)


def test_damage_to_the_framing_costs_its_record_and_a_cut_is_named(tmp_path):
    with tf.io.TFRecordWriter(str(path := tmp_path / "a.tfrecord")) as writer:
        for n in range(20):
            writer.write(example(encoded(photo(), ".png"), n % 2))
    content = bytearray(path.read_bytes())
    save(tmp_path / "b.tfrecord.gz", gzip.compress(content)[:-9000])
    content[len(content) // 2 + 500] ^= 1
    path.write_bytes(content)
    assert audit_dataset(path).usable == 19
    assert {(f.code, f.path[-2:]) for f in audit_dataset(tmp_path).errors} == {
        ("corrupt", "rd"),
        ("truncated", "gz"),
    }


def test_class_folders(tmp_path):
    for split, name, n in itertools.product(("train", "val"), ("cat", "dog"), range(4)):
        save(tmp_path / f"{split}/{name}/{n}.jpg", photo())
    assert not audit_dataset(tmp_path).findings
    save(tmp_path / "train/dog/again.jpg", (tmp_path / "train/cat/0.jpg").read_bytes())
    save(tmp_path / "val/cat/leak.jpg", (tmp_path / "train/cat/1.jpg").read_bytes())
    tiff = save(tmp_path / "train/cat/tiff.jpg", encoded(photo(), ".tif"))
    report = audit_dataset(tmp_path)
    assert codes(report) == {"label_conflict": 1, "split_leak": 1, "input_error": 1}
    assert [(fault.path, fault.label) for fault in report.errors] == [(str(tiff), "cat")]
    assert any("same pixels as cat/0.jpg" in fault.message for fault in report.findings)
    assert (names(report), report.splits) == (["cat", "dog"], {"train": 9, "val": 9})


def test_a_generator_ends_where_it_recurs_and_not_where_only_its_labels_do():
    x, y = table()
    endless = itertools.cycle([(x[n : n + 10], y[n : n + 10]) for n in range(0, 60, 10)])
    assert audit_dataset(endless).usable == 60
    ragged = ((tf.ragged.constant([[n], [n, 1.0]]), np.array([0, 1])) for n in range(8))
    assert audit_dataset(ragged).usable == 16
