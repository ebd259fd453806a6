"""Field-of-view masks, outside which pixels are ignored."""

from __future__ import annotations

import contextlib
import dataclasses
import os

from tfrobust.faults import Fault, UsageError
from tfrobust.segmentation.data.layouts.data_folders import DataFolders
from tfrobust.segmentation.data.layouts.groups import Group
from tfrobust.segmentation.data.layouts.pairing import masks_by_image, match_masks
from tfrobust.segmentation.data.layouts.tree import Folder, read_tree
from tfrobust.segmentation.data.options import PathLike
from tfrobust.segmentation.data.pairs import DatasetFiles


def with_regions(dataset_files: DatasetFiles, folders: list[Folder]) -> DatasetFiles:
    """Gives each pair the region of its name, from the folder that lies nearest to its image."""
    if not folders or not dataset_files.pairs:
        return dataset_files
    beside = {os.path.dirname(folder.path): folder for folder in folders}
    served: dict[Folder, list[str]] = {folder: [] for folder in folders}
    for pair in dataset_files.pairs:
        place = pair.image
        while place not in beside and place != os.path.dirname(place):
            place = os.path.dirname(place)
        if place in beside or len(folders) == 1:
            served[beside.get(place, folders[0])].append(pair.image)
    groups = [
        Group(os.path.commonpath(list(map(os.path.dirname, images))), f.path, images, f.files())
        for f, images in served.items()
        if images
    ]
    found, _ = masks_by_image(groups, match_masks(groups)[0], several=False)
    regions = {image: masks[0].path for image, masks in found.items() if masks}
    if not regions:
        raise UsageError(f"No file in {folders[0].path} has the name of an image. Check --regions.")
    message = "no one file of --regions has this image's name"
    lacking = [pair.image for pair in dataset_files.pairs if pair.image not in regions]
    return dataclasses.replace(
        dataset_files,
        pairs=tuple(
            dataclasses.replace(p, region=regions[p.image])
            for p in dataset_files.pairs
            if p.image in regions
        ),
        faults=(
            *dataset_files.faults,
            *(Fault(code="missing_mask", stage="pair", path=p, message=message) for p in lacking),
        ),
        lines=(
            *dataset_files.lines,
            f"Regions: pixels outside the masks in {folders[0].name}/ are ignored",
        ),
    )


def with_own_regions(
    dataset_files: DatasetFiles,
    data_folders: DataFolders,
    given: PathLike,
    folders: list[Folder],
    main: DatasetFiles,
) -> DatasetFiles:
    """Finds the regions of a split that lies apart: beside its images, or among `folders`."""
    beside = os.path.join(os.path.dirname(data_folders.images.path), os.path.basename(given))
    with contextlib.suppress(UsageError):
        found = with_regions(
            dataset_files, [read_tree(beside)] if os.path.isdir(beside) else folders
        )
        owners = {pair.region: pair.image for pair in main.pairs}
        if all(owners.get(pair.region, pair.image) == pair.image for pair in found.pairs):
            return found
    line = "Regions: none were found for these images, so every pixel counts"
    return dataclasses.replace(dataset_files, lines=(*dataset_files.lines, line))
