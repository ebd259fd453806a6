"""The long soak: whether it ends with the undisturbed weights, and its share of time training."""

from __future__ import annotations

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.soak.job import Job
from benchmarks.soak.scheduler import Scheduler


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=60)
    options = parser.parse_args()
    sizes = {"samples": 2000, "side": 96, "filters": 32, "batch_size": 16}
    job = Job(seed=options.seed, epochs=options.epochs, checkpoint_every=50, **sizes)
    with tempfile.TemporaryDirectory() as name:
        data, calm, soaked = (Path(name) / each for each in ("data", "calm", "soaked"))
        job.write_data(data)
        scheduler, start = Scheduler(job, data, soaked, outage_seconds=10), time.monotonic()
        scheduler.soak()
        seconds = time.monotonic() - start
        times = (when for _, _, when in scheduler.steps)
        step = statistics.median(later - sooner for sooner, later in itertools.pairwise(times))
        kept = len({number for number, _, _ in scheduler.steps})
        print(
            f"{kept:,} steps of {1000 * step:.0f} ms in {seconds:.0f} s: "
            f"{kept * step / seconds:.1%} of the time training; "
            f"{len(scheduler.steps) - kept} steps repeated; {len(job.bad)} bad samples",
            flush=True,
        )
        Scheduler(job, data, calm).soak(())
        distance = np.linalg.norm(np.load(soaked / "weights.npy") - np.load(calm / "weights.npy"))
    print(f"Distance from the weights of the undisturbed run: {distance:g}")
    sys.exit(int(distance != 0))


if __name__ == "__main__":
    main()
