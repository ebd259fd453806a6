"""Carries findings and exceptions out of tf.data, to the account of whoever is reading."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tfrobust.core.guards.causes import are_one_bug, cause_of, may_be_typo, traceback_of
from tfrobust.core.storage.outage import Outages
from tfrobust.faults import (
    Account,
    Accountant,
    Fault,
    FaultError,
    FaultLog,
    FaultPolicy,
    SampleId,
    printable,
    say,
)

_FEWEST_ALIKE = 10
_QUIET_SECONDS = 0.2
_LONGEST_WAIT = 5.0


@dataclasses.dataclass(frozen=True)
class PendingFault:
    """A fault of one element.

    Attributes:
        fault: What went wrong.
        sample: Which sample is bad, where the element is a batch.
        together: How many samples were lost together, where none of them is known to be bad.
        is_estimate: Whether the number of samples that it has cost could not be measured.
        error: What the user's function raised.
    """

    fault: Fault
    sample: SampleId | None = None
    together: int = 0
    is_estimate: bool = False
    error: BaseException | None = dataclasses.field(default=None, compare=False)


class FaultRelay:
    """The link between one running pipeline and an account.

    Attributes:
        account: Where findings are entered: its own, or that of the run that reads the pipeline.
        logs: The user's logs, which learn of each fault in either case.
        outages: What waits for the storage, within the limit of that account.
        stop: What ended the pipeline. An exception cannot cross tf.data whole.
    """

    def __init__(self, policy: FaultPolicy | None = None, log: FaultLog | None = None) -> None:
        self.logs = [] if log is None else [log]
        self.stop: BaseException | None = None
        own = Accountant(
            policy or FaultPolicy(max_fault_fraction=1),
            FaultLog(echo=False) if log is None else log,
        )
        self.account, self.outages = own.account("input"), Outages(own, _touch_url)
        self._faults: list[PendingFault] = []
        self._numbers: dict[PendingFault, int] = {}
        self._lock = threading.Lock()
        self._exit_delay = _ExitDelay()
        self._has_shown = False

    @contextlib.contextmanager
    def reporting_to(self, account: Account, files: Sequence[str] = ()) -> Iterator[None]:
        """Hands each fault to a run, which has its own limits, and reads these `files`."""
        before, self.stop = (self.account, self.outages), None
        self.account, self.outages = account, Outages(account.accountant, _touch_url)
        self.outages.watch(files)
        try:
            yield
        finally:
            self.outages.close()
            self.account, self.outages = before

    def callback(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns `function`, made fit to be called from another thread than the reader's."""

        def call(*arguments: Any) -> Any:
            try:
                with self._exit_delay.marked():
                    return function(*arguments)
            except BaseException as error:
                if not isinstance(error, FaultError):
                    self.stop = self.stop or error
                raise

        return call

    def note(self, *faults: PendingFault) -> bytes:
        """Returns the string that stands for findings in a tensor. Two may be concatenated."""
        with self._lock:
            for pending in faults:
                if self._numbers.setdefault(pending, len(self._faults)) == len(self._faults):
                    self._faults.append(pending)
            return b"".join(b"%d " % self._numbers[pending] for pending in faults)

    def faults_in(self, note: bytes) -> list[PendingFault]:
        """Reverses `note`."""
        return [self._faults[int(number)] for number in note.split()]

    def raise_if_bug(self, first: Sequence[PendingFault], *, are_all: bool = False) -> None:
        """Is given the findings of the first samples if all have failed. Raises if it is a bug."""
        errors = [pending.error for pending in first]
        are_enough = len(errors) >= min(_FEWEST_ALIKE, self.account.total or _FEWEST_ALIKE)
        if (are_all or are_enough) and errors[0] is not None and are_one_bug(errors):
            raise errors[0]

    def enter(self, faults: Iterable[PendingFault], sample: SampleId, position: int) -> None:
        """Records the findings of the element at `position` of a pass, and counts its loss."""
        self.account.leave_out(self.record(faults, sample, position))

    def record(self, faults: Iterable[PendingFault], sample: SampleId, position: int) -> int:
        """Records the findings of an element, and returns how many samples they have cost."""
        account, dropped, together = self.account, set[SampleId](), 0
        # What is read ahead of a wait that was cut short fails for that reason alone.
        for pending in () if isinstance(self.stop, InterruptedError) else faults:
            bad, path = pending.sample or sample, pending.fault.path
            if bad.path and bad.item is not None and path and path not in bad.files:
                bad = SampleId(path, None, bad.files)  # A file that a record or a line refers to.
            fault = pending.fault if pending.together else pending.fault.of(bad)
            account.has_estimates |= pending.is_estimate
            try:
                if pending.together or fault.severity != "error" or bad in dropped:
                    account.accountant.record(fault)
                    together += pending.together
                else:
                    account.blame(bad, fault, position + len(dropped))
                    dropped.add(bad)
            finally:
                for log in self.logs:
                    log.record(fault, quiet=True)
                self._show_once(pending.error)
        return together + len(dropped)

    def _show_once(self, error: BaseException | None) -> None:
        if (
            error
            and may_be_typo(error)
            and self.account.accountant.log.echo
            and not self._has_shown
        ):
            self._has_shown = True
            say("this may be a mistake in the code, so here is the first traceback:")
            print("\n".join(map(printable, traceback_of(error).splitlines())), file=sys.stderr)


def _touch_url(url: str) -> None:
    try:
        tf.io.gfile.stat(url)
    except tf.errors.OpError as error:
        kind = FileNotFoundError if isinstance(error, tf.errors.NotFoundError) else OSError
        raise kind(cause_of(error)) from None


class _ExitDelay:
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
