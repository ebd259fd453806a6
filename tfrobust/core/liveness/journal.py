"""Records which files a process is reading, so that the supervisor can blame one for a crash.

A file that was being read during a crash is a "suspect". After the restart it is read alone, with
all other reads paused. If the process crashes again, the file is left out.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from tfrobust.faults.errors import FaultError
from tfrobust.faults.record import Fault

_INSTRUCTIONS_NAME = "instructions.json"
_CLEARED_NAME = "cleared.jsonl"
_SLOT_BYTES = 16384
_LINGER_SECONDS = 0.05


@dataclasses.dataclass(frozen=True)
class Read:
    """A read that has begun and not yet ended.

    Attributes:
        token: Its number, which grows with each read of a process.
        sample: The token of the outermost read that contains this one.
        runs_alone: Whether it includes a suspect, so that other reads are paused for it.
        paths: The absolute paths of its files.
    """

    token: int
    sample: int
    runs_alone: bool
    paths: Sequence[str]


@dataclasses.dataclass(frozen=True)
class Instructions:
    """What the supervisor tells a worker about files that may crash it.

    Attributes:
        read_alone: The suspects.
        leave_out: The files of each sample that must not be read, and the reason.
        longest_wait: The most seconds that one read waits for another.
    """

    read_alone: Sequence[str]
    leave_out: Sequence[tuple[Sequence[str], str]]
    longest_wait: float

    def write(self, folder: Path) -> None:
        """Stores the instructions for the processes that will report to `folder`."""
        (folder / _INSTRUCTIONS_NAME).write_text(json.dumps(vars(self)))


class Journal:
    """Writes this process's unfinished reads to a file, and makes suspects run alone.

    Every wait has a time limit, since the other read may need the waiting thread. A suspect that
    could not be read alone is not blamed.
    """

    def __init__(self, folder: Path) -> None:
        given = Instructions(**json.loads((folder / _INSTRUCTIONS_NAME).read_bytes()))
        self._longest_wait = given.longest_wait
        self._suspects = set(given.read_alone)
        self._left_out = {paths[0]: (paths, cause) for paths, cause in given.leave_out}
        self._cleared = folder / _CLEARED_NAME
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        self._file = os.open(folder / f"{os.getpid()}.reads", flags, 0o600)
        self._changed = threading.Condition()
        self._tokens = itertools.count(1)
        self._reads: dict[int, tuple[Read, int]] = {}
        self._waiting_suspects = 0
        self._overdue: set[int] = set()

    def begin(self, paths: Sequence[str], enclosing: int) -> int:
        """Records a read, as a part of `enclosing` if that is unfinished. Returns its token."""
        given = {os.path.abspath(os.fsdecode(path)): path for path in paths}
        self._refuse_left_out(given)
        with self._changed:
            outer = self._outer(given, enclosing)
            runs_alone = outer.runs_alone if outer else not self._suspects.isdisjoint(given)
            if outer is None:
                self._await_turn(runs_alone)
            token = next(self._tokens)
            read = Read(token, outer.sample if outer else token, runs_alone, list(given))
            taken = {slot for _, slot in self._reads.values()}
            slot = next(slot for slot in itertools.count() if slot not in taken)
            self._reads[token] = read, slot
            line = json.dumps(vars(read)).encode()
            if len(line) < _SLOT_BYTES:
                self._write(slot, line)
        return token

    def end(self, token: int) -> bool:
        """Ends a read, and clears its files of suspicion. Returns whether it was unfinished."""
        entry = self._reads.get(token)
        if entry and entry[0].runs_alone:
            time.sleep(_LINGER_SECONDS)  # A fatal signal may still be on its way to another thread.
        with self._changed:
            if token not in self._reads:
                return False
            read, slot = self._reads.pop(token)
            self._write(slot, b"")
            self._overdue.discard(token)
            if read.runs_alone:
                self._suspects.difference_update(read.paths)
                with contextlib.suppress(OSError), self._cleared.open("a") as file:
                    file.write(json.dumps(read.paths) + "\n")
            self._changed.notify_all()
        return True

    def _refuse_left_out(self, given: dict[str, str]) -> None:
        for absolute, path in given.items():
            paths, cause = self._left_out.get(absolute, ((), ""))
            if paths and all(each in given for each in paths):
                related = tuple(other for other in given.values() if other != path)
                message = f"reading it stopped the process ({cause}), and again when tried alone"
                code = "out_of_memory" if "SIGKILL" in cause else "decoder_crash"
                raise FaultError(
                    Fault(code=code, stage="decode", path=path, related=related, message=message)
                )

    def _outer(self, given: dict[str, str], enclosing: int) -> Read | None:
        if enclosing in self._reads:
            return self._reads[enclosing][0]
        reads = (read for read, _ in self._reads.values())
        return next((read for read in reads if all(path in read.paths for path in given)), None)

    def _await_turn(self, runs_alone: bool) -> None:
        def in_the_way() -> set[int]:
            reads = (read for read, _ in self._reads.values())
            return {read.token for read in reads if runs_alone or read.runs_alone} - self._overdue

        def is_free() -> bool:
            return not in_the_way() and (runs_alone or not self._waiting_suspects)

        self._waiting_suspects += runs_alone
        try:
            while not is_free():
                before = in_the_way()
                if not self._changed.wait_for(is_free, self._longest_wait):
                    self._overdue |= before & in_the_way()
                    self._changed.notify_all()
        finally:
            self._waiting_suspects -= runs_alone

    def _write(self, slot: int, line: bytes) -> None:
        with contextlib.suppress(OSError):
            os.pwrite(self._file, line + b"\n", slot * _SLOT_BYTES)


def reads_in_flight(folder: Path) -> dict[int, list[Read]]:
    """Returns the unfinished reads of each process that has any, oldest first, by process id."""
    found: dict[int, list[Read]] = {}
    for path in folder.glob("*.reads"):
        slots = path.read_bytes()
        for start in range(0, len(slots), _SLOT_BYTES):
            with contextlib.suppress(ValueError, TypeError):
                read = Read(**json.loads(slots[start : slots.index(b"\n", start)]))
                found.setdefault(int(path.stem), []).append(read)
    return {pid: sorted(reads, key=lambda read: read.token) for pid, reads in found.items()}


def cleared_paths(folder: Path) -> set[str]:
    """Returns the suspects that were read to the end."""
    cleared: set[str] = set()
    with contextlib.suppress(OSError, ValueError):
        for line in (folder / _CLEARED_NAME).read_bytes().splitlines():
            cleared.update(json.loads(line))
    return cleared
