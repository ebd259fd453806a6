"""What a writer is given."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfrobust.segmentation.data.geometry import Geometry
from tfrobust.segmentation.tasks import Labels, Task


@dataclasses.dataclass(frozen=True)
class Predicted:
    """The result for one image or volume, on the grid of its file.

    Attributes:
        folder: Where the outputs go.
        name: The image's path within its own folder, less its extension.
        image: The image's file.
        rows: The table that is written once for all images, to which a writer may add.
    """

    folder: Path
    name: str
    image: str
    labels: Labels
    geometry: Geometry
    task: Task
    rows: list[dict[str, Any]]

    @property
    def stem(self) -> Path:
        """The path of an output, less its extension."""
        return self.folder / self.name

    def slices(self) -> Iterator[tuple[dict[str, int], Labels]]:
        """Yields the labels of each slice with its number, or those of an image with nothing."""
        if not self.geometry.is_stack:
            yield {}, self.labels
            return
        for index in range(self.geometry.shape[0]):
            yield {"slice": index}, self.labels.at(index)
