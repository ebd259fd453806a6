"""Guarded input on CamVid against unguarded native decoding, and how it grows with the files.

Both sides shuffle, decode in parallel, and give float32 images and int32 masks in batches of 8.
Freeing an iterator is not timed: that of the peer may wait for tf.data's autotuner to wake.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import psutil
import tensorflow as tf

from benchmarks.timing import compare, real_data
from tfrobust import guarded_map, segmentation_dataset

EPOCHS = 6
PAIRS = 367


def pairs_of(root: Path) -> tuple[list[str], list[str]]:
    images, masks = (sorted(map(str, (root / name).iterdir())) for name in ("train", "trainannot"))
    return images, masks


def native(
    root: Path, mapper: Callable[..., tf.data.Dataset] = tf.data.Dataset.map
) -> tf.data.Dataset:
    def decode(image: tf.Tensor, mask: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        pixels = tf.io.decode_jpeg(tf.io.read_file(image), 3, dct_method="INTEGER_ACCURATE")
        labels = tf.io.decode_png(tf.io.read_file(mask), 1)[..., 0]
        return tf.cast(pixels, tf.float32), tf.cast(labels, tf.int32)

    paths = tf.data.Dataset.from_tensor_slices(pairs_of(root))
    decoded = mapper(paths.shuffle(len(paths)), decode, num_parallel_calls=tf.data.AUTOTUNE)
    return decoded.batch(8).prefetch(tf.data.AUTOTUNE)


def guarded(root: Path, **options: int) -> tf.data.Dataset:
    with contextlib.redirect_stderr(io.StringIO()):
        return segmentation_dataset(root, **options)


def drain(dataset: tf.data.Dataset) -> Iterator[object]:
    """Reads an epoch, and returns its iterator for `compare` to free."""
    batches = iter(dataset)
    assert sum(len(masks) for _, masks in batches) == PAIRS
    return batches


def first_touch(megabytes: int = 1024) -> float:
    """Returns the milliseconds that the system takes to hand out a megabyte, as a cache needs."""
    start = time.perf_counter()
    np.ones(megabytes * 2**20, np.uint8)
    return (time.perf_counter() - start) * 1000 / megabytes


def speed(root: Path, rounds: int) -> None:
    def first_epoch(work: str, ours: Callable[[], tf.data.Dataset]) -> None:
        """Each round has data sets that have never been read."""
        sides = [iter([make() for _ in range(rounds + 1)]) for make in (ours, lambda: native(root))]
        passes = (lambda side=side: drain(next(side)) for side in sides)
        compare(*passes, rounds=rounds).report(work)

    print(f"First touch of memory: {first_touch():.2f} ms a megabyte")
    first_epoch("First epoch, filling the cache", lambda: guarded(root))
    first_epoch("First epoch, without a cache", lambda: guarded(root, cache_megabytes=0))
    first_epoch("The peer's own function under guarded_map", lambda: native(root, guarded_map))
    cached, peer = guarded(root), native(root)
    compare(lambda: drain(cached), lambda: drain(peer), rounds=3 * rounds).report("Later epochs")


def growth(root: Path, times: int) -> None:
    """Measures a fresh process on `times` links to each pair, with a cache that holds 256 MB."""
    with tempfile.TemporaryDirectory() as folder:
        for name, paths in zip(("images", "masks"), pairs_of(root), strict=True):
            Path(folder, name).mkdir()
            for copy, path in ((copy, Path(path)) for copy in range(times) for path in paths):
                Path(folder, name, f"{copy}_{path.name}").symlink_to(path)
        command = [sys.executable, "-m", "benchmarks.input_speed", "--measure", folder]
        result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    print(
        f"{result['pairs']:,} pairs: survey {result['survey']:.1f} s; epochs "
        f"{', '.join(f'{each:.2f}' for each in result['seconds'])} s; peak memory in each "
        f"{', '.join(f'{each:,.0f}' for each in result['megabytes'])} MB",
        flush=True,
    )


def measure(folder: Path) -> None:
    start, process = time.perf_counter(), psutil.Process(os.getpid())
    dataset = guarded(folder, cache_megabytes=256)
    result = {"survey": time.perf_counter() - start, "seconds": [], "megabytes": []}
    for _ in range(EPOCHS):
        start = time.perf_counter()
        seen = [(len(masks), process.memory_info().rss) for _, masks in dataset]
        result["seconds"].append(time.perf_counter() - start)
        result["megabytes"].append(max(memory for _, memory in seen) / 2**20)
    print(json.dumps({**result, "pairs": sum(count for count, _ in seen)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--copies", type=int, nargs="*", default=[1, 10])
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.measure:
        measure(given.measure)
        return
    root = real_data("camvid")
    speed(root, given.rounds)
    for times in given.copies:
        growth(root, times)


if __name__ == "__main__":
    main()
