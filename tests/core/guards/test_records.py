"""Records and lines are named by their file and item, and damage costs only what it touched."""

import gzip
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.core.guards.files import decode, empty, numbers, read, write_pairs
from tfrobust import UsageError
from tfrobust.faults import SampleId

Dataset = tf.data.Dataset
slices = Dataset.from_tensor_slices
FRAMED = 20  # The bytes of a record of four digits.


def shard(path, values, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for value in values:
            writer.write(value if isinstance(value, bytes) else b"%04d" % value)
    return str(path)


def overwrite(path, offset, content):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(content)


def parsed(records):
    return read(records.map(tf.strings.to_number).batch(7))


def as_tfds_reads(paths):
    def one(instruction):
        records = tf.data.TFRecordDataset(instruction["filename"], buffer_size=2**16)
        return records.skip(instruction["skip"]).take(instruction["take"])

    counts = np.ones(len(paths), np.int64)
    return slices({"filename": paths, "skip": counts, "take": -counts}).interleave(one, 2, 16, -1)


READERS = {
    "plain": tf.data.TFRecordDataset,
    "parallel": lambda paths: tf.data.TFRecordDataset(paths, num_parallel_reads=2),
    "interleave": lambda paths: slices(paths).interleave(tf.data.TFRecordDataset, 2),
    "tfds": as_tfds_reads,
}


@pytest.mark.parametrize("name", READERS)
def test_a_record_that_does_not_parse_is_named_once_and_the_order_is_kept(tmp_path, name):
    paths = [
        shard(tmp_path / "a.rec", range(40)),
        shard(tmp_path / "b.rec", [*range(40, 75), b"x"]),
    ]
    records = READERS[name](paths).shuffle(9, seed=1).repeat(2)
    batches, (fault,), _ = parsed(records)
    assert (fault.path, fault.item) == (paths[1], 35)
    assert numbers(batches) == [int(each) for each in records.as_numpy_iterator() if each != b"x"]
    assert [sample for batch in batches for sample in batch.samples] == [
        SampleId(paths[number // 40], number % 40) for number in numbers(batches)
    ]


@pytest.mark.parametrize(
    ("offset", "content", "lost"),
    [
        (13, b"x", [0]),
        (32 * FRAMED + 13, b"x", [32]),
        (40 * FRAMED + 1, b"\xff", [40]),
        (99 * FRAMED + 13, b"x", [99]),
        (31 * FRAMED + 5, bytes(11 * FRAMED), range(31, 43)),
    ],
)
def test_reading_goes_on_at_the_next_record_whose_checksums_hold(tmp_path, offset, content, lost):
    path = shard(tmp_path / "a.rec", range(100))
    overwrite(path, offset, content)
    batches, (fault,), adapter = parsed(tf.data.TFRecordDataset(path))
    assert numbers(batches) == [number for number in range(100) if number not in lost]
    assert [sample.item for batch in batches for sample in batch.samples] == numbers(batches)
    assert (fault.code, fault.path, fault.item) == ("corrupt", path, lost[0])
    assert adapter.account.dropped == len(lost) and f"{len(lost)} record" in fault.message


@pytest.mark.parametrize("name", ["plain", "interleave"])
def test_a_shard_that_is_cut_short_or_missing_is_named(tmp_path, name):
    paths = [shard(tmp_path / f"{n}.rec", range(5 * n, 5 * n + 5)) for n in range(3)]
    os.remove(paths[0])
    os.truncate(paths[1], 3 * FRAMED + 14)
    batches, faults, _ = parsed(READERS[name](paths))
    assert sorted(numbers(batches)) == [5, 6, 7, *range(10, 15)]
    found = [(fault.code, fault.path, fault.item) for fault in faults]
    assert found == [("unreadable", paths[0], None), ("truncated", paths[1], 3)]
    assert "3 records were read" in faults[1].message


def test_a_file_of_fixed_records_that_is_cut_short_loses_the_last(tmp_path):
    (path := tmp_path / "a.bin").write_bytes(b"head0001020")
    batches, (fault,), _ = parsed(tf.data.FixedLengthRecordDataset(str(path), 2, header_bytes=4))
    assert (numbers(batches), fault.code, fault.item) == ([0, 1, 2], "truncated", 3)


def test_the_loss_in_a_compressed_shard_is_estimated(tmp_path):
    random = np.random.default_rng(0)
    path = shard(tmp_path / "a.rec", [random.bytes(2000) for _ in range(200)], "GZIP")
    overwrite(path, os.path.getsize(path) // 4, bytes(10))
    batches, (fault,), adapter = read(tf.data.TFRecordDataset(path, "GZIP").batch(8))
    used = sum(batch.size for batch in batches)
    assert 45 < used < 55 and abs(used + adapter.account.dropped - 200) < 5
    assert f"about {adapter.account.dropped} records" in fault.message


@pytest.mark.parametrize(("actual", "declared"), [("GZIP", ""), ("ZLIB", ""), ("", "GZIP")])
def test_the_wrong_compression_is_a_usage_error(tmp_path, actual, declared):
    with pytest.raises(UsageError, match=f"compression_type.*{actual}"):
        parsed(tf.data.TFRecordDataset(shard(tmp_path / "a.rec", range(9), actual), declared))


def test_compressed_text_must_be_declared_and_its_damage_ends_that_file(tmp_path):
    path, other = tmp_path / "a.txt.gz", tmp_path / "b.txt.gz"
    for each in (path, other):
        each.write_bytes(gzip.compress(b"1\n" * 9))
    with pytest.raises(UsageError, match='compression_type="GZIP"'):
        parsed(tf.data.TextLineDataset(str(path)))
    overwrite(path, 10, b"\xff\xff")
    batches, (fault,), _ = parsed(tf.data.TextLineDataset([str(path), str(other)], "GZIP"))
    assert (numbers(batches), fault.path) == ([1] * 9, str(path))


def text_lines(path):
    lines = slices([path]).flat_map(lambda name: tf.data.TextLineDataset(name).skip(1))
    return lines.map(lambda line: tuple(tf.io.decode_csv(line, ["", 0]))).batch(8)


TABLES = {
    "lines": text_lines,
    "CsvDataset": lambda path: tf.data.experimental.CsvDataset(
        path, [tf.string, tf.int32], header=True
    ).batch(8),
    "make_csv_dataset": lambda path: tf.data.experimental.make_csv_dataset(
        path, 8, column_defaults=["", 0], label_name="n", num_epochs=1
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_bad_line_is_located_as_an_editor_shows_it(tmp_path, name):
    lines = ["text,n", *(f"a,{number}" for number in range(2, 82))]
    lines[11], lines[70] = "a,twelve", "a,71,"
    if name != "lines":
        lines[40:42] = '"a', 'b",41'
    (path := tmp_path / "rows.csv").write_text("\n".join(lines))
    batches, faults, _ = read(TABLES[name](str(path)))
    assert sorted((fault.path, fault.item) for fault in faults) == [
        (str(path), 12),
        (str(path), 71),
    ]
    assert [sample.item for batch in batches for sample in batch.samples] == numbers(batches, 1)
    assert len(numbers(batches, 1)) == 78 - (name != "lines")


def test_a_file_that_a_line_names_is_the_one_at_fault(tmp_path):
    images, _ = write_pairs(tmp_path, 6)
    empty(images[2])
    (tmp_path / "list.txt").write_text("\n".join(images))
    listed = tf.data.TextLineDataset(str(tmp_path / "list.txt"))
    (fault,) = read(listed.map(decode).batch(2))[1]
    assert (fault.path, fault.item) == (images[2], None)


def test_zipped_files_stay_in_step_or_stop(tmp_path):
    paths = [shard(tmp_path / f"{n}.rec", range(9)) for n in range(2)]
    overwrite(paths[1], 4 * FRAMED + 13, b"x")
    sides = [tf.data.TFRecordDataset(path).map(tf.strings.to_number) for path in paths]
    batches, (fault,), _ = read(Dataset.zip(*sides).batch(3))
    assert numbers(batches, 0) == numbers(batches, 1) == [0, 1, 2, 3, 5, 6, 7, 8]
    assert (fault.path, fault.item) == (paths[1], 4)
    os.remove(paths[1])
    with pytest.raises(UsageError, match="out of step"):
        read(Dataset.zip(*sides).batch(3))


def test_a_changed_closure_is_not_picked_up_inside_interleave(tmp_path):
    count = 3
    files = slices([shard(tmp_path / "a.rec", range(9))])
    records = files.interleave(lambda path: tf.data.TFRecordDataset(path).take(count), 2)
    count = 5
    assert numbers(parsed(records)[0]) == [0, 1, 2]


def rows_of(dataset):
    """Returns the last column of each record that is read, the faults, and the count of losses."""
    batches, faults, adapter = read(dataset.map(lambda *columns: columns[-1]).batch(64))
    rows = [row for batch in batches for row in batch.data.numpy()]
    return rows, faults, adapter.account.dropped


def framed(rows, folder):
    return Path(shard(folder / "plain.rec", rows)).read_bytes()


KINDS_OF_FILE = {
    "text": (lambda rows, _: b"\n".join(rows) + b"\n", tf.data.TextLineDataset),
    "csv": (
        lambda rows, _: b"a,b\n" + b"".join(b'"x\ny",%s\n' % row for row in rows),
        lambda path, kind: tf.data.experimental.CsvDataset(path, ["", ""], kind, header=True),
    ),
    "fixed": (
        lambda rows, _: b"head" + b"".join(rows),
        lambda path, kind: tf.data.FixedLengthRecordDataset(path, 4, 4, compression_type=kind),
    ),
    "tfrecord": (framed, tf.data.TFRecordDataset),
}


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
@pytest.mark.parametrize("kind", KINDS_OF_FILE)
@pytest.mark.sampled(3)
def test_a_cut_compressed_file_is_named_and_gives_only_whole_records(tmp_path, kind, compression):
    rows = [b"%04d" % each for each in np.random.default_rng(0).integers(9999, size=100)]
    write, reader = KINDS_OF_FILE[kind]
    pack = gzip.compress if compression == "GZIP" else zlib.compress
    packed = pack(write(rows, tmp_path))
    sizes = [1, *range(len(packed) // 2, len(packed) // 2 + 12), len(packed) - 2, len(packed), 0]
    for size in sizes:
        (tmp_path / str(size)).write_bytes(packed[:size])
    paths = [
        str(tmp_path / str(size)) for size in sizes[: -1 if kind in ("csv", "fixed") else None]
    ]
    batches, faults, _ = read(reader(paths, compression).map(lambda *row: row[-1]).batch(64))
    found = {path: [] for path in paths}
    for batch in batches:
        for sample, row in zip(batch.samples, batch.data.numpy(), strict=True):
            found[sample.path].append(row)
    assert [(each.code, each.path) for each in faults] == [("truncated", p) for p in paths[:14]]
    assert all(some == rows[: len(some)] for some in found.values())
    assert len(found[paths[1]]) > 20 and found[paths[13]] == found[paths[14]] == rows
    for fault in faults:
        assert f" {len(found[fault.path])} records were read" in fault.message


def test_a_record_file_that_is_cut_anywhere_in_a_frame_is_named(tmp_path):
    paths = [shard(tmp_path / f"{extra}.rec", range(33)) for extra in range(1, FRAMED)]
    for extra, path in enumerate(paths, 1):
        os.truncate(path, 32 * FRAMED + extra)
    rows, faults, dropped = rows_of(tf.data.TFRecordDataset(paths))
    assert [(f.code, f.path, f.item) for f in faults] == [("truncated", p, 32) for p in paths]
    assert (len(rows), dropped) == (32 * len(paths), len(paths))


def test_whole_files_that_look_cut_are_read_in_silence(tmp_path):
    contents = [[], [b""], [b"a", b""], [bytes(40)], [b"a", bytes(range(256)) * 400]]
    paths = [shard(tmp_path / f"{n}.rec", rows) for n, rows in enumerate(contents)]
    expected = [row for rows in contents for row in rows]
    assert rows_of(tf.data.TFRecordDataset(paths)) == (expected, [], 0)
    packed = [gzip.compress(b""), gzip.compress(b"1\n2") + gzip.compress(b"3\n4")]
    for number, content in enumerate(packed):
        Path(paths[number]).write_bytes(content)
    assert rows_of(tf.data.TextLineDataset(paths[:2], "GZIP")) == ([b"1", b"23", b"4"], [], 0)


def test_a_cut_table_with_a_bad_line_has_both_faults_until_it_is_repaired(tmp_path):
    lines = [b"%d\n" % each for each in range(1000, 1300)]
    lines[3] = b"three\n"
    packed = gzip.compress(b"".join(lines))
    (path := tmp_path / "a.csv.gz").write_bytes(packed[: len(packed) // 2])
    table = tf.data.experimental.CsvDataset(str(path), [tf.int32], "GZIP").batch(8)
    batches, faults, _ = read(table)
    assert [fault.code for fault in faults] == ["input_error", "truncated"]
    assert numbers(batches, 0)[3:] == list(range(1004, 1001 + len(numbers(batches, 0))))
    path.write_bytes(packed)
    batches, faults, _ = read(table)
    assert (len(numbers(batches, 0)), len(faults)) == (299, 1)
