"""The folders that a layout searches. A layout turns `DataFolders` into `DatasetFiles`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable

from tfrobust.faults import Fault, UsageError
from tfrobust.segmentation.data.files import relative
from tfrobust.segmentation.data.layouts.folder_names import Split, normal, split_of
from tfrobust.segmentation.data.layouts.tree import Folder, stem_of
from tfrobust.segmentation.data.pairs import Annotation, DatasetFiles, Pair


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataFolders:
    """The folders that a user has named, listed.

    Attributes:
        root: The folder that holds the data set.
        images: Where the images are: the root, unless `--images` was given.
        labels: Where the labels are: the same, unless `--masks` was given.
        named_images: Whether the user named the images, from whose folder names then count.
        named_labels: Whether the user named the labels.
        mask_name: The name of the masks' folder in each split, if the user gave that.
        mask_suffix: What a mask's name adds to its image's, if the user gave that.
        label_field: The attribute of a vector file or a table that gives the class.
    """

    root: str
    images: Folder
    labels: Folder
    named_images: bool = False
    named_labels: bool = False
    mask_name: str | None = None
    mask_suffix: str | None = None
    label_field: str | None = None

    @property
    def trees(self) -> list[Folder]:
        """The one or two folders."""
        return list(dict.fromkeys([self.images, self.labels]))

    def shown(self, path: str) -> str:
        """Returns a path as seen from the root."""
        return relative(path, self.root)

    def pair(
        self,
        image: str,
        mask: str,
        annotation: Annotation | None = None,
        split: Split | None = None,
        channels: tuple[str, ...] = (),
    ) -> Pair:
        """Returns a pair with its name, in the split that the folders tell unless one is given."""
        place = relative(image, self.images.path)
        split = split or split_of(place) or split_of(relative(mask, self.labels.path)) or "train"
        name = normal(stem_of(place)).replace(os.sep, "/")
        return Pair(name, image, mask, split, channels=channels, annotation=annotation)

    def unpaired(self, pairs: list[Pair], message: str) -> tuple[list[Fault], list[str]]:
        """Names the other images in the pairs' folders, and says in a line what lies elsewhere."""
        paired = {pair.image for pair in pairs}
        folders = set(map(os.path.dirname, paired))
        others = [path for path in self.images.files() if path not in paired]
        near = [path for path in others if os.path.dirname(path) in folders]
        far = sorted({self.shown(os.path.dirname(path)) for path in set(others).difference(near)})
        faults = [Fault(code="missing_mask", stage="pair", path=p, message=message) for p in near]
        return faults, [
            f"Passed over, for want of labels: {some_of([f'{f}/' for f in far])}"
        ] * bool(far)


Layout = Callable[[DataFolders], DatasetFiles | None]
"""Returns the pairs, or `None` if the data is not laid out in this way."""


def some_of(names: list[str], most: int = 3) -> str:
    """Returns the first few names, and the number of the others."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def only_boxes(where: str) -> UsageError:
    """Returns the refusal of annotations that outline nothing."""
    return UsageError(
        f"There are only boxes in {where}: these are detection labels. "
        "Export the data set for segmentation, with polygons or masks."
    )
