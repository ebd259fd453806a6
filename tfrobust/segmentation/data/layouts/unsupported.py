"""Names the kinds of data set that cannot be read, where no masks were found."""

from __future__ import annotations

import os
import re

from tfrobust.faults import UsageError
from tfrobust.segmentation.data.files import both_ends
from tfrobust.segmentation.data.layouts.folder_names import meaning_of
from tfrobust.segmentation.data.layouts.tree import Folder

_TO_SLICES = "Save each volume as NIfTI, or as a multi-page TIFF."
_TO_MASKS = "Export them as COCO JSON, or draw one PNG mask for each image."
_FORMATS = {
    (".h5", ".hdf5", ".mat", ".npz"): ("HDF5, MATLAB and .npz files", _TO_SLICES),
    (".jp2", ".heic", ".avif", ".pgm", ".ppm"): ("Files of this format", "Save them as PNG."),
}
_TEXT_LABELS = {
    (".json", ".geojson"): (
        "Polygons in JSON, other than GeoJSON, COCO's and labelme's,",
        rb'(?i)"(shapes|segmentation|points|regions|annotations|polygons?|multipolygon)"\s*[:,]',
    ),
    (".xml",): ("Polygons and boxes in XML", rb"(?i)<(polygon|bndbox|vertex)"),
    (".csv",): (
        "Run-length masks whose rows name no image here",
        rb"(?i)\A.*(encodedpixels|\brle)",
    ),
    (".txt",): (
        "Polygons and boxes in text files that lie apart from their images",
        rb"\A\d+( [01]\.\d+){4}",
    ),
}
_FILES_OPENED = 20


def refuse_unsupported(*trees: Folder) -> None:
    """Raises `UsageError` if the folders hold images or labels in a form that is not read."""
    has_images = any(tree.has_images for tree in trees)
    files = [
        (os.path.join(folder.path, name), _is_for_masks(folder, tree))
        for tree in trees
        for folder in tree.walk()
        for name in folder.others
    ]
    for endings, (what, remedy) in _FORMATS.items():
        for path, among_masks in files:
            telling = among_masks or not has_images
            if telling and path.lower().endswith(endings):
                raise UsageError(f"{what} are not supported ({path}). {remedy}")
    for endings, (what, pattern) in _TEXT_LABELS.items():
        for path in [each for each, _ in files if each.lower().endswith(endings)][:_FILES_OPENED]:
            if re.search(pattern, both_ends(path)):
                raise UsageError(f"{what} are not supported ({path}). {_TO_MASKS}")


def _is_for_masks(folder: Folder, tree: Folder) -> bool:
    parts = folder.path[len(os.path.dirname(tree.path)) :].split(os.sep)
    return any(meaning_of(part).role == "mask" for part in parts)
