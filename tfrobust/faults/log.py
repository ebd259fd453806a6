"""The log in which a run names its faults."""

from __future__ import annotations

import atexit
import collections
import dataclasses
import functools
import json
import os
import shutil
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path

from tfrobust.faults.errors import UsageError
from tfrobust.faults.record import FORMAT_VERSION, Fault
from tfrobust.faults.text import say

_SECONDS_BETWEEN_TRIES = 1.0
_MOST_ALIKE = 5


class FaultLog:
    """The faults of a run, in memory and optionally in a JSON Lines file. Thread-safe.

    ```python
    log = FaultLog("faults.jsonl")
    fit_robust(model, dataset, fault_log=log)
    bad_files = {fault.path for fault in log}
    ```

    A bad sample is recorded once, however many epochs meet it.

    Args:
        path: A file that each fault is appended to. The faults already in it are read first.
        echo: Whether new faults are also written to standard error: the first few of each code.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, *, echo: bool = True) -> None:
        self.path = None if path is None else Path(path)
        self.echo = echo
        self._lock = threading.RLock()
        self._faults: dict[Hashable, Fault] = {}
        self._unwritten: collections.deque[Callable[[], None]] = collections.deque()
        self._echoed: collections.Counter[tuple[str, str]] = collections.Counter()
        self._retrier: threading.Thread | None = None
        if self.path is not None:
            self._faults = {identity(fault): fault for fault in _open(self.path)}

    def __iter__(self) -> Iterator[Fault]:
        with self._lock:
            return iter(list(self._faults.values()))

    def __len__(self) -> int:
        return len(self._faults)

    def record(self, fault: Fault, *, quiet: bool = False) -> bool:
        """Adds `fault` unless it is already there, and returns whether it was new."""
        if fault.time is None:
            fault = dataclasses.replace(fault, time=time.time())
        with self._lock:
            is_new = self._faults.setdefault(identity(fault), fault) is fault
            if is_new and self.path is not None:
                self._unwritten.append(functools.partial(_append, self.path, fault))
                self.flush()
        if is_new and self.echo and not quiet:
            self._echo(fault)
        return is_new

    def _echo(self, fault: Fault) -> None:
        """Prints the first few faults of each kind, and then only how many there have been."""
        word = "skipped" if fault.severity == "error" else "warning"
        with self._lock:
            self._echoed[word, fault.code] += 1
            count = self._echoed[word, fault.code]
        if count <= _MOST_ALIKE:
            say(f"{word}: {fault}")
        elif count == _MOST_ALIKE + 1 or str(count).rstrip("0") == "1":
            where = f"{self.path} has" if self.path else "the log has"
            say(f"{word}: {fault.code}, {count:,} so far. No more are printed: {where} each")

    def withdraw(self, fault: Fault) -> None:
        """Removes a fault that has proved to be none, from the file too."""
        with self._lock:
            if self._faults.pop(identity(fault), None) and self.path is not None:
                self._unwritten.append(functools.partial(_remove, self.path, fault))
                self.flush()

    def flush(self) -> None:
        """Writes the faults that the file lacks. What a full disk refuses is tried again later."""
        if self.path is None:
            return
        with self._lock:
            try:
                while self._unwritten:
                    self._unwritten[0]()
                    self._unwritten.popleft()
            except OSError as error:
                if not (self._retrier and self._retrier.is_alive()):
                    cause = f"cannot write to {self.path} ({error.strerror})"
                    say(f"{cause}; faults are kept in memory until it can be written")
                    self._retrier = threading.Thread(target=self._retry, daemon=True)
                    self._retrier.start()
                    atexit.register(self.flush)

    def _retry(self) -> None:
        while True:
            time.sleep(_SECONDS_BETWEEN_TRIES)
            with self._lock:
                self.flush()
                if not self._unwritten:
                    self._retrier = None
                    atexit.unregister(self.flush)
                    return


def as_fault_log(log: FaultLog | str | os.PathLike[str] | None) -> FaultLog:
    """Returns the log that a `fault_log` argument stands for."""
    return log if isinstance(log, FaultLog) else FaultLog(log)


def identity(fault: Fault) -> Hashable:
    """Returns what makes two records the same fault."""
    if fault.path is not None:
        return fault.code, fault.severity, fault.path, fault.item
    if fault.stage == "step" and fault.item is not None:
        return fault.code, fault.stage, fault.item, fault.worker
    if fault.stage == "step":
        return fault.code, fault.stage, fault.epoch, fault.step, fault.worker, fault.message
    return fault.code, fault.stage, fault.item, fault.related, fault.message


def _open(path: Path) -> list[Fault]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch()
        *lines, unfinished = path.read_bytes().split(b"\n") if path.is_file() else [b""]
        if path.is_dir():
            raise UsageError(f"The fault log {path} is a folder. Name a file.")
    except OSError as error:
        raise UsageError(f"Cannot open the fault log {path}: {error.strerror}.") from error
    foreign = UsageError(f"{path} holds something other than a fault log. Name another file.")
    if not b'{"version"'.startswith(unfinished[:10]):
        raise foreign
    faults = []
    for line in filter(bytes.strip, lines):
        try:
            stored = json.loads(line)
            version = stored["version"]
            if version <= FORMAT_VERSION:
                faults.append(Fault.from_dict(stored))
        except (ValueError, TypeError, KeyError):
            raise foreign from None
        if version > FORMAT_VERSION:
            raise UsageError(f"{path} was written by a newer tfrobust. Upgrade to read it.")
    return faults


def _append(path: Path, fault: Fault) -> None:
    """Adds one line, whole or not at all."""
    _drop_unfinished_line(path)
    try:
        with path.open("a", encoding="ascii") as file:
            file.write(json.dumps(fault.to_dict()) + "\n")
    except OSError:
        _drop_unfinished_line(path)
        raise


def _remove(path: Path, fault: Fault) -> None:
    """Replaces the file, in one move, by a copy that lacks the line of `fault`."""
    if not path.is_file():
        return
    path, unwanted = path.resolve(), identity(fault)
    lines = filter(bytes.strip, path.read_bytes().split(b"\n")[:-1])
    kept = (line for line in lines if identity(Fault.from_dict(json.loads(line))) != unwanted)
    copy = path.with_name(f".{path.name}.new")
    with copy.open("wb") as file:
        shutil.copymode(path, copy)
        file.writelines(line + b"\n" for line in kept)
        file.flush()
        os.fsync(file.fileno())
    copy.replace(path)


def _drop_unfinished_line(path: Path) -> None:
    """Removes the part of a line that a kill or a full disk left at the end of the file."""
    if not path.is_file() or path.stat().st_size == 0:
        return
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        if file.read(1) != b"\n":
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)
