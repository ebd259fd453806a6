"""Finds samples whose values are far outside those of the rest."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator

import numpy as np

from tfrobust.audit.sources.source import AuditedSample, ValueRange
from tfrobust.faults import Fault, SampleId

_FEWEST_SAMPLES = 3
_FAR_IN_BULK = 20
_FAR_IN_ONE_VALUE = 1000  # A hot pixel in a dim 16-bit image stays below this.


def find_outliers(samples: Iterable[AuditedSample]) -> Iterator[Fault]:
    """Yields a warning for each sample in other units, or with a fill value that has no tag.

    A sample is compared with the greatest value that three quarters of the set stay within. So an
    image that is merely dark or bright is no outlier.
    """
    parts: dict[str, list[tuple[SampleId, ValueRange]]] = collections.defaultdict(list)
    for sample in samples:
        for values in sample.ranges:
            parts[values.part].append((sample.id, values))
    for part, ranges in parts.items():
        peaks = [_peak(values) for _, values in ranges if not values.is_blank]
        if len(peaks) < _FEWEST_SAMPLES:
            continue
        usual = float(np.quantile(peaks, 0.75, method="lower"))
        for identity, values in ranges:
            if values.typical > _FAR_IN_BULK * usual or _peak(values) > _FAR_IN_ONE_VALUE * usual:
                message = (
                    f"its values {f'in {part} ' if part else ''}run from {values.lowest:.4g} to "
                    f"{values.highest:.4g}, and most {'samples' if part else 'images'} stay "
                    f"within {usual:.4g} of 0"
                )
                fault = Fault(code="outlier", severity="warning", stage="check", message=message)
                yield fault.of(identity)


def _peak(values: ValueRange) -> float:
    return max(-values.lowest, values.highest)
