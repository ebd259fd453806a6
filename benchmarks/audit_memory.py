"""The audit's peak memory on small and on large images, beside that of reading them."""

from __future__ import annotations

import multiprocessing
import resource
import tempfile
from pathlib import Path

import numpy as np
import simplejpeg

COUNT, SIDES = 1000, (256, 1024)


def peak_megabytes(work: str, paths: list[str], records: str) -> float:
    """Runs in a process of its own, whose peak holds nothing else."""
    import tensorflow as tf

    from benchmarks import audit_inputs
    from tfrobust import audit_dataset

    pipeline = tf.data.Dataset.from_tensor_slices(paths)
    pipeline = pipeline.map(lambda path: tf.io.decode_jpeg(tf.io.read_file(path))).batch(8)
    if work == "writing shards":
        audit_inputs.write_shards(Path(records), paths)
    elif work == "iterating":
        audit_inputs.drain(pipeline)
    else:
        audit_dataset(records if work == "auditing shards" else pipeline)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def write_images(folder: Path, side: int) -> list[str]:
    random = np.random.default_rng(0)
    for number in range(COUNT):
        pixels = random.integers(0, 256, (side // 4, side // 4, 3), np.uint8)
        content = simplejpeg.encode_jpeg(pixels.repeat(4, 0).repeat(4, 1))
        (folder / f"{number}.jpg").write_bytes(content)
    return sorted(map(str, folder.iterdir()))


def main() -> None:
    works = "writing shards", "iterating", "auditing the pipeline", "auditing shards"
    for side in SIDES:
        with (
            tempfile.TemporaryDirectory() as images,
            tempfile.TemporaryDirectory() as records,
            multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
        ):
            paths = write_images(Path(images), side)
            peaks = {work: pool.apply(peak_megabytes, (work, paths, records)) for work in works}
        results = ", ".join(f"{work} {peaks[work]:,.0f} MB" for work in works[1:])
        print(f"{COUNT:,} images of {side}x{side}, {COUNT * side**2 * 3 / 1e6:,.0f} MB: {results}")


if __name__ == "__main__":
    main()
