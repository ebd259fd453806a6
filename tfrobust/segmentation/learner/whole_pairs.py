"""The pairs of a split as an input of the evaluation loop."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tfrobust.core.guards.batch_loader import WorkerShard
from tfrobust.core.liveness import watch
from tfrobust.core.storage.outage import Outages
from tfrobust.core.training.adapters.adapter import Adapter
from tfrobust.core.training.batches import Batch
from tfrobust.faults import Account, FaultError, SampleId
from tfrobust.segmentation.data import Pair, Sample
from tfrobust.segmentation.learner.data import Data


class WholePairs(Adapter):
    """Each pair at its own size, in a batch of its own: its image, its truth and its spacing.

    The spacing is in millimetres, or 0 where the file gives none.
    """

    has_stable_ids = True

    def __init__(self, data: Data, split: str, pairs: Sequence[Pair], account: Account) -> None:
        super().__init__(account)
        assert data.loader is not None
        self._loader, self._known_good = data.loader, data.loader.known_good[split]
        self._pairs = pairs
        self._rejected = {p: f for p, f in data.rejected.items() if split in ("all", p.split)}
        self.length = len(self._pairs)
        account.census = lambda: self._loader.census([*pairs, *self._rejected])
        account.total = len(self._pairs) + len(self._rejected)

    def opened(self, *, seed: int | None, share: WorkerShard | None) -> contextlib.closing[Outages]:
        self._outages = Outages(self.account.accountant, known_good=self._known_good)
        return contextlib.closing(self._outages)

    def read(self, number: int) -> Iterator[Batch]:
        for pair, fault in self._rejected.items():
            self.account.drop(pair.id, fault)
        for position, pair in enumerate(self._pairs):
            try:
                sample = self._outages.read(functools.partial(self._read_pair, pair))
            except FaultError as error:
                self.account.drop(pair.id, error.fault, position)
                continue
            for warning in sample.warnings:
                self.account.accountant.record(warning)
            truth = self._loader.task.truth(sample)
            spacing = np.array(sample.geometry.millimetres or [0.0])
            arrays = sample.image, truth.classes, spacing, *truth[1:] * (truth.detail is not None)
            yield Batch(tuple(np.asarray(a)[None] for a in arrays), [position], self._identify)

    def example(self) -> None:
        return None

    def identity(self) -> str:
        return ""

    def skip(self, number: int) -> bool:
        return True

    def _read_pair(self, pair: Pair) -> Sample:
        with watch.reading(pair.id.files):
            return self._loader.read(pair)

    def _identify(self, positions: Any) -> list[SampleId]:
        return [self._pairs[position].id for position in positions]
