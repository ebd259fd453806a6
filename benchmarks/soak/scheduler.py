"""Runs the job under the supervisor as a scheduler would, and disturbs it from outside."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from benchmarks.soak.job import Job

DISTURBANCES = ("kill", "preempt", "warn", "outage", "damage")


@dataclasses.dataclass
class Scheduler:
    """Each kind of disturbance comes once, in an order and at steps that the job's seed picks.

    Attributes:
        said: The lines of the job and the supervisor.
        steps: The number, the process and the time of each step that was taken.
    """

    job: Job
    data: Path
    run: Path
    outage_seconds: float = 0.0
    said: list[str] = dataclasses.field(default_factory=list)
    steps: list[tuple[int, int, float]] = dataclasses.field(default_factory=list)

    def soak(self, disturbances: tuple[str, ...] = DISTURBANCES) -> None:
        """Runs the job to its end."""
        random = np.random.default_rng(self.job.seed)
        # Each falls in the first half of a stretch of its own. The first and last have none.
        stretch = self.job.epochs * self.job.steps_per_epoch / (len(disturbances) + 2)
        self._lines = self._output()
        with contextlib.closing(self._lines):
            for place, name in enumerate(random.permutation(disturbances), 1):
                due, seen = stretch * (place + random.random() / 2), len(self.steps)
                while len(self.steps) == seen or self.steps[-1][0] < due:
                    next(self._lines)
                time.sleep(random.random() / 50)
                getattr(self, f"_{name}")(self.steps[-1][1])
            for _ in self._lines:
                pass

    def _kill(self, worker: int) -> None:
        os.kill(worker, signal.SIGKILL)
        self._await_restart(worker)

    def _preempt(self, worker: int) -> None:
        supervisor = psutil.Process(self._supervisor.pid)
        for process in [supervisor, *supervisor.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        self._await_restart(worker)

    def _warn(self, worker: int) -> None:
        self._supervisor.send_signal(signal.SIGUSR1)
        self._await_line("as SIGUSR1 asked")

    def _outage(self, worker: int) -> None:
        away = self.data.rename(self.data.with_name("away"))
        self._await_line("has gone away")
        time.sleep(self.outage_seconds)
        away.rename(self.data)

    def _damage(self, worker: int) -> None:
        process = psutil.Process(worker)
        process.suspend()
        while process.status() != psutil.STATUS_STOPPED:
            time.sleep(0.001)
        newest = max((self.run / "checkpoints").glob("checkpoint-*.zip"))
        newest.write_bytes(newest.read_bytes()[:-100])
        self._kill(worker)

    def _await_restart(self, worker: int) -> None:
        while self.steps[-1][1] == worker:
            next(self._lines)

    def _await_line(self, words: str) -> None:
        while words not in next(self._lines):
            pass

    def _output(self) -> Iterator[str]:
        """Yields the job's lines, and starts it again whenever it has been preempted."""
        job = "benchmarks.soak.job", json.dumps(dataclasses.asdict(self.job)), self.data, self.run
        command = [sys.executable, "-m", "tfrobust", "supervise", "--", sys.executable, "-m", *job]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        status = None
        while status != 0:
            with subprocess.Popen(command, cwd=Path(__file__).parents[2], **streams) as process:
                self._supervisor = process
                try:
                    yield from map(self._noted, process.stdout)
                    status = process.wait()
                finally:
                    process.kill()
            if status not in (0, 128 + signal.SIGTERM):
                raise RuntimeError(f"The job ended with status {status}:\n{''.join(self.said)}")

    def _noted(self, line: str) -> str:
        if line.startswith("step "):
            _, step, worker, when = line.split()
            self.steps.append((int(step), int(worker), float(when)))
        else:
            self.said.append(line)
        return line
