"""Times two pieces of work in turn, so that both meet the same noise."""

from __future__ import annotations

import dataclasses
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The seconds that each round took."""

    ours: list[float]
    peer: list[float]

    def report(self, work: str, *, as_time: bool = False) -> None:
        """Prints the median ratio and its range: of speed, or with `as_time` of time taken."""
        pairs = zip(self.ours, self.peer, strict=True)
        ratios = [ours / peer if as_time else peer / ours for ours, peer in pairs]
        print(
            f"{work}: {statistics.median(ratios):.2f}x {'the time' if as_time else 'as fast'} "
            f"({min(ratios):.2f}-{max(ratios):.2f}, {len(ratios)} rounds; "
            f"ours {statistics.median(self.ours):.3g} s, "
            f"peer {statistics.median(self.peer):.3g} s)",
            flush=True,
        )


def compare(
    ours: Callable[[], object], peer: Callable[[], object], *, rounds: int = 7, warm_up: int = 1
) -> Comparison:
    """Times both in each round, changing which goes first. Freeing a result is not timed."""
    result = Comparison([], [])
    sides = [(ours, result.ours), (peer, result.peer)]
    for round_number in range(-warm_up, rounds):
        for work, seconds in sides if round_number % 2 else reversed(sides):
            start = time.perf_counter()
            made = work()
            if round_number >= 0:
                seconds.append(time.perf_counter() - start)
            del made
    return result


def real_data(name: str) -> Path:
    """Returns a real data set, or ends the benchmark with the reason that it is skipped."""
    folder = Path(os.environ.get("TFROBUST_DATA", "../shared/data")) / name
    if not folder.is_dir():
        print(f"skipped: {folder} is absent. Set TFROBUST_DATA to the folder that holds {name}.")
        sys.exit(0)
    return folder.resolve()
