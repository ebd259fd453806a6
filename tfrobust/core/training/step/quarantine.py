"""The samples that have failed a step, which later epochs leave out before it."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tfrobust.core.training.batches import Batch
from tfrobust.core.training.step.diagnosis import holds_non_finite
from tfrobust.core.training.step.outliers import Outlier
from tfrobust.faults import Fault, SampleId


class QuarantinedSample(NamedTuple):
    """A sample, a digest of the values with which it failed, and whether they were not finite.

    `name` is what the log calls it, which can say more than `sample` does.
    """

    sample: SampleId
    digest: str
    fault: Fault
    held_nan: bool
    name: SampleId

    def to_json(self) -> list[Any]:
        """Returns it as JSON values."""
        return [self.sample, self.digest, self.fault.to_dict(), self.held_nan, self.name]

    @classmethod
    def from_json(cls, stored: list[Any]) -> QuarantinedSample:
        """Reads what `to_json` returned."""
        sample, digest, fault, held_nan, *named = stored
        sample, name = (SampleId.from_json(each) for each in (sample, *(named or [sample])))
        return cls(sample, digest, Fault.from_dict(fault), held_nan, name)


class Quarantine:
    """Knows a bad sample again by its identity and its values.

    One that comes back with other values, because it is augmented or has been repaired, is tried
    again, unless it held NaN and still does. Where an identity is only a place in a pass, the
    values alone tell.
    """

    def __init__(self, *, has_stable_ids: bool) -> None:
        self.has_stable_ids = has_stable_ids
        self._by_sample: dict[SampleId, QuarantinedSample] = {}
        self._by_digest: dict[str, list[QuarantinedSample]] = {}
        self._met: collections.Counter[str] = collections.Counter()

    def add(self, culprits: Iterable[QuarantinedSample]) -> None:
        """Takes in samples that have just failed."""
        for culprit in culprits:
            if self.has_stable_ids:
                self._by_sample[culprit.sample] = culprit
            else:
                self._by_digest.setdefault(culprit.digest, []).append(culprit)
                self._met[culprit.digest] += 1

    def begin_epoch(self) -> None:
        """Expects each sample once more."""
        self._met.clear()

    def release(self, outside: Sequence[Outlier]) -> list[QuarantinedSample]:
        """Lets go of the samples that spiked, but for those still `outside`, and returns them."""
        known = {each.sample if self.has_stable_ids else each.digest for each in outside}
        kept: list[QuarantinedSample] = []
        released: list[QuarantinedSample] = []
        for each in self._culprits():
            is_outside = (each.sample if self.has_stable_ids else each.digest) in known
            (kept if is_outside or each.fault.code != "spike" else released).append(each)
        self.set_state({"culprits": [each.to_json() for each in kept], "met": dict(self._met)})
        return released

    def suspects(self, batch: Batch) -> list[int]:
        """Returns the rows whose samples have failed before."""
        known = self._by_sample
        if not known or known.keys().isdisjoint(batch.samples):
            return []
        return [row for row, sample in enumerate(batch.samples) if sample in known]

    def screen(self, batch: Batch) -> tuple[list[int], dict[int, QuarantinedSample]]:
        """Returns the rows that are known culprits, and those of them that are new copies."""
        bad = [row for row in self.suspects(batch) if self._is_unchanged(batch, row)]
        copies = {}
        for row, digest in enumerate(batch.digests(range(batch.size)) if self._by_digest else ()):
            if known := self._by_digest.get(digest):
                bad.append(row)
                if self._met[digest] < len(known):
                    self._met[digest] += 1
                else:
                    copies[row] = known[0]._replace(sample=batch.samples[row])
        return bad, copies

    def get_state(self) -> dict[str, Any]:
        """Returns the culprits as JSON values."""
        return {"culprits": [each.to_json() for each in self._culprits()], "met": dict(self._met)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Takes back what `get_state` returned."""
        self._by_sample, self._by_digest = {}, {}
        self.add(map(QuarantinedSample.from_json, state["culprits"]))
        self._met = collections.Counter(state["met"])

    def _culprits(self) -> list[QuarantinedSample]:
        by_digest = (each for known in self._by_digest.values() for each in known)
        return [*self._by_sample.values(), *by_digest]

    def _is_unchanged(self, batch: Batch, row: int) -> bool:
        culprit = self._by_sample[batch.samples[row]]
        if batch.digests([row]) == [culprit.digest]:
            return True
        return culprit.held_nan and holds_non_finite(batch.take([row]).data)
