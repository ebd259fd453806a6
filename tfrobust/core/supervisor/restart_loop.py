"""`supervise`: restarts a command after each crash or hang, for as long as it makes progress."""

from __future__ import annotations

import dataclasses
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from tfrobust.core.liveness.journal import Read, reads_in_flight
from tfrobust.core.liveness.status import read_statuses
from tfrobust.core.storage import working_path
from tfrobust.core.supervisor.attempt import TICK, Attempt
from tfrobust.core.supervisor.cluster import cluster_variables, free_ports, gpu_variables
from tfrobust.core.supervisor.crashing_files import Suspects
from tfrobust.core.supervisor.failure import Failure, Kind
from tfrobust.core.supervisor.interrupts import Interrupts
from tfrobust.core.supervisor.loopback import on_loopback
from tfrobust.core.supervisor.process_tree import ProcessTree, is_alive
from tfrobust.core.supervisor.restart_log import Restart, record_restart
from tfrobust.core.supervisor.worker import Worker
from tfrobust.faults import UsageError, counted, say

DEFAULT_MAX_RESTARTS = 5
DEFAULT_HANG_TIMEOUT = 300.0

_FIRST_DELAY = 0.25
_LONGEST_DELAY = 30.0


def supervise(
    command: Sequence[str],
    *,
    workers: int = 1,
    max_restarts: int = DEFAULT_MAX_RESTARTS,
    hang_timeout: float = DEFAULT_HANG_TIMEOUT,
    state_dir: str | os.PathLike[str] | None = None,
) -> int:
    """Runs `command`, restarts it after a crash or a hang, and returns the exit status.

    Args:
        command: The program and its arguments.
        workers: Above 1, the size of a local cluster, whose workers are restarted together.
            They divide the GPUs among them, and listen on loopback alone.
        max_restarts: How many restarts in a row may bring no progress: no new checkpoint, and no
            step towards finding a file that crashes the process.
        hang_timeout: The seconds that a training loop may be silent, or a process frozen.
        state_dir: A folder or URL that keeps the restarts, and the files that stop the process.
    """
    _check(command, workers, max_restarts, hang_timeout)
    state = None if state_dir is None else working_path(state_dir)
    scratch = tempfile.TemporaryDirectory(prefix="tfrobust-", ignore_cleanup_errors=True)
    with scratch, ProcessTree(Path(scratch.name)) as tree, Interrupts(tree).handled() as interrupts:
        supervisor = _Supervisor(tree, interrupts, Suspects(state), state, hang_timeout)
        return supervisor.run(command, workers, max_restarts)


def _check(command: Sequence[str], workers: int, max_restarts: int, hang_timeout: float) -> None:
    if sys.platform == "win32":
        raise UsageError("The supervisor needs Linux or macOS. On Windows, use WSL.")
    if not command:
        raise UsageError("No command to run. Try: tfrobust supervise -- python my_script.py")
    if workers < 1:
        raise UsageError(f"--workers is {workers}. Give 1 or more.")
    if max_restarts < 0:
        raise UsageError(f"--max-restarts is {max_restarts}. Give 0 or more.")
    if not hang_timeout > 0:
        raise UsageError(f"--hang-timeout is {hang_timeout:g}. Give a number of seconds above 0.")
    if workers > 1 and os.environ.get("TF_CONFIG"):
        raise UsageError("--workers starts a cluster, but TF_CONFIG names one. Drop one of them.")


