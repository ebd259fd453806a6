"""Writes a mask of 0 and 255 for each class, in a folder of its name."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tfrobust.segmentation.predict.writers.planes import write_plane
from tfrobust.segmentation.predict.writers.predicted import Predicted


def write(predicted: Predicted) -> list[Path]:
    """Writes `CLASS/NAME.png` for each class."""
    task = predicted.task
    return [
        write_plane(
            predicted.folder / folder / predicted.name,
            task.area_of(predicted.labels, index) * np.uint8(255),
            predicted.geometry,
        )
        for index, folder in zip(task.foreground, folder_names(task.outputs), strict=True)
    ]


def folder_names(classes: Sequence[str]) -> list[str]:
    """Returns a name for each class that any system allows, and that leads nowhere else."""
    names: list[str] = []
    for each in classes:
        name = re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$', "_", each[:100]) or "_"
        while name.casefold() in map(str.casefold, names):
            name += "_"
        names.append(name)
    return names
