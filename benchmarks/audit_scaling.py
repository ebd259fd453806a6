"""How the audit's time and peak memory grow with ten times the files."""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import imagecodecs
import numpy as np
import psutil

_SIDE = 32


def write_pairs(root: Path, count: int) -> None:
    """Writes small pairs that all differ, with five classes."""
    random = np.random.default_rng(0)
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True)
    for number in range(count):
        image = random.integers(0, 256, (_SIDE // 4, _SIDE // 4, 3), np.uint8)
        mask = random.integers(0, 5, (_SIDE // 4, _SIDE // 4), np.uint8)
        for folder, pixels in (("images", image), ("masks", mask)):
            content = imagecodecs.png_encode(pixels.repeat(4, 0).repeat(4, 1), level=1)
            (root / folder / f"{number:06}.png").write_bytes(content)


def audit(root: Path) -> tuple[float, float]:
    """Returns the seconds, and the peak megabytes of the command and its workers together."""
    start, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "tfrobust", "audit", root]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            family = [process, *process.children()]
            peak = max(peak, sum(each.memory_info().rss for each in family))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.05)
    if process.returncode:
        raise SystemExit(f"The audit of {root} ended with status {process.returncode}.")
    return time.perf_counter() - start, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=10_000, help="the smaller of the two sizes")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    sizes = options.pairs, 10 * options.pairs
    with tempfile.TemporaryDirectory() as folder:
        roots = [Path(folder, str(size)) for size in sizes]
        for root, size in zip(roots, sizes, strict=True):
            write_pairs(root, size)
        rounds = [[audit(root) for root in roots] for _ in range(options.rounds)]
    for size, results in zip(sizes, zip(*rounds, strict=True), strict=True):
        seconds = statistics.median(each[0] for each in results)
        print(
            f"audit of {size:,} pairs: {seconds:.1f} s, {max(each[1] for each in results):.0f} MB"
        )
    ratios = [large[0] / small[0] for small, large in rounds]
    print(
        f"ten times the pairs: {statistics.median(ratios):.1f}x the time "
        f"({min(ratios):.1f}-{max(ratios):.1f}, {len(ratios)} rounds)"
    )


if __name__ == "__main__":
    main()
