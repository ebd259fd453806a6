"""One supervised process, watched through its exit code and the files in which it reports."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

from tfrobust.core.liveness.journal import Read, reads_in_flight
from tfrobust.core.liveness.status import FINAL_NAME, FOLDER_VARIABLE, Mode, read_statuses
from tfrobust.core.supervisor.failure import Ending, Failure, Kind, explain_exit
from tfrobust.core.supervisor.hangs import Silence
from tfrobust.core.supervisor.process_tree import (
    ProcessTree,
    is_alive,
    is_stopped,
    processor_seconds,
)

_ENDING_VARIABLE = "TFROBUST_ENDING"
_STARTUP_FOLDER = str(Path(__file__).with_name("startup"))


class Worker:
    """Starts a command that reports to `folder`, and watches it.

    `uses_tfrobust` says whether an earlier start sent heartbeats. A program that never sends any is
    not taken to hang when it is silent.
    """

    def __init__(
        self,
        tree: ProcessTree,
        command: Sequence[str],
        *,
        index: int,
        folder: Path,
        variables: Mapping[str, str],
        hang_timeout: float,
        now: float,
        uses_tfrobust: bool,
    ) -> None:
        self.index = index
        self.folder = folder
        self._uses_tfrobust = uses_tfrobust
        self._timeout = hang_timeout
        self._ending_path = folder / "ending.json"
        self._silence = Silence(hang_timeout, now)
        self._last_healthy = now
        self._hang: Failure | None = None
        python_path = filter(None, [_STARTUP_FOLDER, os.environ.get("PYTHONPATH")])
        environment = {
            **os.environ,
            **variables,
            FOLDER_VARIABLE: str(folder),
            _ENDING_VARIABLE: str(self._ending_path),
            "PYTHONPATH": os.pathsep.join(python_path),
        }
        self._process = tree.start(command, environment, reads_input=index == 0)

    def is_running(self) -> bool:
        """Returns whether the command has yet to exit."""
        return self._process.poll() is None

    def is_busy(self) -> bool:
        """Returns whether the command, or the Python that it started, is alive and has not hung."""
        python = Ending.read(self._ending_path).pid
        return self._hang is None and (self.is_running() or bool(python and is_alive(python)))

    def observe(self, now: float) -> None:
        """Reads the heartbeats and the processor time, and notes a hang."""
        statuses = read_statuses(self.folder)
        beats = sum(status.beats for status in statuses.values())
        self._silence.observe(now, beats, processor_seconds(self._process.pid))
        modes = [status.mode for pid, status in statuses.items() if is_alive(pid)]
        mode = max(modes, default=Mode.NOT_WATCHING) if self._uses_tfrobust or statuses else None
        pending = self.pending_failure()
        if pending is None:
            self._last_healthy = now
        silent = self._silence.seconds
        overdue = min(silent, now - self._last_healthy) > self._timeout
        if overdue or self._silence.is_hang(mode, is_reading=bool(self.live_reads())):
            self._hang = pending or Failure(Kind.HUNG, f"hung, silent for {silent:.0f} s")

    def failure(self) -> Failure | None:
        """Returns why the worker has failed, if it has."""
        code = self._process.poll()
        if code is None:
            return self._hang
        return self._explain(code) if code else None

    def pending_failure(self) -> Failure | None:
        """Returns the failure of a worker that has not exited yet: it is frozen, or has raised."""
        if not self.is_running():
            return None
        ending = Ending.read(self._ending_path)
        if ending.kinds:
            return self._explain(1)
        pids = {self._process.pid, ending.pid, *read_statuses(self.folder)}
        is_frozen = any(is_stopped(pid) for pid in pids if pid is not None)
        return Failure(Kind.DISTURBED, "was frozen by a signal") if is_frozen else None

    def live_reads(self) -> dict[int, list[Read]]:
        """Returns the unfinished reads of each process that is alive."""
        return {pid: reads for pid, reads in reads_in_flight(self.folder).items() if is_alive(pid)}

    def send_signal(self, number: int) -> None:
        """Signals Python alone if it is the command, so that its helpers can finish the step.

        Otherwise the whole process group is signalled.
        """
        pid, python = self._process.pid, Ending.read(self._ending_path).pid
        if self.is_running() or (python and is_alive(python)):
            with contextlib.suppress(ProcessLookupError):
                (os.kill if python == pid else os.killpg)(pid, number)

    def ask_to_stop(self, number: int) -> None:
        """Sends a signal, and wakes the worker if it is frozen."""
        self.send_signal(number)
        if self.is_running():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGCONT)

    def _explain(self, code: int) -> Failure:
        final = self.folder / FINAL_NAME
        message = final.read_text("utf-8", "replace") if final.exists() else None
        return explain_exit(code, Ending.read(self._ending_path), message)
