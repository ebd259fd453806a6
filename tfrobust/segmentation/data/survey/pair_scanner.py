"""Has pairs inspected in worker processes, through crashes and outages."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Sequence

from tfrobust.core.storage.outage import Outages
from tfrobust.faults import Accountant, Fault, FaultLog, FaultPolicy, UsageError
from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.files import both_ends
from tfrobust.segmentation.data.formats.decoder_check import check_decoder
from tfrobust.segmentation.data.formats.registry import FORMAT_OF_EXTENSION, extension_of
from tfrobust.segmentation.data.options import DEFAULT_DECODE_TIMEOUT, ReadLimits
from tfrobust.segmentation.data.reader import fault_of
from tfrobust.segmentation.data.survey.pair_scan import PairReport, PairScan, ScanRequest, inspect
from tfrobust.segmentation.data.survey.workers import Crash, map_isolated

ProgressCallback = Callable[[int, int], object]
"""Is told how many pairs are done, and of how many."""


class PairScanner:
    """Inspects the pairs of one data set. No file is blamed for storage that has gone away.

    Attributes:
        outages: What waits for that storage.
    """

    def __init__(
        self, limits: ReadLimits, jobs: int | None, progress: ProgressCallback | None
    ) -> None:
        self._limits, self._jobs, self._progress = limits, jobs, progress
        policy = FaultPolicy(outage_seconds=limits.outage_seconds)
        self._accountant = Accountant(policy, FaultLog(echo=False))
        self.outages = Outages(self._accountant)

    @property
    def warnings(self) -> list[Fault]:
        """One for each outage so far."""
        return self._accountant.faults

    def verdicts(self, requests: Sequence[ScanRequest]) -> list[PairReport]:
        """Returns what is found of each pair.

        Raises:
            TooManyFaults: The storage stays away for too long.
        """
        self.outages.watch([path for each in requests for path in each.pair.files])
        results: dict[int, PairScan] = {}
        pending, is_first = list(range(len(requests))), True
        while pending:
            met_outage = self._inspect(requests, pending, results)
            failed = [n for n in pending if any(f.severity == "error" for f in results[n].faults)]
            # Results come in batches, so a short outage may be over before it is looked for.
            is_back = (n for n in failed if is_first and _can_be_read_now(results[n]))
            pending, is_first = failed if met_outage else list(is_back), False
        return [PairReport(request.pair, results[n]) for n, request in enumerate(requests)]

    def _inspect(
        self, requests: Sequence[ScanRequest], positions: list[int], results: dict[int, PairScan]
    ) -> bool:
        """Fills in `results`, and returns whether the storage went away meanwhile."""
        began, met_outage, timeout = time.monotonic(), False, self._limits.decode_timeout
        palettes: dict[bytes, bytes] = {}
        chosen = [requests[n] for n in positions]
        for index, found in map_isolated(inspect, chosen, timeout=timeout, jobs=self._jobs):
            if isinstance(found, Crash):
                found = _blame_crash(chosen[index], found, timeout)
            elif found.mask is not None and found.mask.palette:
                shared = palettes.setdefault(found.mask.palette, found.mask.palette)
                found.mask = dataclasses.replace(found.mask, palette=shared)
            if any(fault.code in ("unreadable", "decoder_crash") for fault in found.faults):
                met_outage |= self.outages.wait(time.monotonic() if met_outage else began)
            results[positions[index]] = found
            if self._progress is not None:
                self._progress(len(results), len(requests))
        return met_outage


def _can_be_read_now(found: PairScan) -> bool:
    return any(f.code == "unreadable" and f.path and both_ends(f.path, 1) for f in found.faults)


def _blame_crash(request: ScanRequest, crash: Crash, timeout: float) -> PairScan:
    """Finds which file of the pair is at fault, by trying the mask without the image."""
    pair, path = request.pair, request.pair.image
    if pair.mask and not request.with_image:
        path = pair.mask
    elif pair.mask:
        alone = dataclasses.replace(request, pair=dataclasses.replace(pair, image=""))
        ((_, outcome),) = map_isolated(inspect, [alone], timeout=timeout)
        path = pair.mask if isinstance(outcome, Crash) else pair.image
    if not crash.is_kill and (name := FORMAT_OF_EXTENSION.get(extension_of(path))):
        ((_, control),) = map_isolated(check_decoder, [name], timeout=DEFAULT_DECODE_TIMEOUT)
        if isinstance(control, Crash):
            raise UsageError(
                f"The {name} decoder stops on a sound file too ({control.reason}), so {path} is "
                "not to blame. Install tfrobust and its libraries again."
            )
    bad_file = BadFileError("out_of_memory" if crash.is_kill else "decoder_crash", crash.reason)
    return PairScan(faults=(fault_of(pair, path, bad_file),))