@dataclasses.dataclass
class _Supervisor:
    """What is remembered from one start to the next."""

    tree: ProcessTree
    interrupts: Interrupts
    suspects: Suspects
    state_dir: Path | None
    hang_timeout: float
    saved_steps: list[int] = dataclasses.field(default_factory=list)
    uses_tfrobust: bool = False

    def run(self, command: Sequence[str], size: int, max_restarts: int) -> int:
        stalled = 0  # Restarts in a row that have brought no progress.
        is_uncounted = False
        gpus = gpu_variables(size)
        while self.interrupts.number is None:
            workers = self._start(command, gpus)
            outcome = Attempt(workers, self.tree, self.interrupts, self.hang_timeout).wait()
            in_flight = [] if outcome is None else _suspect_reads(workers, *outcome)
            self.tree.kill()
            for worker in workers:
                self.suspects.forget_cleared(worker.folder)
            if outcome is None:
                break
            culprit, failure = outcome
            if failure.kind is Kind.FINAL:
                return failure.status

            step, has_saved = self._note_progress(workers)
            has_blamed = [self.suspects.blame_lone_read(reads, failure) for reads in in_flight]
            has_new_suspects = self.suspects.add(read for reads in in_flight for read in reads)
            if has_saved or any(has_blamed):
                stalled, is_uncounted = 0, False
            # A restart that finds new suspects is not counted. Since any crash finds some, this
            # holds only for every other restart.
            is_uncounted = has_new_suspects and not any(has_blamed) and not is_uncounted
            restart = Restart(
                time=time.time(),
                cause=failure.cause,
                step=step,
                saved_step=self.saved_steps[-1] if self.saved_steps else None,
                worker=culprit.index if size > 1 else None,
            )
            if stalled >= max_restarts and not (is_uncounted and max_restarts):
                self._give_up(restart, failure, stalled)
                return failure.status
            self._back_off(restart, min(_FIRST_DELAY * 2 ** min(stalled, 16), _LONGEST_DELAY))
            stalled += not is_uncounted
        return 0 if self.interrupts.number is None else 128 + self.interrupts.number

    def _start(self, command: Sequence[str], gpus: Sequence[dict[str, str]]) -> list[Worker]:
        if len(gpus) == 1:
            return self._start_workers(command, gpus)
        ports = free_ports(len(gpus))
        variables = [cluster_variables(ports, index) | own for index, own in enumerate(gpus)]
        return on_loopback(ports, lambda: self._start_workers(command, variables))

    def _start_workers(
        self, command: Sequence[str], environments: Sequence[dict[str, str]]
    ) -> list[Worker]:
        workers = []
        for index, variables in enumerate(environments):
            folder = self.tree.scratch / str(index)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True, exist_ok=True)
            self.suspects.instructions(self.hang_timeout).write(folder)
            worker = Worker(
                self.tree,
                command,
                index=index,
                folder=folder,
                variables=variables,
                hang_timeout=self.hang_timeout,
                now=self.interrupts.now,
                uses_tfrobust=self.uses_tfrobust,
            )
            workers.append(worker)
        return workers

    def _note_progress(self, workers: Sequence[Worker]) -> tuple[int | None, bool]:
        """Returns the last step trained, and whether a checkpoint not seen before was saved."""
        statuses = [each for worker in workers for each in read_statuses(worker.folder).values()]
        self.uses_tfrobust |= bool(statuses)
        step = max((each.step for each in statuses if each.step is not None), default=None)
        saved = max((each.saved for each in statuses if each.saved is not None), default=None)
        # A script may train twice, so a lower step can be progress too.
        if saved is None or saved in self.saved_steps:
            return step, False
        self.saved_steps.append(saved)
        return step, True

    def _back_off(self, restart: Restart, delay: float) -> None:
        say(f"{_describe(restart)}; restarting in {delay:g} s")
        if self.state_dir is not None:
            record_restart(self.state_dir, restart)
        until = self.interrupts.now + delay
        while self.interrupts.now < until and self.interrupts.number is None:
            self.interrupts.pause(TICK)

    def _give_up(self, last: Restart, failure: Failure, stalled: int) -> None:
        tried = f"{counted(stalled, 'restart')} made no progress" if stalled else "restarts are off"
        say(f"{_describe(last)}; giving up: {tried} (--max-restarts)")
        if failure.kind is Kind.HUNG:
            say("if the work is only slow, raise --hang-timeout")
        if last.step is not None and last.saved_step is None:
            say("nothing was saved: set checkpoint_dir, or a smaller checkpoint_every")


def _suspect_reads(
    workers: Sequence[Worker], culprit: Worker, failure: Failure
) -> list[list[Read]]:
    """Returns the unfinished reads of each process that a file may have crashed or hung."""
    if failure.kind is Kind.HUNG:
        hung = [each for each in workers if not each.is_busy() and each.is_running()]
        return [reads for each in hung for reads in reads_in_flight(each.folder).values()]
    if failure.kind in (Kind.KILLED, Kind.CRASHED, Kind.ABORTED):
        found = reads_in_flight(culprit.folder)
        return [reads for pid, reads in found.items() if not is_alive(pid)]
    return []


def _describe(restart: Restart) -> str:
    who = "the process" if restart.worker is None else f"worker {restart.worker}"
    steps = [
        f"{verb} step {step:,}"
        for verb, step in (("reached", restart.step), ("saved", restart.saved_step))
        if step is not None
    ]
    return f"{who} {restart.cause}" + (f" ({', '.join(steps)})" if steps else "")
