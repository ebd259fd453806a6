"""A lease that keeps two machines out of one folder, and expires when its holder dies.

The holder rewrites a small file every few seconds. A run that finds the file watches it: if it
changes, the folder is in use, and if it stays as it is, its holder is gone. No two clocks are
compared.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import socket
import threading
import time
from typing import Any, Protocol

import psutil

from tfrobust.core.liveness import watch
from tfrobust.core.storage.errors import InUse
from tfrobust.faults import say

LEASE_NAME = ".lease"
RENEWAL_SECONDS = 5.0
EXPIRY_SECONDS = 30.0

_SECONDS_BETWEEN_LOOKS = 0.5
_LONGEST_RELEASE = 10.0
_held: set[str] = set()

Record = dict[str, Any]


class Folder(Protocol):
    """Where a lease is kept. Every method may raise `OSError`."""

    url: str

    def read(self, name: str) -> bytes:
        """Returns the content of a file, which is empty if there is none."""

    def upload(self, name: str, content: bytes) -> None:
        """Writes a file."""

    def remove(self, name: str) -> None:
        """Deletes a file."""


class Lease:
    """One run's right to write in `folder`. Thread-safe.

    Attributes:
        is_taken: Whether `take` has succeeded.
    """

    def __init__(self, folder: Folder) -> None:
        self.is_taken = False
        self._folder = folder
        self._record: Record = {
            "version": 1,
            "id": secrets.token_hex(8),
            "folder": folder.url,
            "host": socket.gethostname(),
            "boot": psutil.boot_time(),
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
            "renewals": 0,
        }
        self._before: Record = {}
        self._loss: str | None = None
        self._ending = threading.Event()
        self._renewer = threading.Thread(target=self._keep, name="tfrobust-lease", daemon=True)

    def take(self) -> None:
        """Waits until any other holder is known to be gone, or else raises `InUse`."""
        found = self._read()
        # A holder that was only paused must still find, when it wakes, that it has been replaced.
        self._record["is_kept"] = found.get("is_kept", False)
        if found and not self._has_ended(found):
            self._record["is_kept"] |= self._wait_for_expiry(found)
        self._before = found
        self._write()
        _held.add(self._record["id"])
        self._renewer.start()
        self.is_taken = True  # Last, since `release` may be running on another thread.

    def confirm(self) -> None:
        """Reads the lease, and raises `InUse` if another run has taken it."""
        found = self._read()
        if found and found["id"] != self._record["id"] and found != self._before:
            self.give_up(f"{self._folder.url} has been taken over by {_name_of(found)}")
        self.raise_if_lost()

    def give_up(self, cause: str) -> None:
        """Leaves the folder to another run."""
        self._loss = self._loss or cause

    def raise_if_lost(self) -> None:
        """Raises `InUse` if the lease is known to be lost. This reads nothing."""
        if self._loss:
            raise InUse(
                f"{self._loss}, so this run writes no more there. "
                "Let the other run go on, or choose another folder."
            )

    def release(self) -> None:
        """Frees the folder. If that cannot be done now, the lease expires."""
        self._ending.set()
        if self.is_taken:
            self._renewer.join(_LONGEST_RELEASE)
        _held.discard(self._record["id"])

    def refusal(self) -> InUse:
        """Returns the error that tells the user who holds the folder."""
        return InUse(
            f"{self._folder.url} is in use by {_name_of(self._read())}. "
            "Stop it, or choose another folder."
        )

    def _has_ended(self, holder: Record) -> bool:
        """Returns whether a holder has left, or was a process of this machine that has died."""
        if holder.get("has_ended"):
            return True
        if any(holder.get(key) != self._record[key] for key in ("host", "boot")):
            return False
        # A scheme may have two names, as `s3` and `s3a`, so only the rest is compared.
        places = (str(each.get("folder")).split("://")[-1] for each in (holder, self._record))
        if len(set(places)) > 1:  # The lease was copied with its folder.
            return True
        if holder["pid"] == os.getpid():
            return holder["id"] not in _held
        try:
            process = psutil.Process(holder["pid"])
            is_same = process.create_time() == holder.get("started")
            return not is_same or process.status() == psutil.STATUS_ZOMBIE
        except psutil.Error as error:
            return isinstance(error, psutil.NoSuchProcess)

    def _wait_for_expiry(self, holder: Record) -> bool:
        """Returns whether the lease has expired, rather than been removed by its holder."""
        say(
            f"{self._folder.url} is held by {_name_of(holder)}; waiting for up to "
            f"{EXPIRY_SECONDS:g} s to see whether it is still running"
        )
        deadline, is_over = time.monotonic() + EXPIRY_SECONDS, False
        while not is_over:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            watch.beat()
            is_over = time.monotonic() >= deadline
            found = self._read()
            if not found or found.get("has_ended"):
                return False
            if found != holder:
                raise self.refusal()
        return True

    def _keep(self) -> None:
        while not self._ending.wait(RENEWAL_SECONDS):
            with contextlib.suppress(OSError):  # Whoever writes next learns of a loss.
                self.confirm()
                self._write()
        with contextlib.suppress(OSError):
            self.confirm()
            if self._record["is_kept"]:
                self._record["has_ended"] = True
                self._write()
            else:
                self._folder.remove(LEASE_NAME)

    def _write(self) -> None:
        self._record["renewals"] += 1
        self._folder.upload(LEASE_NAME, json.dumps(self._record).encode())

    def _read(self) -> Record:
        """Returns nothing for a lease that is missing or damaged. Its holder writes it again."""
        try:
            found = json.loads(self._folder.read(LEASE_NAME))
        except ValueError:
            return {}
        return found if isinstance(found, dict) and {"id", "pid", "host"} <= found.keys() else {}


def _name_of(holder: Record) -> str:
    return "another run" + (f" (process {holder['pid']} on {holder['host']})" if holder else "")
