"""Collects the faults of one call, for its result, its log and the terminal."""

from __future__ import annotations

import collections
import dataclasses
import json
import os
import threading
import time
from typing import NoReturn

from tfrobust.faults import (
    Fault,
    FaultLog,
    FaultPolicy,
    TooManyFaults,
    as_fault_log,
    say,
    with_paths,
)
from tfrobust.storage import original_path
from tfrobust.training.cluster import Cluster


class Recorder:
    """The faults of one run. In a cluster, every worker learns all and the chief writes them."""

    def __init__(
        self,
        fault_log: FaultLog | str | os.PathLike[str] | None,
        policy: FaultPolicy | None,
        cluster: Cluster,
    ) -> None:
        self.policy = policy or FaultPolicy()
        self.epoch: int | None = None
        self.log = as_fault_log(fault_log if cluster.is_chief else None)
        self._own = FaultLog(echo=self.log.echo)
        self._cluster = cluster
        self._unsent: list[Fault] = []
        self._said: set[str] = set()
        self._lock = threading.Lock()

    @property
    def faults(self) -> list[Fault]:
        """The faults so far, in order."""
        return list(self._own)

    def record(self, fault: Fault, *, quiet: bool = False) -> None:
        """Records a fault that this worker has just met."""
        fault = dataclasses.replace(
            with_paths(fault, original_path),
            epoch=self.epoch if fault.epoch is None else fault.epoch,
            worker=self._cluster.index if self._cluster.size > 1 else None,
            time=time.time(),
        )
        if self._own.record(fault, quiet=quiet):
            self.log.record(fault, quiet=True)
            with self._lock:
                self._unsent.append(fault)

    def adopt(self, fault: Fault) -> None:
        """Takes in a fault from a checkpoint or from another worker, as it is."""
        if self._own.record(fault, quiet=True):
            self.log.record(fault, quiet=True)

    def say_once(self, message: str) -> None:
        """Tells the user something that is true of the whole run."""
        if message not in self._said:
            self._said.add(message)
            say(message)

    def exchange(self, stop: TooManyFaults | None = None) -> None:
        """Shares new faults with the other workers, and raises on all if one is past a limit."""
        with self._lock:
            unsent, self._unsent = self._unsent, []
        reasons = [str(stop)] if stop else []
        if self._cluster.size > 1:
            news = {"faults": [fault.to_dict() for fault in unsent], "reasons": reasons}
            message = json.dumps(news).encode() if unsent or stop else b""
            received = [json.loads(each) for each in self._cluster.gather_bytes(message) if each]
            for stored in (stored for each in received for stored in each["faults"]):
                self.adopt(Fault.from_dict(stored))
            reasons = [reason for each in received for reason in each["reasons"]]
        if reasons:
            self.stop(reasons[0])

    def stop(self, reason: str) -> NoReturn:
        """Ends the run at a limit."""
        where = f"\nEvery fault is listed in {self._where()}." if self.log.path else ""
        raise TooManyFaults(reason + where, self.faults) from None

    def summarise(self, done: str) -> None:
        """Says what was `done`, and what it cost."""
        errors = [fault for fault in self.faults if fault.severity == "error"]
        codes = collections.Counter(fault.code for fault in errors).most_common()
        causes = ", ".join(f"{count:,} {code}" for code, count in codes)
        warnings = len(self.faults) - len(errors)
        parts = [f"Skipped: {causes}." if errors else "Nothing was skipped."]
        if warnings:
            parts.append(f"Warnings: {warnings:,}.")
        if self.faults and self.log.path:
            parts.append(f"See {self._where()}.")
        say(" ".join([done, *parts]))

    def _where(self) -> str:
        return original_path(str(self.log.path))
