"""The one place where a run's faults are recorded, counted and held to their limits."""

from __future__ import annotations

import collections
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NoReturn

from tfrobust.faults.bias import FEWEST_LOSSES, Census, Outcome, biased_losses
from tfrobust.faults.errors import TooManyFaults
from tfrobust.faults.exclusion import IN_VALIDATION, Exclusion
from tfrobust.faults.identity import SampleId
from tfrobust.faults.limits import WINDOW, commonest_cause, limit_passed
from tfrobust.faults.log import FaultLog, as_fault_log
from tfrobust.faults.policy import FaultPolicy
from tfrobust.faults.record import Fault, with_paths
from tfrobust.faults.text import say


class Accountant:
    """Records each fault of one run once, and stops the run at a limit. Thread-safe.

    Args:
        policy: The limits.
        log: Where faults are written. It may hold those of other runs too.
        worker: This worker's index, in a cluster.
        rename: Turns a path into the one that the user knows.
        exclusion: The samples that the user has left out. Their faults are not recorded or counted.

    Attributes:
        epoch: The epoch that new faults are put in.
    """

    def __init__(
        self,
        policy: FaultPolicy | None = None,
        log: FaultLog | str | os.PathLike[str] | None = None,
        *,
        worker: int | None = None,
        rename: Callable[[str], str] = str,
        exclusion: Exclusion | None = None,
    ) -> None:
        self.exclusion = exclusion or Exclusion()
        self.policy = policy or FaultPolicy()
        self.log = as_fault_log(log)
        self.epoch: int | None = None
        self._worker = worker
        self._rename = rename
        self._own = FaultLog(echo=False)
        self._accounts: dict[str, Account] = {}
        self._steps: collections.deque[Fault | None] = collections.deque(maxlen=WINDOW)
        self._steps_in_a_row = 0
        self._unsent: collections.deque[dict[str, Any]] = collections.deque()
        self._said: set[str] = set()

    @property
    def faults(self) -> list[Fault]:
        """The faults so far, in order."""
        return list(self._own)

    @property
    def note_on_counts(self) -> str:
        """What has to be said with a number of lost samples, if any was not measured."""
        is_estimate = any(each.has_estimates for each in list(self._accounts.values()))
        return " (an estimate: some of what was lost could not be counted)" * is_estimate

    def account(self, name: str, total: int | None = None, noun: str = "samples") -> Account:
        """Returns the account of one set, such as `training`, which has `total` members."""
        account = self._accounts.setdefault(name, Account(self, name))
        account.total, account.noun = total or account.total, noun
        return account

    def record(self, fault: Fault, *, quiet: bool = False) -> None:
        """Records a fault that this worker has just met, and counts it against no limit."""
        if (
            fault.path
            and self.exclusion
            and self.exclusion.covers(SampleId(fault.path, fault.item))
        ):
            return
        fault = dataclasses.replace(
            with_paths(fault, self._rename),
            epoch=self.epoch if fault.epoch is None else fault.epoch,
            worker=self._worker,
            time=time.time(),
        )
        if self._own.record(fault):
            self.log.record(fault, quiet=quiet)
            self.tell({"faults": [fault.to_dict()]})

    def withdraw(self, fault: Fault) -> None:
        """Takes back a fault that this worker has recorded, and that has proved to be none."""
        fault = dataclasses.replace(with_paths(fault, self._rename), worker=self._worker)
        news = {"withdrawn": [fault.to_dict()]}
        self.set_state(news)
        self.tell(news)

    def step_passed(self) -> None:
        """Counts a good step."""
        self._steps.append(None)
        self._steps_in_a_row = 0

    def step_failed(self, fault: Fault) -> None:
        """Counts a step that was lost whole, and raises `TooManyFaults` past a limit."""
        self._steps.append(fault)
        self._steps_in_a_row += 1
        bad, tried = list(filter(None, self._steps)), len(self._steps)
        counts = {"bad": len(bad), "among": tried, "tried": tried, "in_a_row": self._steps_in_a_row}
        if limit := limit_passed(self.policy, "steps", **counts):
            self.stop(limit, commonest_cause(bad))

    def start_over(self, *, samples: bool) -> None:
        """Counts the steps afresh after a rewind, and the `samples` too if the data has changed."""
        self._steps.clear()
        self._steps_in_a_row = 0
        for account in self._accounts.values() if samples else ():
            account.clear(account.bad_samples)

    def stop(self, reason: str, advice: str = "") -> NoReturn:
        """Raises `TooManyFaults`, with every fault of the run."""
        lines = [f"Stopped: {reason}.", advice]
        if self.log.path:
            lines.append(f"Every fault is listed in {self._rename(str(self.log.path))}.")
        raise TooManyFaults("\n".join(filter(None, lines)), self.faults) from None

    def say_once(self, message: str) -> None:
        """Tells the user something that is true of the whole run."""
        if message not in self._said:
            self._said.add(message)
            say(message)

    def summarise(self, done: str) -> None:
        """Says what was `done`, and what it cost."""
        errors = [fault for fault in self._own if fault.severity == "error"]
        codes = collections.Counter(fault.code for fault in errors).most_common()
        causes = ", ".join(f"{count:,} {code}" for code, count in codes)
        parts = [f"Skipped: {causes}." if errors else "Nothing was skipped."]
        if warnings := len(self._own) - len(errors):
            parts.append(f"Warnings: {warnings:,}.")
        if len(self._own) and self.log.path:
            parts.append(f"See {self._rename(str(self.log.path))}.")
        say(" ".join([done, *parts]))

    def tell(self, state: dict[str, Any]) -> None:
        """Keeps a part of the state for the other workers, if there are any."""
        if self._worker is not None:
            self._unsent.append(state)

    def news(self) -> list[dict[str, Any]]:
        """Returns what the other workers have yet to learn, for their `set_state`."""
        return [self._unsent.popleft() for _ in range(len(self._unsent))]

    def get_state(self) -> dict[str, Any]:
        """Returns the faults and the counts as JSON values."""
        return {
            "faults": [fault.to_dict() for fault in self._own],
            "accounts": {name: each.get_state() for name, each in list(self._accounts.items())},
            "steps": [[fault and fault.to_dict() for fault in self._steps], self._steps_in_a_row],
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Takes in what `get_state` returned, or any part of it, beside what is known already."""
        for fault in map(Fault.from_dict, state.get("faults", ())):
            if self._own.record(fault):
                self.log.record(fault, quiet=True)
        for fault in map(Fault.from_dict, state.get("withdrawn", ())):
            self._own.withdraw(fault)
            self.log.withdraw(fault)
        for name, stored in state.get("accounts", {}).items():
            self._accounts.setdefault(name, Account(self, name)).set_state(stored)
        if "steps" in state:
            steps, self._steps_in_a_row = state["steps"]
            self._steps.clear()
            self._steps.extend(each and Fault.from_dict(each) for each in steps)


class Account:
    """The samples of one set that are bad at present. Each call takes constant time.

    Attributes:
        total: How many distinct samples the set has, where that is known.
        noun: What the members are called, where they are not samples.
        dropped: How many samples its input has left out, over all passes.
        has_estimates: Whether that includes losses whose size could not be measured.
        census: Lists all its samples with their labels, where the input can.
        is_shared: Whether the other workers read parts of the same set.
        is_a_copy: Whether its input meets the same losses as the chief's, which counts them.
    """

    def __init__(self, accountant: Accountant, name: str) -> None:
        self.accountant, self.name = accountant, name
        self.total: int | None = None
        self.noun = "samples"
        self.dropped = 0
        self.has_estimates = self.is_shared = self.is_a_copy = False
        self.census: Callable[[], Census] = list
        self._labels: dict[SampleId, Collection[str]] | None = None
        self._judged = 0
        self._bad: dict[SampleId, Fault] = {}
        self._named: set[tuple[SampleId, str]] = set()  # With the stage at which each failed.
        self._tried = self._in_a_row = 0
        self._last_position = -2
        self._lock = threading.RLock()

    def beside(self, noun: str, total: int | None = None) -> Account:
        """Returns the account of the set's `batches` or `files`, where those fail whole."""
        return self.accountant.account(f"{self.name} {noun}", total, noun)

    def drop(self, sample: SampleId, fault: Fault, position: int | None = None) -> None:
        """Blames a sample that an input has left out."""
        with self._lock:
            self.dropped += 1
            self.blame(sample, fault, position)

    def blame(self, sample: SampleId, fault: Fault, position: int | None = None) -> None:
        """Records that `sample` is bad, and counts it against the limits.

        Args:
            sample: Which one.
            fault: Why. It is given the sample's identity.
            position: Its place in the pass, which tells how many were tried and fail in a row.
        """
        if self.excludes(sample):
            return
        fault = fault.of(sample)
        if fault.path is None and self.name == "validation":
            fault = dataclasses.replace(fault, message=IN_VALIDATION + fault.message)
        with self._lock:
            if (sample, fault.stage) not in self._named:
                labels = self.labels_of(sample)
                label = next(iter(labels)) if len(labels) == 1 else None
                self.accountant.record(dataclasses.replace(fault, label=label))
                if self.is_shared:
                    bad = [[sample, fault.to_dict()]]
                    self.accountant.tell({"accounts": {self.name: {"bad": bad}}})
            self.count(sample, fault, position)

    def excludes(self, sample: SampleId) -> bool:
        """Returns whether the user has left a sample out."""
        exclusion = self.accountant.exclusion
        return bool(exclusion) and exclusion.covers(sample, self.name)

    def warn_of_bias(self) -> None:
        """Warns once of each label and folder that has lost far more than its share."""
        with self._lock:
            lost, before, self._judged = set(map(_key, self._bad)), self._judged, len(self._bad)
            if len(lost) < FEWEST_LOSSES or len(lost) <= before:
                return
            rows = [(s, labels) for s, labels in self._labelled().items() if not self.excludes(s)]
        has_slices = any(sample.path and sample.item is not None for sample, _ in rows)
        outcomes = (Outcome(sample, sample in lost, labels) for sample, labels in rows)
        said = {f.message.partition(" has lost")[0] for f in self.accountant.faults}
        for fault in biased_losses(outcomes, by_file=has_slices):
            message = IN_VALIDATION * (self.name == "validation") + fault.message
            if message.partition(" has lost")[0] not in said:
                self.accountant.record(dataclasses.replace(fault, message=message))

    def labels_of(self, sample: SampleId) -> Collection[str]:
        """Returns a sample's label, or the classes in its mask, where the input lists them."""
        return self._labelled().get(_key(sample), ())

    def losses(self) -> list[tuple[SampleId, Fault]]:
        """Returns the samples that count as bad, each with its fault."""
        return list(self._bad.items())

    def _labelled(self) -> dict[SampleId, Collection[str]]:
        if self._labels is None:
            self._labels = {_key(sample): labels for sample, labels in self.census()}
        return self._labels

    def withdraw(self, sample: SampleId, fault: Fault) -> None:
        """Undoes `blame`, for a sample that has proved to be sound."""
        with self._lock:
            self._bad.pop(sample, None)
            self._named.discard((sample, fault.stage))
            self.accountant.withdraw(fault.of(sample))

    def leave_out(self, samples: int, *, is_estimate: bool = False) -> None:
        """Counts samples as left out of the epoch that is being read. It records no fault."""
        with self._lock:
            self.dropped += 0 if self.is_a_copy else samples
            self.has_estimates |= is_estimate

    def count(self, member: SampleId, fault: Fault, position: int | None = None) -> None:
        """Counts a bad member without recording it, and raises `TooManyFaults` past a limit."""
        if fault.path and self.excludes(SampleId(fault.path, fault.item)):
            return
        with self._lock:
            self._bad[member] = fault
            self._named.add((member, fault.stage))
            if position is not None:
                self._in_a_row = self._in_a_row + 1 if position == self._last_position + 1 else 1
                self._tried, self._last_position = max(self._tried, position + 1), position
            if limit := limit_passed(
                self.accountant.policy,
                self.noun,
                bad=len(self._bad),
                among=self.total or max(self._tried, WINDOW),
                tried=self.total or self._tried,
                in_a_row=self._in_a_row,
            ):
                self.accountant.stop(limit, commonest_cause(self._bad.values()))

    def clear(self, samples: Callable[[], Iterable[SampleId]]) -> None:
        """No longer counts as bad the `samples` that have been used. They are listed if need be."""
        if self._bad:
            with self._lock:
                for sample in self._bad.keys() & samples():
                    del self._bad[sample]

    def bad_samples(self) -> list[SampleId]:
        """Returns the samples that count as bad."""
        return list(self._bad)

    def get_state(self) -> dict[str, Any]:
        """Returns the bad samples as JSON values."""
        with self._lock:
            bad = [[sample, fault.to_dict()] for sample, fault in self._bad.items()]
            return {"bad": bad, "named": list(self._named), "tried": self._tried}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Takes in what `get_state` returned, beside what is known already."""
        with self._lock:
            for stored, fault in state["bad"]:
                self._bad[SampleId.from_json(stored)] = Fault.from_dict(fault)
                self._named.add((SampleId.from_json(stored), fault["stage"]))
            for stored, stage in state.get("named", ()):
                self._named.add((SampleId.from_json(stored), stage))
            self._tried = max(self._tried, state.get("tried", 0))


def _key(sample: SampleId) -> SampleId:
    """Readers list a sample's files in different orders."""
    return SampleId(min(sample.files), sample.item) if sample.path else sample
