"""Where a running pipeline reports the samples that it drops."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import threading
from collections.abc import Callable, Iterable, Iterator

from tfrobust.faults import Fault, FaultLog, FaultPolicy, SampleTally, TooManyFaults
from tfrobust.guards.keys import SampleKey

Sink = Callable[[Fault, int], None]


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


class Ledger:
    """Records what one pipeline drops, and ends it at a limit or a bug.

    An exception cannot cross tf.data whole, so it is kept in `stop` for the reader to raise.
    """

    def __init__(self, policy: FaultPolicy, logs: Iterable[FaultLog] = ()) -> None:
        self.logs = list(logs)
        self.total: int | None = None
        self.stop: BaseException | None = None
        self._policy = policy
        self._tally: SampleTally | None = None
        self._sink: Sink | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def reporting_to(self, sink: Sink, policy: FaultPolicy) -> Iterator[None]:
        """Hands each fault, and how many samples it dropped, to a run with its own limits."""
        before = self._sink, self._policy
        self._sink, self._policy, self._tally, self.stop = sink, policy, None, None
        try:
            yield
        finally:
            (self._sink, self._policy), self._tally = before, None

    def enter(self, position: int, findings: bytes) -> None:
        """Records the findings of the element at `position` of a pass. Called by the pipeline."""
        with self._lock:
            lost: set[SampleKey] = set()
            for finding in _decode(findings):
                dropped = set(finding.samples) - lost if finding.fault.severity == "error" else ()
                lost.update(dropped)
                if self._sink is not None:
                    self._sink(finding.fault, len(dropped))
                for log in self.logs:
                    log.record(finding.fault, quiet=self._sink is not None)
                for sample in dropped:
                    self.count(sample, finding.fault, position)

    def count(self, sample: SampleKey, fault: Fault, position: int) -> None:
        """Counts one bad sample, and raises `TooManyFaults` past a limit."""
        self._tally = self._tally or SampleTally(self._policy, self.total)
        if reason := self._tally.failed(sample.paths or sample.position, fault, position):
            self.halt(TooManyFaults(reason, self.logs[0] if self.logs else ()))

    def halt(self, error: BaseException) -> None:
        """Keeps `error` for the reader, and raises it inside the pipeline."""
        self.stop = self.stop or error
        raise error
