"""Where a running pipeline reports the samples that it drops."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Hashable, Iterable, Iterator

from tfrobust.faults import (
    Account,
    Accountant,
    Fault,
    FaultLog,
    FaultPolicy,
    SampleId,
    TooManyFaults,
)
from tfrobust.guards.keys import SampleKey


@dataclasses.dataclass(frozen=True)
class Finding:
    """A fault, and the samples that it touched."""

    fault: Fault
    samples: tuple[SampleKey, ...]


def encode(findings: Iterable[Finding]) -> bytes:
    """Returns findings as the string that travels with an element. Two may be concatenated."""
    return "".join(json.dumps(dataclasses.asdict(each)) + "\n" for each in findings).encode()


def _decode(text: bytes) -> Iterator[Finding]:
    for line in text.splitlines():
        stored = json.loads(line)
        samples = (SampleKey(key["position"], tuple(key["paths"])) for key in stored["samples"])
        yield Finding(Fault.from_dict(stored["fault"]), tuple(samples))


@dataclasses.dataclass(frozen=True)
class Population:
    """The elements among which faults are counted against the limits.

    Attributes:
        name: The same for all places that see the same samples.
        total: How many distinct samples there are, if that is known.
        batch_size: How many samples an element holds, if it is a batch.
    """

    name: Hashable
    total: int | None = None
    batch_size: int | None = None


class Ledger:
    """Records what one pipeline drops, and ends it at a limit or a bug.

    An exception cannot cross tf.data whole, so it is kept in `stop` for the reader to raise.
    """

    def __init__(self, policy: FaultPolicy, logs: Iterable[FaultLog] = ()) -> None:
        self.logs = list(logs)
        self.stop: BaseException | None = None
        self._account = self._own = Accountant(policy, *self.logs[:1]).account("samples")

    @contextlib.contextmanager
    def reporting_to(self, account: Account) -> Iterator[None]:
        """Hands each fault to a run, which has its own limits."""
        before, self._account, self.stop = self._account, account, None
        try:
            yield
        finally:
            self._account = before

    def enter(
        self, among: Population, position: int, findings: bytes, *, is_lost: bool = False
    ) -> None:
        """Records the findings of the element at `position` of a pass. Called by the pipeline.

        `is_lost` matters only where the element is a batch: it says that none of it is left.
        """
        account = self._account
        account.total = account.total or among.total
        place = position * (among.batch_size or 1)
        lost: dict[SampleKey, Fault] = {}
        try:
            for finding in _decode(findings):
                fault = finding.fault
                dropped = [each for each in finding.samples if each not in lost]
                for log in self.logs if account is not self._own else ():
                    log.record(fault, quiet=True)
                if fault.severity != "error" or not dropped:
                    account.accountant.record(fault)
                    continue
                if len(finding.samples) == 1:
                    account.drop(dropped[0].id, fault, place + len(lost))
                else:
                    account.lose(fault, len(dropped))
                lost.update(dict.fromkeys(dropped, fault))
            if among.batch_size and is_lost and lost:
                batch = SampleId(None, position)
                account.beside("batches").count(batch, next(iter(lost.values())), position)
        except TooManyFaults as stop:
            self.halt(stop)

    def halt(self, error: BaseException) -> None:
        """Keeps `error` for the reader, and raises it inside the pipeline."""
        self.stop = self.stop or error
        raise error
