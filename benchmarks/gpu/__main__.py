"""Times steps and whole runs on a GPU against their peers. Without one, all is scaled down.

Each measurement has a process of its own, so that it has the device and its memory to itself. The
two sides of a row take turns.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.timing import Comparison, real_data

STEPS = {
    "unet": "A step of unet",
    "resnet50": "A step of a ResNet-50 classifier",
    "wide_mlp": "A step of a wide MLP",
    "tiny_mlp": "A step of a tiny MLP, 32 steps to a call",
}
ROWS = (*STEPS, "train", "torch")

Result = dict[str, float]


def job(module: str, *arguments: object, python: str = sys.executable) -> Result:
    """Runs one measurement, and returns the last line that it prints."""
    command = [python, "-m", f"benchmarks.gpu.{module}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def in_turn(
    ours: Callable[[], Result], peer: Callable[[], Result], rounds: int
) -> tuple[Comparison, list[Result], list[Result]]:
    """Returns the times of both sides, and all that each measured."""
    mine, theirs = [], []
    for number in range(rounds):
        sides = [(ours, mine), (peer, theirs)]
        for measure, results in reversed(sides) if number % 2 else sides:
            results.append(measure())
    seconds = ([each["seconds"] for each in side] for side in (mine, theirs))
    return Comparison(*seconds), mine, theirs


def compare_steps(name: str, size: str, rounds: int) -> None:
    times, *sides = in_turn(
        lambda: job("step", name, "fit_robust", size),
        lambda: job("step", name, "fit", size),
        rounds,
    )
    times.report(f"{STEPS[name]}, against Model.fit", as_time=True)
    ours, peer = (max(each["peak_bytes"] for each in side) / 2**20 for side in sides)
    print(f"  peak memory: {ours / peer:.2f}x (ours {ours:,.0f} MiB, peer {peer:,.0f} MiB)")


def compare_runs(
    work: str, settings: str, peer: Callable[[Path], Result], minutes: float, rounds: int
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        config, run = Path(scratch, "settings.toml"), Path(scratch, "run")
        config.write_text(f"minutes = {minutes}\n{settings}")
        times, _, _ = in_turn(
            lambda: job("run", "train", run, real_data("camvid"), config), lambda: peer(run), rounds
        )
    times.report(work)
    ours, theirs = (1 / statistics.median(side) for side in (times.ours, times.peer))
    print(f"  crops a second: ours {ours:,.0f}, peer {theirs:,.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"Of {', '.join(ROWS)}.")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--minutes", type=float, default=1.5, help="Of each run of train.")
    parser.add_argument("--torch-python", default=sys.executable, help="The peer's interpreter.")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}")
    device = job("step", "device")
    size = "full" if device["is_gpu"] else "small"
    print(f"On {device['name']}" + ("" if device["is_gpu"] else ", scaled down"), flush=True)
    crop, batch = (256, 16) if device["is_gpu"] else (64, 4)
    resnet = (
        f'model = "unet"\nencoder = "resnet18"\nencoder_weights = "none"\n'
        f"crop_size = {crop}\nbatch_size = {batch}\n"
    )

    def torch_peer(_: Path) -> Result:
        arguments = real_data("camvid"), crop, batch, options.minutes * 30
        return job("torch_peer", *arguments, python=options.torch_python)

    for row in options.rows or ROWS:
        if row in STEPS:
            compare_steps(row, size, options.rounds)
        elif row == "train":
            work = "tfrobust train on CamVid, against its step on one batch on the device"
            settings = 'model = "unet"\n' + f"crop_size = {crop}\nfilters = 4" * (size == "small")
            bare_step = lambda run: job("run", "step", run)  # noqa: E731
            compare_runs(work, settings, bare_step, options.minutes, options.rounds)
        else:
            work = f"The same with resnet18 at {crop}x{crop}, against segmentation_models.pytorch"
            compare_runs(work, resnet, torch_peer, options.minutes, options.rounds)


if __name__ == "__main__":
    main()
