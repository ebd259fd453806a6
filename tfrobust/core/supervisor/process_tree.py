"""The processes that a supervisor has started, and all that they start in turn."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from tfrobust.core.supervisor import guardian
from tfrobust.faults import UsageError

_PR_SET_CHILD_SUBREAPER = 36
_LONGEST_DEATH = 30.0


class ProcessTree:
    """Starts processes that cannot outlive the `with` block, or this process.

    Each gets a session of its own: it keeps the terminal's input and output, but a Ctrl-C reaches
    it only through the supervisor, and so only once.

    Attributes:
        scratch: A folder for their reports, which is removed even if this process is killed.
    """

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self._started: list[subprocess.Popen[bytes]] = []
        self._members: set[psutil.Process] = set()

    def __enter__(self) -> ProcessTree:
        listen, self._to_guardian = os.pipe()
        # The shell exits at once, so the guardian is not our child and is not killed with them.
        # It also ignores the signals that a scheduler sends to every process of a job.
        detach = ["/bin/sh", "-c", 'trap "" HUP INT TERM USR1; exec 3<&0; "$@" <&3 &', "sh"]
        subprocess.run(
            [*detach, sys.executable, guardian.__file__, self.scratch],
            stdin=listen,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            check=True,
        )
        os.close(listen)
        self._earlier_children = set(psutil.Process().children())
        _adopt_orphans(True)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.kill()
        finally:
            _adopt_orphans(False)
            os.close(self._to_guardian)

    def start(
        self, command: Sequence[str], environment: Mapping[str, str], *, reads_input: bool
    ) -> subprocess.Popen[bytes]:
        """Starts one process. It ignores SIGUSR1, a request to save, until it sets a handler."""
        try:
            process = subprocess.Popen(
                command,
                env=environment,
                stdin=None if reads_input else subprocess.DEVNULL,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGUSR1, signal.SIG_IGN),
            )
        except OSError as error:
            is_script = command[0].endswith(".py")
            remedy = "Put `python` before it" if is_script else "Check the command after --"
            raise UsageError(f"Cannot run {command[0]}: {error.strerror}. {remedy}.") from error
        self._started.append(process)
        self._members.add(psutil.Process(process.pid))
        self._tell_guardian()
        return process

    def refresh(self) -> None:
        """Finds new descendants, reaps orphans that have ended, and tells the guardian."""
        found = set()
        for child in set(psutil.Process().children()) - self._earlier_children:
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if child in self._members or os.getsid(child.pid) != os.getsid(0):
                    found |= {child, *child.children(recursive=True)}
        own = {process.pid for process in self._started}
        for member in found:
            if member.pid not in own:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(member.pid, os.WNOHANG)
        members = {member for member in found | self._members if member.is_running()}
        if members != self._members:
            self._members = members
            self._tell_guardian()

    def signal_groups(self, number: int) -> None:
        """Sends a signal to the process group of each process that was started."""
        for process in self._started:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)

    def kill(self) -> None:
        """Kills every member, and waits until their locks, ports and devices are free."""
        deadline = time.monotonic() + _LONGEST_DEATH
        self.refresh()
        self._members |= guardian.kill_all(self._members, [each.pid for each in self._started])
        while time.monotonic() < deadline:
            own_ended = [process.poll() is not None for process in self._started]
            self.refresh()
            alive = [member for member in self._members if is_alive(member.pid)]
            if all(own_ended) and not alive:
                break
            guardian.kill_all(alive, [])
            time.sleep(0.01)
        self._started.clear()
        self._tell_guardian()

    def _tell_guardian(self) -> None:
        lists = [[each.pid for each in group] for group in (self._started, self._members)]
        with contextlib.suppress(BrokenPipeError):
            os.write(self._to_guardian, json.dumps(lists).encode() + b"\n")


def is_alive(pid: int) -> bool:
    """Returns whether a process exists and has not ended."""
    return _state(pid) not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


def is_stopped(pid: int) -> bool:
    """Returns whether a process is frozen by a signal."""
    return _state(pid) == psutil.STATUS_STOPPED


def processor_seconds(pid: int) -> float:
    """Returns the processor time that a process and its descendants have used."""
    total = 0.0
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += sum(process.cpu_times()[:4])
    return total


def _state(pid: int) -> str:
    try:
        return psutil.Process(pid).status()
    except psutil.Error:
        return psutil.STATUS_DEAD


def _adopt_orphans(wanted: bool) -> None:
    """On Linux, makes a descendant whose parent dies our child, so that it can still be found."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(wanted), 0, 0, 0)
