"""The time and peak memory of indexing a COCO file, and how they grow with ten times the images."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

# COCO's train2017 has about 7 objects in an image, and about 30 points in an outline.
_OBJECTS, _POINTS, _CLASSES = 7, 30, 80
_MEASURE = """
import resource, sys, time
{prepare}
start = time.perf_counter()
count = {index}
print(count, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
_READERS = {
    "tfrobust": (
        "from tfrobust.segmentation.data import discover",
        "len(discover(sys.argv[1]).pairs)",
    ),
    "pycocotools": (
        "from pycocotools.coco import COCO",
        "len(COCO(sys.argv[1] + '/annotations/instances_train.json').imgs)",
    ),
}


def write_set(root: Path, count: int) -> None:
    """Writes the annotations, and an empty file for each image: indexing decodes none."""
    random = np.random.default_rng(0)
    for folder in ("train", "annotations"):
        (root / folder).mkdir(parents=True)
    images = [
        {"id": n, "file_name": f"{n:012}.jpg", "height": 480, "width": 640} for n in range(count)
    ]
    for image in images:
        (root / "train" / image["file_name"]).touch()
    outlines = [
        json.dumps([random.uniform(0, 480, 2 * _POINTS).round(2).tolist()]) for _ in range(999)
    ]
    categories = [{"id": n, "name": f"class {n}"} for n in range(_CLASSES)]
    with (root / "annotations/instances_train.json").open("w") as file:
        file.write(
            json.dumps({"images": images, "categories": categories})[:-1] + ', "annotations": ['
        )
        for n in range(count * _OBJECTS):
            file.write(
                f'{"," * bool(n)}{{"id": {n}, "image_id": {n // _OBJECTS}, "iscrowd": 0, '
                f'"category_id": {n % _CLASSES}, "area": 702, "bbox": [473.1, 395.9, 38.6, 28.7], '
                f'"segmentation": {outlines[n % len(outlines)]}}}'
            )
        file.write("]}")


def index(reader: str, root: Path, count: int) -> tuple[float, float]:
    """Returns the seconds and the peak megabytes of a new process."""
    prepare, call = _READERS[reader]
    command = [sys.executable, "-c", _MEASURE.format(prepare=prepare, index=call), root]
    found, seconds, peak = subprocess.check_output(command, text=True).splitlines()[-1].split()
    if int(found) != count:
        raise SystemExit(f"{reader} found {found} of {count} images.")
    return float(seconds), int(peak) / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=10_000, help="the smaller of the two sizes")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    small, large = options.images, 10 * options.images
    cases = [("tfrobust", small), ("tfrobust", large), ("pycocotools", large)]
    with tempfile.TemporaryDirectory() as folder:
        for size in (small, large):
            write_set(Path(folder, str(size)), size)
        megabytes = os.path.getsize(f"{folder}/{large}/annotations/instances_train.json") / 1e6
        rounds = [
            [index(reader, Path(folder, str(size)), size) for reader, size in cases]
            for _ in range(options.rounds)
        ]
    print(f"the larger file has {megabytes:.0f} MB")
    for (reader, size), results in zip(cases, zip(*rounds, strict=True), strict=True):
        seconds = statistics.median(each[0] for each in results)
        print(
            f"{reader}, {size:,} images: {seconds:.1f} s, {max(each[1] for each in results):.0f} MB"
        )
    for name, other in (("ten times the images", 0), ("against pycocotools", 2)):
        ratios = [each[1][0] / each[other][0] for each in rounds]
        print(
            f"{name}: {statistics.median(ratios):.1f}x the time "
            f"({min(ratios):.1f}-{max(ratios):.1f}, {len(ratios)} rounds)"
        )


if __name__ == "__main__":
    main()
