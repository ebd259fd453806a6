"""Carries findings and exceptions out of tf.data, to the account of whoever is reading."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tfrobust.faults import Account, Accountant, Fault, FaultError, FaultLog, FaultPolicy, SampleId

_QUIET_SECONDS = 0.2
_LONGEST_WAIT = 5.0


@dataclasses.dataclass(frozen=True)
class Finding:
    """A fault of one element.

    Attributes:
        fault: What went wrong.
        sample: Which sample is bad, where the element is a batch.
        together: How many samples were lost together, where none of them is known to be bad.
    """

    fault: Fault
    sample: SampleId | None = None
    together: int = 0


class Ledger:
    """The link between one running pipeline and an account.

    Attributes:
        account: Where findings are entered: its own, or that of the run that reads the pipeline.
        logs: The user's logs, which learn of each fault in either case.
        stop: What ended the pipeline. An exception cannot cross tf.data whole.
    """

    def __init__(self, policy: FaultPolicy | None = None, log: FaultLog | None = None) -> None:
        self.logs = [] if log is None else [log]
        self.stop: BaseException | None = None
        self.account = Accountant(policy or FaultPolicy(max_fault_fraction=1), log).account("input")
        self._findings: list[Finding] = []
        self._tickets: dict[Finding, int] = {}
        self._lock = threading.Lock()
        self._calls = _Calls()

    @contextlib.contextmanager
    def reporting_to(self, account: Account) -> Iterator[None]:
        """Hands each fault to a run, which has its own limits."""
        before, self.account, self.stop = self.account, account, None
        try:
            yield
        finally:
            self.account = before

    def callback(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns `function`, made fit to be called from another thread than the reader's."""

        def call(*arguments: Any) -> Any:
            try:
                with self._calls.marked():
                    return function(*arguments)
            except FaultError:
                raise
            except BaseException as error:
                self.stop = self.stop or error
                raise

        return call

    def note(self, *findings: Finding) -> bytes:
        """Returns the string that stands for findings in a tensor. Two may be concatenated."""
        with self._lock:
            for finding in findings:
                if self._tickets.setdefault(finding, len(self._findings)) == len(self._findings):
                    self._findings.append(finding)
            return b"".join(b"%d " % self._tickets[finding] for finding in findings)

    def findings(self, note: bytes) -> list[Finding]:
        """Reverses `note`."""
        return [self._findings[int(ticket)] for ticket in note.split()]

    def enter(
        self,
        findings: Iterable[Finding],
        sample: SampleId,
        position: int,
        among: Account | None = None,
    ) -> None:
        """Enters the findings of the element at `position` of a pass.

        It counts `among` the members of another account if it is no sample, but a source of some.
        """
        account, dropped = self.account, set[SampleId]()
        for finding in findings:
            bad = finding.sample or sample
            fault = finding.fault if finding.together else finding.fault.of(bad)
            try:
                if finding.together or fault.severity != "error" or bad in dropped:
                    account.lose(fault, finding.together)
                elif among is None:
                    account.drop(bad, fault, position + len(dropped))
                    dropped.add(bad)
                else:
                    account.lose(fault, 1)
                    among.count(bad, fault, position)
            finally:
                for log in self.logs:
                    log.record(fault, quiet=True)


class _Calls:
    """Lets the interpreter exit while tf.data is still reading ahead through Python code.

    Python ends any thread that asks for the interpreter once it is shutting down, and an iterator's
    destructor then waits for that thread for ever. A script that fails in a loop over a data set
    would hang. So the exit first waits until the buffers are full and the calls have ceased.
    """

    def __init__(self) -> None:
        self._threads: set[int] = set()
        self._last = -_QUIET_SECONDS
        atexit.register(self._wait)

    @contextlib.contextmanager
    def marked(self) -> Iterator[None]:
        self._threads.add(threading.get_ident())
        try:
            yield
        finally:
            self._last = time.monotonic()
            self._threads.discard(threading.get_ident())

    def _wait(self) -> None:
        deadline = time.monotonic() + _LONGEST_WAIT
        while (now := time.monotonic()) < deadline and (
            self._threads or now < self._last + _QUIET_SECONDS
        ):
            time.sleep(0.01)
