"""Where a running pipeline reports the samples that it drops."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator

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
        self._policy = policy
        self._tallies: dict[Hashable, tuple[SampleTally, int]] = {}
        self._sink: Sink | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def reporting_to(self, sink: Sink, policy: FaultPolicy) -> Iterator[None]:
        """Hands each fault, and how many samples it dropped, to a run with its own limits."""
        before = self._sink, self._policy
        self._sink, self._policy, self._tallies, self.stop = sink, policy, {}, None
        try:
            yield
        finally:
            (self._sink, self._policy), self._tallies = before, {}

    def enter(
        self, among: Population, position: int, findings: bytes, *, is_lost: bool = False
    ) -> None:
        """Records the findings of the element at `position` of a pass. Called by the pipeline.

        `is_lost` matters only where the element is a batch: it says that none of it is left.
        """
        with self._lock:
            lost: dict[SampleKey, Finding] = {}
            for finding in _decode(findings):
                dropped = finding.samples if finding.fault.severity == "error" else ()
                dropped = tuple(sample for sample in dropped if sample not in lost)
                lost.update(dict.fromkeys(dropped, finding))
                if self._sink is not None:
                    self._sink(finding.fault, len(dropped))
                for log in self.logs:
                    log.record(finding.fault, quiet=self._sink is not None)
            # The samples of a batch that is lost whole are not known to be bad.
            alone = [(key, each.fault) for key, each in lost.items() if len(each.samples) == 1]
            for row, (key, fault) in enumerate(alone):
                place = position * (among.batch_size or 1) + row
                self._count(among, key.paths or key.position, fault, place)
            if among.batch_size and is_lost and lost:
                batches = Population((among.name, "batches"))
                self._count(batches, position, next(iter(lost.values())).fault, position)

    def halt(self, error: BaseException) -> None:
        """Keeps `error` for the reader, and raises it inside the pipeline."""
        self.stop = self.stop or error
        raise error

    def _count(self, among: Population, name: Hashable, fault: Fault, position: int) -> None:
        tally, last = self._tallies.get(among.name, (None, -1))
        # Among those tried, each pass is counted by itself: a sample may have moved.
        if tally is None or (among.total is None and position <= last):
            tally = SampleTally(self._policy, among.total)
        self._tallies[among.name] = tally, position
        if reason := tally.failed(name, fault, position):
            self.halt(TooManyFaults(reason, self.logs[0] if self.logs else ()))
