"""Dice and HD95 for each case, which is an image or a whole volume, and their table."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrobust.core.storage.tables import as_cell, table_bytes
from tfrobust.faults import printable


class CaseScore(NamedTuple):
    """One class in one case.

    Attributes:
        dice: `None` if the class is neither labelled nor predicted. If it is only one of them, 0.
        hd95: `None` likewise. If the class is only one of them, the diagonal of the case.
        unit: `mm`, or `pixels` where the file gives no spacing.
        labelled: Its pixels in the mask.
        predicted: Its pixels in the prediction.
    """

    image: str
    name: str
    dice: float | None
    hd95: float | None
    unit: str
    labelled: int
    predicted: int
    split: str


def score_class(
    actual: np.ndarray, predicted: np.ndarray, spacing: tuple[float, ...]
) -> tuple[float | None, float | None, int, int]:
    """Returns the Dice, the HD95 and the two sizes of one class."""
    from tfrobust.segmentation.scores.hd95 import hd95

    sizes = int(np.count_nonzero(actual)), int(np.count_nonzero(predicted))
    if not any(sizes):
        return None, None, *sizes
    if not all(sizes):
        return 0.0, math.hypot(*np.multiply(actual.shape, spacing)), *sizes
    dice = 2 * int(np.count_nonzero(actual & predicted)) / sum(sizes)
    return dice, hd95(actual, predicted, spacing), *sizes


def summary_of(rows: Sequence[CaseScore]) -> dict[str, Any]:
    """Returns the entry `cases` of `metrics.json`: means over the cases, and then the classes."""
    classes: list[dict[str, Any]] = []
    for name in dict.fromkeys(row.name for row in rows):
        own = [row for row in rows if row.name == name and row.dice is not None]
        dice, distance = (mean_and_spread(getattr(r, k) for r in own) for k in ("dice", "hd95"))
        scores = dict(
            zip(("dice", "dice_std", "hd95", "hd95_std"), (*dice, *distance), strict=True)
        )
        classes.append({"name": name, "cases": len(own), **scores})
    return {
        "count": len({row.image for row in rows}),
        "mean_dice": mean_and_spread(each["dice"] for each in classes)[0],
        "mean_hd95": mean_and_spread(each["hd95"] for each in classes)[0],
        "unit": " or ".join(sorted({row.unit for row in rows})),
        "classes": classes,
    }


def mean_and_spread(values: Iterable[float | None]) -> tuple[float | None, float | None]:
    """Returns the mean and the sample standard deviation of the values that there are."""
    known = [value for value in values if value is not None]
    spread = statistics.stdev(known) if len(known) > 1 else None
    return statistics.fmean(known) if known else None, spread


def cases_table(rows: Iterable[CaseScore], *, last_column: str = "split") -> bytes:
    """Returns the content of `cases.csv`."""
    table: list[list[object]] = [["image", "class", *CaseScore._fields[2:-1], last_column]]
    for row in sorted(rows, key=lambda row: row.image):
        numbers = ("" if value is None else f"{value:.6f}" for value in (row.dice, row.hd95))
        table.append([*(as_cell(printable(text)) for text in row[:2]), *numbers, *row[4:]])
    return table_bytes(table)
