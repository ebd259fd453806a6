"""Batches from a `zip` of Keras image flows, as of images and their masks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tfrobust.core.guards.causes import is_bug
from tfrobust.core.guards.fault_relay import PendingFault
from tfrobust.core.training import keras_private
from tfrobust.core.training.adapters.py_dataset import (
    Loaded,
    PythonBatches,
    lost_batch,
    samples_of_flows,
)
from tfrobust.core.training.adapters.single_rows import fault_of_row, files_shown, is_flow
from tfrobust.core.training.batches import Batch, as_tensors
from tfrobust.faults import Account, SampleId


def flows_in(source: Any) -> Sequence[Any]:
    """Returns the members of a `zip`, if all are Keras image flows."""
    members = source.__reduce__()[1] if isinstance(source, zip) else ()
    return members if all(map(is_flow, members)) else ()


class ZippedFlowsAdapter(PythonBatches):
    """Reads flows together, so that a bad file costs the same row in each.

    Flows with one seed make the same random changes to their images. To keep that true, a batch
    that loses a row is made again on every side, from that side's earlier random state.

    Args:
        flows: The members of the `zip`.
        account: Where losses are reported.
        is_endless: Whether epochs are counted in steps. If not, each is one pass over the files.
    """

    has_stable_ids = True

    def __init__(self, flows: Sequence[Any], account: Account, *, is_endless: bool) -> None:
        super().__init__(account, [path for flow in flows for path in files_shown(flow)])
        self._flows, account.total = flows, flows[0].n
        self.length = len(flows[0])
        loads = iter(self._load, None)
        self._loads = itertools.chain(self._measure(loads), loads)
        self.length = None if is_endless else self.length

    def read(self, number: int) -> Iterator[Batch]:
        numbers = itertools.cycle(range(len(self._flows[0])))
        return self._accepted(
            zip(numbers, itertools.islice(self._loads, self.length), strict=False)
        )

    def _identify(self, numbers: Any) -> list[SampleId]:
        return samples_of_flows(self._flows, numbers)

    def _load(self) -> Loaded:
        begun, batches, faults = [], [], dict[int | None, PendingFault]()
        for flow in self._flows:
            with flow.lock:
                numbers = next(flow.index_generator)
            begun.append((flow, numbers, np.random.get_state()))
            try:
                batches.append(self._make(*begun[-1]))
            except Exception as error:
                if is_bug(error):
                    raise
                faults.update(self._bad_rows(flow, numbers) or {None: lost_batch("a batch", error)})
        size = min(len(numbers) for _, numbers, _ in begun)
        table = np.stack([numbers[:size] for _, numbers, _ in begun], 1)
        if None in faults or len(faults) == size:
            return Loaded(None, faults, table)
        if faults:
            bad = np.array(list(faults), int)
            batches = [self._make(flow, np.delete(rows, bad), state) for flow, rows, state in begun]
        return Loaded(as_tensors(tuple(batches)), faults, table)

    def _make(self, flow: Any, numbers: np.ndarray, random_state: Any) -> Any:
        def read() -> Any:
            np.random.set_state(random_state)
            return keras_private.samples_of_flow(flow, numbers)

        return self._relay.outages.read(read)

    def _bad_rows(self, flow: Any, numbers: np.ndarray) -> dict[int | None, PendingFault]:
        faults: dict[int | None, PendingFault] = {}
        for row, sample in enumerate(samples_of_flows([flow], numbers[:, None])):
            try:
                keras_private.samples_of_flow(flow, numbers[[row]])
            except Exception as error:
                faults[row] = fault_of_row(error, list(sample.files), int(numbers[row]))
        return faults
