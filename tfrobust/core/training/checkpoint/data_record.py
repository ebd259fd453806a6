"""Tells the data of another run from the same data, repaired, extended or moved."""

from __future__ import annotations

import collections
import hashlib
import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfrobust.core.training.checkpoint import samples
from tfrobust.core.training.checkpoint.samples import CHANGED, SAME, UNUSED, Files

Stored = dict[str, Any]

_CROSSED = "crossed"  # A sample that has gone from training to validation, or back.
_FEW, _SMALL_SHARE = 2, 0.04


class DataRecord:
    """The samples of a run.

    Args:
        splits: `x`, `y` and `sample_weight`, for `training` and perhaps `validation`.
    """

    def __init__(self, splits: Mapping[str, Sequence[Any]]) -> None:
        self._samples = {split: samples.samples_of(data) for split, data in splits.items()}
        self._unsettled = {s: data for s, data in splits.items() if samples.is_python(data[0])}
        self._excerpts = {
            split: {where: each.excerpt() for where, each in found.items()}
            for split, found in self._samples.items()
        }
        self._cuts = {
            split: samples.cuts_in(data[0])
            for split, data in splits.items()
            if isinstance(data[0], tf.data.Dataset)
        }
        self._time = time.time()

    def stored(self, *, bad_samples: int) -> Stored:
        """Returns what a checkpoint keeps, which for Python inputs is nothing before `settle`."""
        known = {s: found for s, found in self._excerpts.items() if s not in self._unsettled}
        return {"samples": known, "cuts": self._cuts, "bad": bad_samples, "time": self._time}

    def digest(self) -> bytes:
        """Returns what is equal on workers that hold the same data."""
        text = json.dumps([self._excerpts, self._cuts], default=np.ndarray.tolist)
        return hashlib.sha256(text.encode()).digest()

    def settle(self) -> None:
        """Forgets what Python code draws anew, which says nothing of a run. Call after an epoch."""
        while self._unsettled:
            split, data = self._unsettled.popitem()
            if now := samples.samples_of(data):  # A generator that has ended holds nothing.
                self._excerpts[split] = {
                    where: excerpt
                    for where, excerpt in self._excerpts[split].items()
                    if where in now and now[where].count == excerpt["count"]
                    if (now[where].fates(excerpt) == SAME).all()
                }

    def difference(self, saved: Stored | None, *, has_ended: bool = False) -> str:
        """Says how this is other data than an earlier start `stored`, or nothing if it is not.

        Args:
            has_ended: Whether that run has nothing left to train. A refusal then costs no work, so
                files that were all written anew count as other data.
        """
        if saved is None:  # A release that stored none.
            return ""
        unchanged = []
        for split, found in self._samples.items():
            for where in sorted(found.keys() & saved["samples"].get(split, {}).keys()):
                fates = self._fates(saved, split, where)
                if cause := self._cause(saved, split, where, fates, has_ended=has_ended):
                    return f"the {split} data is not the same ({cause})"
                unchanged.append(fates.keys() <= {SAME} and not self._is_resized(saved, where))
        # Among other samples, the cuts are bound to move.
        return self._other_cut(saved) if unchanged and all(unchanged) else ""

    def _cause(
        self, saved: Stored, split: str, where: str, fates: Mapping[str, int], *, has_ended: bool
    ) -> str:
        """Says why these fates are not those of a repair, an addition or a removal."""
        now, bad, total = self._samples[split][where], saved["bad"], sum(fates.values())
        is_resized, kept = self._is_resized(saved, where), fates[SAME] + fates[_CROSSED]
        # Where samples were added or removed, the borders between the splits move.
        if fates[_CROSSED] and kept == total and not is_resized:
            crossed = f"{fates[_CROSSED]:,} of its {total:,} samples are now in the other split"
            return f"{crossed}; a random split needs a fixed seed"
        replaced = min(fates[UNUSED] - bad, now.count - fates[SAME] - fates[CHANGED])
        if replaced > max(_FEW, _SMALL_SHARE * total):
            if is_resized and self._were_files_added(saved, where):
                return ""  # The splits were drawn anew, and these went to a test set.
            return f"others have taken the place of {fates[UNUSED]:,} of its {total:,} samples"
        # Files are written anew to repair them. Weights and scales follow the number of samples.
        if is_resized or (isinstance(now, Files) and (bad or kept or not has_ended)):
            kept += fates[CHANGED]
        if 2 * (kept + bad) < total:
            return f"{total - kept:,} of its {total:,} samples are gone or have other values"
        return ""

    def _other_cut(self, saved: Stored) -> str:
        for split, cuts in self._cuts.items():
            then = saved["cuts"].get(split, [])
            if [kind for kind, _ in then] != [kind for kind, _ in cuts]:
                continue  # A step may be added, or a filter changed, to leave out a bad sample.
            for (kind, old), (_, new) in zip(then, cuts, strict=True):
                if old != new and kind == "shuffle":
                    return (
                        f"the {split} data is cut from a shuffle that now has another order, which "
                        "would mix the splits (give that shuffle a fixed seed)"
                    )
                if old != new and not (kind == "filter" and saved["bad"]):
                    return f"the {split} data is cut otherwise ({kind} had {old}, and has {new})"
        return ""

    def _fates(self, saved: Stored, split: str, where: str) -> collections.Counter[str]:
        """Returns about how many of the saved samples have met each fate."""
        excerpt = saved["samples"][split][where]
        fates = self._samples[split][where].fates(excerpt)
        for other, found in self._samples.items():
            if other != split and where in found and (fates == UNUSED).any():
                has_crossed = (fates == UNUSED) & (found[where].fates(excerpt) == SAME)
                fates = np.where(has_crossed, _CROSSED, fates)
        counts = collections.Counter(fates.tolist())
        return collections.Counter(
            {fate: round(count * excerpt["count"] / len(fates)) for fate, count in counts.items()}
        )

    def _is_resized(self, saved: Stored, where: str) -> bool:
        """Returns whether all splits together hold more or fewer samples than they did."""
        growth = sum(
            found[where].count - saved["samples"][split][where]["count"]
            for split, found in self._samples.items()
            if where in found and where in saved["samples"].get(split, {})
        )
        return growth != 0

    def _were_files_added(self, saved: Stored, where: str) -> bool:
        """Returns whether there are new files, among most of those that were trained on."""
        lists = (found.get(where) for found in self._samples.values())
        if not any(isinstance(one, Files) and one.has_file_since(saved["time"]) for one in lists):
            return False
        if where not in self._samples["training"].keys() & saved["samples"].get("training", {}):
            return False
        fates = self._fates(saved, "training", where)
        return 2 * fates[UNUSED] < fates.total()
