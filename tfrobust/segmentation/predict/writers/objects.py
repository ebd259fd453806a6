"""Writes the number of each object's pixels, and lists the objects for `objects.csv`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfrobust.core.storage.tables import as_cell, table_bytes
from tfrobust.faults import printable
from tfrobust.segmentation.predict.writers.planes import write_plane
from tfrobust.segmentation.predict.writers.predicted import Predicted
from tfrobust.segmentation.tasks import Labels
from tfrobust.segmentation.tasks.semantic import strips

TABLE = "objects.csv"

_COLUMNS = ("image", "object", "class", "area", "x", "y", "pixels", "slice")


def write(predicted: Predicted) -> list[Path]:
    """Writes `NAME.tif`. Areas are in the image's units, and centres on its map or in pixels."""
    numbers, geometry = predicted.labels.detail, predicted.geometry
    assert numbers is not None
    names, plane, pixel_area = predicted.task.scheme.names, geometry.plane, geometry.pixel_area
    for place, labels in predicted.slices():
        for number, index, pixels, column, row in _measured(labels).tolist():
            x, y, _ = (plane @ (column + 0.5, row + 0.5, 1)).tolist()
            values = predicted.name, int(number), names[int(index)], pixels * pixel_area, x, y
            predicted.rows.append(dict(zip(_COLUMNS, (*values, int(pixels)), strict=False)) | place)
    is_small = numbers.max() < 2**16 and numbers.size < 2**27  # A copy of a scene is not worth it.
    pixels = numbers.astype(np.uint16) if is_small else numbers
    return [write_plane(predicted.stem, pixels, geometry, as_tiff=True)]


def objects_table(rows: Iterable[Mapping[str, Any]]) -> bytes:
    """Returns the content of `objects.csv`."""
    table: list[Iterable[object]] = [_COLUMNS]
    for row in rows:
        texts = {key: as_cell(printable(row[key])) for key in ("image", "class")}
        numbers = {key: f"{row[key]:.12g}" for key in ("area", "x", "y")}
        table.append(map({**row, **texts, **numbers}.get, _COLUMNS))
    return table_bytes(table)


def _measured(labels: Labels) -> np.ndarray:
    """Returns a row for each object: its number, class, pixels, and mean column and row."""
    assert labels.detail is not None
    count, top = int(labels.detail.max()) + 1, 0
    sums, classes = np.zeros((3, count)), np.zeros(count)
    for numbers, kinds in zip(strips(labels.detail), strips(labels.classes), strict=True):
        rows, columns = inside = np.nonzero(numbers)
        sums += [np.bincount(numbers[inside], each, count) for each in (None, columns, rows + top)]
        classes[numbers[inside]], top = kinds[inside], top + len(numbers)
    found = np.flatnonzero(sums[0])
    return np.column_stack(
        [found, classes[found], sums[0, found], *sums[1:, found] / sums[0, found]]
    )
