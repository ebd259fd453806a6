"""Passes faults and exceptions from tf.data's threads to the run that reads the pipeline."""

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

from tfrobust.core.guards import native_log
from tfrobust.core.guards.causes import (
    are_one_bug,
    cause_of,
    may_be_typo,
    traceback_of,
    without_frames,
)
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
    """A fault that has been found, and is recorded when its sample is taken out of the pipeline.

    Attributes:
        fault: What went wrong.
        sample: Which sample is bad, if the element is a batch.
        together: The number of samples lost, if a whole group failed and no single one is to blame.
        is_estimate: Whether the number of lost samples is an estimate.
        error: What the user's function raised.
    """

    fault: Fault
    sample: SampleId | None = None
    together: int = 0
    is_estimate: bool = False
    error: BaseException | None = dataclasses.field(default=None, compare=False)


class FaultRelay:
    """Connects one running pipeline to the account that counts its faults.

    Attributes:
        account: The account of the run that reads the pipeline. Outside a run, the relay's own.
        logs: The logs that the user passed to `guarded_map`. They get every fault too.
        outages: Waits for storage that has gone away, up to the limit of `account`.
        stop: The exception that ended the pipeline. It is kept here because tf.data replaces every
            exception with an `OpError`.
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
        """Sends faults to a run's `account` during the block. `files` are those that it reads."""
        before, self.stop = (self.account, self.outages), None
        self.account, self.outages = account, Outages(account.accountant, _touch_url)
        self.outages.watch(files)
        try:
            yield
        finally:
            self.outages.close()
            self.account, self.outages = before

    def callback(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function that tf.data or a loading thread will call.

        The wrapper saves an exception in `stop`, and delays Python's exit while a call is running.
        """

        def call(*arguments: Any) -> Any:
            try:
                with self._exit_delay.marked():
                    return function(*arguments)
            except BaseException as error:
                native_log.handled(error)
                if not isinstance(error, FaultError):
                    self.stop = self.stop or error
                raise

        return call

    def note(self, *faults: PendingFault) -> bytes:
        """Returns a "note": a string that stands for these faults inside a tensor.

        Two notes can be concatenated, and the empty string stands for no fault.
        """
        with self._lock:
            for pending in faults:
                if self._numbers.setdefault(pending, len(self._faults)) == len(self._faults):
                    self._faults.append(pending)
                    # The first few keep their frames, to be raised if they prove to be a bug.
                    if pending.error is not None and len(self._faults) > _FEWEST_ALIKE:
                        without_frames(pending.error)
            return b"".join(b"%d " % self._numbers[pending] for pending in faults)

    def faults_in(self, note: bytes) -> list[PendingFault]:
        """Returns the faults that a note stands for."""
        return [self._faults[int(number)] for number in note.split()]

    def raise_if_bug(self, first: Sequence[PendingFault], *, are_all: bool = False) -> None:
        """Raises the user's error if all of the first samples failed in the same way.

        Args:
            first: The faults of the first samples, none of which was good.
            are_all: Whether these are all the samples, so that even a few are enough evidence.
        """
        errors = [pending.error for pending in first]
        are_enough = len(errors) >= min(_FEWEST_ALIKE, self.account.total or _FEWEST_ALIKE)
        if (are_all or are_enough) and errors[0] is not None and are_one_bug(errors):
            earliest = (pending.error for pending in self._faults[:_FEWEST_ALIKE])
            raise next((e for e in earliest if e and are_one_bug([e, errors[0]])), errors[0])

    def enter(self, faults: Iterable[PendingFault], sample: SampleId, position: int) -> None:
        """Records the faults of the element at `position` of a pass, and counts it as dropped."""
        self.account.leave_out(self.record(faults, sample, position))

    def record(self, faults: Iterable[PendingFault], sample: SampleId, position: int) -> int:
        """Records the faults of an element. Returns the number of lost samples, uncounted."""
        account, dropped, together = self.account, set[SampleId](), 0
        # If the run ended during an outage, the samples that were read ahead are not to blame.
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
                for log in () if account.excludes(bad) else self.logs:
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
    """Delays Python's exit until tf.data has stopped calling Python code.

    During shutdown, Python ends any thread that asks for the interpreter, and an iterator's
    destructor then waits for that thread for ever. Without this delay, a script that raises inside
    a loop over a data set would hang.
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
