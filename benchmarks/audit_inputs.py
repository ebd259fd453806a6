"""The audit of a pipeline and of TFRecord shards, against reading them in `tf.data`."""

from __future__ import annotations

import collections
import functools
import itertools
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.timing import compare, real_data
from tfrobust import audit_dataset

SHARDS, COPIES = 4, 4


def drain(dataset: tf.data.Dataset) -> None:
    collections.deque(dataset, maxlen=0)


def write_shards(folder: Path, paths: list[str]) -> list[str]:
    shards = [str(folder / f"train-{n}.tfrecord") for n in range(SHARDS)]
    for number, shard in enumerate(shards):
        with tf.io.TFRecordWriter(shard) as writer:
            for label, path in enumerate(paths[number::SHARDS]):
                example = tf.train.Example()
                example.features.feature["image"].bytes_list.value.append(Path(path).read_bytes())
                example.features.feature["label"].int64_list.value.append(label % 10)
                writer.write(example.SerializeToString())
    return shards


def write_copies(folder: Path) -> list[str]:
    """Returns CamVid's images several times over, each time at another brightness."""
    paths = []
    for copy, source in itertools.product(range(COPIES), (real_data("camvid") / "train").iterdir()):
        pixels = tf.image.adjust_brightness(tf.io.decode_jpeg(source.read_bytes()), copy / 20)
        paths.append(str(folder / f"{copy}-{source.name}"))
        tf.io.write_file(paths[-1], tf.io.encode_jpeg(pixels))
    return paths


def load(path: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), 3), (224, 224)), label


def parse(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    kinds = {"image": tf.string, "label": tf.int64}
    features = {name: tf.io.FixedLenFeature((), kind) for name, kind in kinds.items()}
    example = tf.io.parse_single_example(record, features)
    return tf.io.decode_jpeg(example["image"], 3), example["label"]


def main() -> None:
    with tempfile.TemporaryDirectory() as images, tempfile.TemporaryDirectory() as records:
        paths = write_copies(Path(images))
        pipeline = tf.data.Dataset.from_tensor_slices((paths, np.arange(len(paths)) % 10))
        pipeline = pipeline.map(load, tf.data.AUTOTUNE).batch(32).prefetch(1)
        shards = tf.data.TFRecordDataset(write_shards(Path(records), paths))
        decoded = shards.map(parse, tf.data.AUTOTUNE).batch(32).prefetch(1)
        for work, given, peer in ("A pipeline", pipeline, pipeline), ("Shards", records, decoded):
            sides = functools.partial(audit_dataset, given), functools.partial(drain, peer)
            compare(*sides, rounds=11).report(f"{work} of {len(paths):,} JPEGs", as_time=True)
    rows = np.random.default_rng(0).normal(size=(100_000, 16)).astype("float32")
    pipelines = (tf.data.Dataset.from_tensor_slices(rows[:n]).batch(256) for n in (None, 10_000))
    result = compare(*(functools.partial(audit_dataset, each) for each in pipelines), rounds=3)
    result.report("100,000 samples against 10,000", as_time=True)


if __name__ == "__main__":
    main()
