"""One job with 2% bad files, 1% bad batches and three kills, with ours and with plain Keras.

The peer is `Model.fit` with `ignore_errors` and `BackupAndRestore`. Both save every 10 steps, and
both are restarted at once. A bad batch is one that holds an image with infinite values.
"""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

SAMPLES, BATCH_SIZE, EPOCHS, SIDE, SAVE_EVERY = 1600, 8, 3, 32, 10
BAD_FILES = set(range(7, SAMPLES, 50))
POISONED = {300, 1100}
KILLS = [135, 317, 502]


def write_data(folder):
    random = np.random.default_rng(0)
    paths = [str(folder / f"{number}.png") for number in range(SAMPLES)]
    for number, path in enumerate(paths):
        Image.fromarray(random.integers(128 << number % 2, size=(SIDE, SIDE), dtype="u1")).save(
            path
        )
        if number in BAD_FILES:
            Path(path).write_bytes(Path(path).read_bytes()[:200])
    gains = [np.inf if number in POISONED else 1 / 255 for number in range(SAMPLES)]
    columns = [paths, list(range(SAMPLES)), [number % 2 for number in range(SAMPLES)], gains]
    (folder / "index.json").write_text(json.dumps(columns))


def run_job(side, data, run, kills):
    run.mkdir()
    command = [sys.executable, "-m", "benchmarks.recovery_job", side, data, run, json.dumps(kills)]
    for _ in range(len(kills) + 1):
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        print(done.stderr[-1000:], file=sys.stderr)
    steps = [json.loads(line) for line in (run / "steps.jsonl").read_text().splitlines()]
    return steps, None if done.returncode else np.load(run / "weights.npy")


def recovery_times(steps):
    """Returns, for each kill, the seconds until the run had passed the step that it was at."""
    times = []
    for place, (step, after) in enumerate(itertools.pairwise(steps)):
        if step["process"] != after["process"]:
            where = step["epoch"], step["batch"]
            passed = next(s for s in steps[place + 1 :] if (s["epoch"], s["batch"]) > where)
            times.append(passed["time"] - step["time"])
    return times


def report(side, data, folder):
    calm_steps, calm = run_job(side, data, folder / f"{side}-calm", [])
    steps, weights = run_job(side, data, folder / f"{side}-killed", KILLS)

    def seen(journal):
        return {(step["epoch"], int(number)) for step in journal for number in step["samples"]}

    good = set(itertools.product(range(EPOCHS), set(range(SAMPLES)) - BAD_FILES - POISONED))
    is_whole = weights is not None and np.isfinite(weights).all()
    print(
        f"{side}: finished: {weights is not None}; weights finite: {is_whole}; "
        f"good samples lost: {len(good - seen(steps))} "
        f"(in skipped batches: {len(good - seen(calm_steps))}); "
        f"steps repeated: {len(steps) - len(calm_steps)}; "
        f"time to recover: {statistics.median(recovery_times(steps)):.1f} s; "
        f"distance: {np.nan if weights is None else np.linalg.norm(weights - calm):g}",
        flush=True,
    )


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_data(folder)
        for side in ("ours", "keras"):
            report(side, folder, folder)


if __name__ == "__main__":
    main()
