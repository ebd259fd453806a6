"""The journal of reads in flight, from which a supervisor learns which file killed a process."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from tfrobust.faults.errors import FaultError
from tfrobust.faults.record import FORMAT_VERSION, Fault

_BRIEF_NAME = "brief.json"
_CLEARED_NAME = "cleared.jsonl"
_SLOT_BYTES = 16384
_LINGER_SECONDS = 0.05


@dataclasses.dataclass(frozen=True)
class Read:
    """One read in flight.

    Attributes:
        token: Grows with each read of a process.
        sample: The token of the outermost read that this is a part of.
        on_trial: Whether it holds a suspect, and so was meant to run alone.
        paths: Absolute paths.
    """

    token: int
    sample: int
    on_trial: bool
    paths: Sequence[str]


class Journal:
    """Writes the reads of this process to fixed slots of a file, and runs suspects alone.

    Waits are bounded, since the read that is waited for may need the waiting thread. A trial that
    could not run alone convicts nobody.
    """

    def __init__(self, folder: Path) -> None:
        brief = json.loads((folder / _BRIEF_NAME).read_bytes())
        self._longest_wait: float = brief["longest_wait"]
        self._suspects = set(brief["suspects"])
        self._convicted = {paths[0]: (paths, cause) for paths, cause in brief["convicted"]}
        self._cleared = folder / _CLEARED_NAME
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        self._file = os.open(folder / f"{os.getpid()}.reads", flags, 0o600)
        self._changed = threading.Condition()
        self._tokens = itertools.count(1)
        self._reads: dict[int, tuple[Read, int]] = {}
        self._waiting_trials = 0
        self._overdue: set[int] = set()

    def begin(self, paths: Sequence[str], enclosing: int) -> int:
        """Records a read, within the read `enclosing` if that is in flight. Returns its token."""
        given = {os.path.abspath(os.fsdecode(path)): path for path in paths}
        self._refuse_convicted(given)
        with self._changed:
            outer = self._outer(given, enclosing)
            on_trial = outer.on_trial if outer else not self._suspects.isdisjoint(given)
            if outer is None:
                self._await_turn(on_trial)
            token = next(self._tokens)
            read = Read(token, outer.sample if outer else token, on_trial, list(given))
            taken = {slot for _, slot in self._reads.values()}
            slot = next(slot for slot in itertools.count() if slot not in taken)
            self._reads[token] = read, slot
            line = json.dumps(vars(read)).encode()
            if len(line) < _SLOT_BYTES:
                self._write(slot, line)
        return token

    def end(self, token: int) -> bool:
        """Forgets a read and clears its suspects. Returns whether it was in flight."""
        entry = self._reads.get(token)
        if entry and entry[0].on_trial:
            time.sleep(_LINGER_SECONDS)  # A fatal signal may still be on its way to another thread.
        with self._changed:
            if token not in self._reads:
                return False
            read, slot = self._reads.pop(token)
            self._write(slot, b"")
            self._overdue.discard(token)
            if read.on_trial:
                self._suspects.difference_update(read.paths)
                with contextlib.suppress(OSError), self._cleared.open("a") as file:
                    file.write(json.dumps(read.paths) + "\n")
            self._changed.notify_all()
        return True

    def _refuse_convicted(self, given: dict[str, str]) -> None:
        for absolute, path in given.items():
            paths, cause = self._convicted.get(absolute, ((), ""))
            if paths and all(each in given for each in paths):
                related = tuple(other for other in given.values() if other != path)
                message = f"reading it stopped the process ({cause}), and again when tried alone"
                code = "decoder_crash"
                raise FaultError(
                    Fault(code=code, stage="decode", path=path, related=related, message=message)
                )

    def _outer(self, given: dict[str, str], enclosing: int) -> Read | None:
        if enclosing in self._reads:
            return self._reads[enclosing][0]
        reads = (read for read, _ in self._reads.values())
        return next((read for read in reads if all(path in read.paths for path in given)), None)

    def _await_turn(self, on_trial: bool) -> None:
        def in_the_way() -> set[int]:
            reads = (read for read, _ in self._reads.values())
            return {read.token for read in reads if on_trial or read.on_trial} - self._overdue

        def is_free() -> bool:
            return not in_the_way() and (on_trial or not self._waiting_trials)

        self._waiting_trials += on_trial
        try:
            while not is_free():
                before = in_the_way()
                if not self._changed.wait_for(is_free, self._longest_wait):
                    self._overdue |= before & in_the_way()
                    self._changed.notify_all()
        finally:
            self._waiting_trials -= on_trial

    def _write(self, slot: int, line: bytes) -> None:
        with contextlib.suppress(OSError):
            os.pwrite(self._file, line + b"\n", slot * _SLOT_BYTES)


def write_brief(
    folder: Path,
    *,
    suspects: Iterable[str],
    convicted: Iterable[tuple[Sequence[str], str]],
    longest_wait: float,
) -> None:
    """Tells the processes that will report to `folder` which files to try alone or leave out."""
    brief = {
        "version": FORMAT_VERSION,
        "suspects": list(suspects),
        "convicted": list(convicted),
        "longest_wait": longest_wait,
    }
    (folder / _BRIEF_NAME).write_text(json.dumps(brief))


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
