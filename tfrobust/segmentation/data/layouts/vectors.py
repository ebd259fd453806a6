"""GeoJSON, GeoPackages and shapefiles: a file for each image, or one for all of them."""

from __future__ import annotations

import collections
import contextlib
import os
import re

from tfrobust.faults import Fault, UsageError, with_paths
from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.files import both_ends
from tfrobust.segmentation.data.labels.class_list import ClassList, Entry
from tfrobust.segmentation.data.labels.vector_files import read_layer
from tfrobust.segmentation.data.labels.vector_shapes import ONE_CLASS, VectorFile, class_of
from tfrobust.segmentation.data.layouts.data_folders import DataFolders, some_of
from tfrobust.segmentation.data.layouts.groups import Group
from tfrobust.segmentation.data.layouts.pairing import masks_by_image, match_masks
from tfrobust.segmentation.data.pairs import DatasetFiles

EXTENSIONS = (".geojson", ".gpkg", ".shp")

_SIGN = re.compile(rb'"type"\s*:\s*"Feature(Collection)?"')
_CLASS_FIELDS = ("classification", "class", "class_name", "classname", "label", "category")
_FILES_OPENED = 5
_MOST_VALUES = 4097


def find(data_folders: DataFolders) -> DatasetFiles | None:
    """Returns a pair for each image that a vector file covers."""
    labels, images = data_folders.labels, data_folders.images.files()
    paths, plain = labels.others_ending(*EXTENSIONS), labels.others_ending(".json")
    if not paths and any(_SIGN.search(both_ends(path)) for path in plain[:_FILES_OPENED]):
        paths = [path for path in plain if _SIGN.search(both_ends(path))]
    if not paths or not images:
        return None
    files, faults = _files_by_image(data_folders, images, paths)
    is_shared = len(paths) == 1 and len(images) > 1 and not files
    if len(paths) == 1 and not files:
        files, faults = dict.fromkeys(images, paths[0]), []
    if not files:
        raise UsageError(
            f"No vector file, such as {paths[0]}, has the name of an image. Name each after its "
            "image, or give the one that covers them all as --masks FILE."
        )
    field, names, line = _classes(sorted(set(files.values())), data_folders.label_field)
    pairs = [
        data_folders.pair(image, path, VectorFile(path, image, field, is_shared))
        for image, path in files.items()
    ]
    unlabelled, passed_over = data_folders.unpaired(pairs, "no vector file has this image's name")
    places = {path if is_shared else os.path.join(os.path.dirname(path), "") for path in paths}
    where = some_of(sorted(data_folders.shown(place) or "./" for place in places))
    entries = (Entry(name, int(name) if name.isdecimal() else None) for name in names)
    return DatasetFiles(
        root=data_folders.root,
        pairs=tuple(pairs),
        faults=(*faults, *unlabelled),
        lines=(f"Layout: polygons in {where}", line, *passed_over),
        classes=ClassList(paths[0], tuple(entries), are_drawn=True),
    )


def _files_by_image(
    data_folders: DataFolders, images: list[str], paths: list[str]
) -> tuple[dict[str, str], list[Fault]]:
    """Pairs by name, as mask files are paired."""
    by_stem = {os.path.splitext(path)[0]: path for path in paths}
    groups = [Group(data_folders.images.path, data_folders.labels.path, images, list(by_stem))]
    found, faults = masks_by_image(groups, match_masks(groups)[0], several=False)
    files = {image: by_stem[masks[0].path] for image, masks in found.items() if masks}
    return files, [with_paths(fault, lambda path: by_stem.get(path, path)) for fault in faults]


def _classes(paths: list[str], given: str | None) -> tuple[str | None, list[str], str]:
    """Returns the attribute that gives the class, the classes, and a line that says so."""
    values: dict[str, set[str]] = collections.defaultdict(set)
    for path in paths:
        with contextlib.suppress(BadFileError):  # Reading the pair will name it.
            for feature in read_layer(path).features:
                for field in feature.attributes:
                    if (name := class_of(feature, field)) and len(values[field]) < _MOST_VALUES:
                        values[field].add(name)
    spellings = {field.lower(): field for field in values} | {field: field for field in values}
    wanted = (given, given.lower()) if given else _CLASS_FIELDS
    chosen = next((spellings[name] for name in wanted if name in spellings), None)
    if chosen is None and given:
        raise UsageError(
            f"No polygon has the attribute {given!r}. Give --label-field one of: "
            f"{some_of(sorted(values), 12) or 'there are none'}."
        )
    if chosen is None:
        others = sorted((f for f in values if len(values[f]) > 1), key=lambda f: len(values[f]))
        hint = f". --label-field takes the class from {some_of(others)}" if others else ""
        return None, [ONE_CLASS], f"Chosen: all polygons as one class{hint}"
    names = sorted(values[chosen] - {"Ignore*"}, key=lambda name: name.zfill(12 * name.isdecimal()))
    return chosen, names, f"Classes: from the attribute {chosen}. --label-field chooses another"
