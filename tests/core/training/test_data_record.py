"""Another run's data is told from the same data, repaired, extended or moved."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfrobust.core.training.checkpoint import zip_file
from tfrobust.core.training.checkpoint.data_record import DataRecord

Dataset = tf.data.Dataset
X = np.random.default_rng(0).normal(size=(5000, 3))
Y = np.arange(5000) % 4


def record(training, validation=None):
    given = {"training": training, "validation": validation}
    return DataRecord(
        {split: x if isinstance(x, tuple) else (x,) for split, x in given.items() if x is not None}
    )


def stored(record, bad=0):
    record.settle()
    return zip_file.from_bytes(zip_file.to_bytes(record.stored(bad_samples=bad)))


class Tables(keras.utils.PyDataset):
    def __init__(self, **tables):
        super().__init__()
        vars(self).update(tables)


def batches(x, y):
    while True:
        noise = np.random.default_rng().normal(size=x.shape)
        yield x + noise, y


def started(generator):
    next(generator)
    return generator


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for number in range(130):
        (folder / f"{number}.txt").write_text(str(number))
    return np.array([str(folder / f"{number}.txt") for number in range(130)])


KINDS = {
    "arrays": lambda rows, _: (X[rows], Y[rows]),
    "dictionary": lambda rows, _: ({"a": X[rows].astype(str), "b": tf.constant(X[rows])}, Y[rows]),
    "tf.data": lambda rows, _: Dataset.from_tensor_slices((X[rows], Y[rows])).shuffle(9).batch(4),
    "files": lambda rows, paths: Dataset.from_tensor_slices(paths[rows]).map(tf.io.read_file),
    "PyDataset": lambda rows, _: Tables(x=X[rows], y=Y[rows], mean=X[rows].mean(0)),
    "PyDataset of files": lambda rows, paths: Tables(paths=list(paths[rows])),
    "PyDataset with indices": lambda rows, _: Tables(x=X[:130], chosen=rows.tolist()),
    "generator": lambda rows, _: started(batches(X[rows], Y[rows])),
}
FIRST, HELD_OUT = np.r_[10:100], np.r_[:10]
CHANGES = {
    "same": (FIRST, HELD_OUT, ""),
    "another order": (FIRST[::-1].copy(), HELD_OUT, ""),
    "added": (np.r_[10:130], HELD_OUT, ""),
    "removed": (np.r_[30:100], HELD_OUT[1:], ""),
    "two replaced": (np.r_[12:110], HELD_OUT, ""),
    "added, and the border has moved": (np.r_[:10, 20:110], np.r_[10:20, 110:112], ""),
    "next fold": (np.r_[:10, 20:100], np.r_[10:20], "now in the other split"),
    "one sample has crossed": (np.r_[0, 11:100], np.r_[1:11], "now in the other split"),
    "next fold, unvalidated": (np.r_[:10, 20:100], None, "others have taken the place"),
    "other validation data": (FIRST, np.r_[100:110], "validation data is not the same"),
    "a small part": (np.r_[10:30], HELD_OUT, "70 of its 90 samples are gone"),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_input(kind, change, paths):
    def made(*splits):
        return record(*(rows if rows is None else KINDS[kind](rows, paths) for rows in splits))

    *splits, cause = CHANGES[change]
    found = made(*splits).difference(stored(made(FIRST, HELD_OUT)))
    assert cause in found and bool(found) == bool(cause)


def test_more_rows_than_a_checkpoint_lists():
    saved = stored(record((X[500:], Y[500:])))
    assert record((X[:4500], Y[:4500])).difference(saved)
    assert not record((X[2000:], Y[2000:])).difference(saved)


def test_tables_of_every_type_are_taken_and_one_on_disk_is_not_read(tmp_path):
    tables = {
        "wide": np.arange(9 * 10**4).reshape(9, 100, 100),
        "ragged": np.array([np.ones(n) for n in range(9)], object),
        "times": np.arange(9).astype("datetime64[D]"),
        "empty": np.ones((9, 0)),
    }
    unread = {
        "records": np.zeros(9, "i4,f4"),
        "disk": np.memmap(tmp_path / "x", mode="w+", shape=9),
    }
    saved = stored(record(Tables(**tables, **unread)))
    assert saved["samples"]["training"].keys() == {f"rows in {name}" for name in tables}
    assert not record(Tables(**tables)).difference(saved)
    assert record(Tables(wide=tables["wide"] * 2)).difference(saved)


def test_rows_may_be_repaired_but_not_given_other_targets_or_weights():
    x, y = X[:100].copy(), Y[:100].copy()
    x[:30], x[30:40], y[50:80] = np.nan, 1e30, 0
    saved = stored(record((x, y)), bad=10)
    assert not record((X[:100].astype("float32"), Y[:100])).difference(saved)
    assert "other values" in record((x, y + 1)).difference(saved)
    assert "other values" in record((x, y, np.ones(100))).difference(saved)


def test_files_may_be_moved_repaired_deleted_and_added_all_at_once(paths, tmp_path):
    def listed(folder):
        return record(Dataset.from_tensor_slices(sorted(map(str, folder.iterdir()))))

    here = shutil.copytree(paths[0].removesuffix("0.txt"), tmp_path / "here")
    saved = stored(listed(here))
    copy = shutil.copytree(here, tmp_path / "copy")
    assert not listed(copy).difference(saved)
    for path in copy.iterdir():
        path.write_text("another data set, with the same names")
    assert listed(copy).difference(saved)
    there = here.rename(tmp_path / "there")
    for number in range(20):
        (there / f"{number}.txt").write_text("repaired")
        (there / f"{number + 20}.txt").unlink()
        (there / f"new-{number}.txt").write_text("added")
    assert not listed(there).difference(saved, has_ended=True)


def test_files_that_were_all_written_anew_stop_only_a_run_that_has_ended(tmp_path):
    def written(text):
        (shard := tmp_path / "train.csv").write_text(text)
        return record(Dataset.from_tensor_slices([str(shard)]))

    saved, repaired = stored(written("one fold")), stored(written("one fold"), bad=1)
    assert written("another").difference(saved, has_ended=True)
    assert not written("another").difference(saved, has_ended=False)
    assert not written("another").difference(repaired, has_ended=True)


def test_added_files_may_draw_a_split_with_a_test_set_anew(paths, tmp_path):
    def listed(*splits):
        return record(*(Dataset.from_tensor_slices(list(each)) for each in splits))

    saved = stored(listed(paths[:80], paths[80:100]))
    saved["time"] = max(Path(path).stat().st_ctime for path in paths)
    assert listed(paths[20:100], paths[100:121]).difference(saved)
    (added := tmp_path / "added.txt").write_text("new")
    assert not listed([*paths[20:100], str(added)], paths[100:120]).difference(saved)


def test_rows_may_be_standardised_again_but_not_scaled_otherwise():
    def standardised(rows):
        return record(((X[rows] - X[rows].mean(0)) / X[rows].std(0), Y[rows]))

    saved = stored(standardised(np.r_[:4000]))
    assert not standardised(np.r_[:4100]).difference(saved)
    assert standardised(np.r_[1000:5000]).difference(saved)
    assert record((X[:4000] / 255, Y[:4000])).difference(saved)


@pytest.mark.parametrize("kind", [lambda *given: given, lambda x, y, w: Tables(x=x, y=y, w=w)])
def test_weights_may_change_as_rows_are_added(kind):
    def weighted(count):
        return record(kind(X[:count], Y[:count], np.full(count, 1 / count)))

    assert not weighted(120).difference(stored(weighted(100)))


def test_samples_that_python_code_draws_anew_in_each_epoch_say_nothing():
    first = record(source := Tables(x=X[:300], chosen=np.r_[:100]))
    source.chosen = np.r_[100:200]
    assert not record(Tables(x=X[:300], chosen=np.r_[200:300])).difference(stored(first))
    assert record(Tables(x=X[300:600], chosen=np.r_[:100])).difference(stored(first))


CUTS = {
    "take": lambda data, k: data.take(20 * k).concatenate(data.skip(20 * k + 20)),
    "shard": lambda data, k: data.shard(5, k),
    "filter": lambda data, k: data.enumerate().filter(lambda number, _: number % 5 != k),
    "shuffle": lambda data, k: data.shuffle(100, k + 1, reshuffle_each_iteration=False).take(80),
}


@pytest.mark.parametrize("kind", CUTS)
def test_folds_that_a_pipeline_cuts(kind):
    def fold(number, count=100):
        return record(CUTS[kind](Dataset.from_tensor_slices(X[:count]), number))

    saved = stored(fold(0))
    assert kind in fold(1).difference(saved)
    assert not fold(0).difference(saved) and not fold(1, count=120).difference(saved)


def test_a_filter_may_change_to_leave_out_a_bad_sample():
    def without(number):
        return record(Dataset.range(100).filter(lambda each: each != number))

    assert not without(7).difference(stored(without(-1), bad=1))


def test_a_split_that_a_restart_would_draw_anew_is_refused():
    def split(reshuffles=False):
        return Dataset.range(100).shuffle(100, reshuffle_each_iteration=reshuffles).take(80)

    tf.random.set_seed(None)
    saved = stored(record(first := split()))
    assert not record(first).difference(saved)
    assert "fixed seed" in record(split()).difference(saved)
    assert not record(split(True)).difference(stored(record(split(True))))


def test_a_longer_stream_is_the_same_data():
    short, long = (record(Dataset.range(9).repeat().take(count)) for count in (20, 40))
    assert not long.difference(stored(short))
