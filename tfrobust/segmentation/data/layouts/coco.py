"""COCO: one JSON file for each split, which lists images, categories and their outlines."""

from __future__ import annotations

import collections
import os
import pickle
import re
from typing import Any, NamedTuple

from tfrobust.faults import Fault, UsageError, counted
from tfrobust.segmentation.data.errors import BadFileError, bad_annotation
from tfrobust.segmentation.data.files import both_ends, parse_json, read_bytes, relative
from tfrobust.segmentation.data.labels.class_list import ClassList, Entry
from tfrobust.segmentation.data.labels.coco_shapes import CocoImage, CocoObject
from tfrobust.segmentation.data.labels.shapes import as_size
from tfrobust.segmentation.data.layouts.data_folders import DataFolders, only_boxes, some_of
from tfrobust.segmentation.data.layouts.folder_names import Split, meaning_of, split_of
from tfrobust.segmentation.data.layouts.path_index import PathIndex
from tfrobust.segmentation.data.layouts.tree import stem_of
from tfrobust.segmentation.data.pairs import DatasetFiles, Pair

_SIGN = re.compile(rb'"(image_id|file_name|categories)"\s*:')
NAMED_SO = re.compile(r"instances|coco", re.IGNORECASE)
_OTHER_TASKS = re.compile(r"captions|keypoints|image_info|panoptic|stuff", re.IGNORECASE)


class _File(NamedTuple):
    path: str
    images: list[Any]
    names: dict[Any, str]
    objects: dict[Any, list[CocoObject]]


def find(data_folders: DataFolders) -> DatasetFiles | None:
    """Returns the images that the instances files list."""
    paths = _candidates(data_folders)
    files, faults = [], []
    for path in [
        each for each in paths if not _OTHER_TASKS.search(os.path.basename(each))
    ] or paths:
        try:
            files.append(_read(path))
        except BadFileError as bad_file:
            faults.append(bad_file.as_fault(path))
    outlined = [each for each in files if any(o.outline for v in each.objects.values() for o in v)]
    if not outlined:
        if faults:
            raise UsageError(
                f"{faults[0].path}: {faults[0].message}. Export the annotations again."
            )
        if boxed := [each.path for each in files if each.objects]:
            raise only_boxes(boxed[0])
        if data_folders.named_labels and (bare := [each.path for each in files if each.images]):
            raise UsageError(f"{bare[0]} outlines nothing. Give --masks the file of instances.")
        return None
    index = PathIndex[str]()
    for image in data_folders.images.files():
        index.add(relative(image, data_folders.images.path), image)
    pairs: dict[str, Pair] = {}
    for file in outlined:
        _add_pairs(data_folders, file, index, pairs, faults)
    unlisted, passed_over = data_folders.unpaired(
        list(pairs.values()), "no COCO file lists this image"
    )
    used = [each.path for each in outlined]
    lines = [f"Layout: COCO, {some_of(list(map(data_folders.shown, used)))}", *passed_over]
    if others := [
        data_folders.shown(p) for p in paths if p not in used + [each.path for each in faults]
    ]:
        lines.append(f"Chosen: the instances, not {some_of(others)}. --masks FILE chooses another")
    if crowds := sum(o.is_crowd for each in outlined for v in each.objects.values() for o in v):
        lines.append(f"Ignored: the pixels of {counted(crowds, 'crowd region')}")
    entries, unused = _classes(outlined)
    if unused:
        lines.append(f"Left out, for want of annotations: the classes {some_of(unused, 5)}")
    return DatasetFiles(
        root=data_folders.root,
        pairs=tuple(pairs.values()),
        faults=(*faults, *unlisted),
        lines=tuple(lines),
        classes=ClassList(used[0], entries, are_drawn=True),
    )


def _candidates(data_folders: DataFolders) -> list[str]:
    """Returns the JSON files that look like COCO's. One beside each image is another tool's."""
    stems = {stem_of(name) for folder in data_folders.images.walk() for name in folder.images}
    return [
        path
        for path in data_folders.labels.others_ending(".json")
        if (name := os.path.basename(path))[:-5] not in stems
        if NAMED_SO.search(name)
        or (data_folders.labels.others == [name] and data_folders.named_labels)
        or _SIGN.search(both_ends(path))
    ]


def _read(path: str) -> _File:
    document = parse_json(read_bytes(path), _compact)
    if not isinstance(document, dict) or not {"images", "annotations"} <= document.keys():
        return _File(path, [], {}, {})
    objects = collections.defaultdict(list)
    try:
        for each in document["annotations"]:
            if isinstance(each, CocoObject):
                objects[str(each.image)].append(each)
        if all(each.is_crowd for found in objects.values() for each in found):  # As brushed too.
            for found in objects.values():
                found[:] = [each._replace(is_crowd=False) for each in found]
        names = {str(each["id"]): str(each["name"]) for each in document.get("categories", ())}
        return _File(path, list(document["images"]), names, objects)
    except (KeyError, TypeError):
        message = "images, annotations and categories must be lists, and each category needs"
        raise bad_annotation(f"{message} an id and a name") from None


def _compact(record: dict[str, Any]) -> Any:
    """Packs each annotation as it is parsed, since a large file's numbers would fill the memory."""
    if "image_id" not in record or not record.keys() & {"category_id", "segmentation"}:
        return record
    outline = record.get("segmentation")
    return CocoObject(
        id=record.get("id"),
        image=record["image_id"],
        category=str(record.get("category_id")),
        # CVAT, which adds `attributes`, marks every brushed mask as a crowd.
        is_crowd=record.get("iscrowd") in (1, "1") and "attributes" not in record,
        outline=pickle.dumps(outline) if outline else b"",
    )


def _add_pairs(
    data_folders: DataFolders,
    file: _File,
    index: PathIndex[str],
    pairs: dict[str, Pair],
    faults: list[Fault],
) -> None:
    def report(code: str, record: int | None, message: str) -> None:
        faults.append(Fault(code=code, stage="pair", path=file.path, item=record, message=message))

    split = meaning_of(os.path.basename(file.path)[:-5]).split or split_of(
        data_folders.shown(file.path)
    )
    rows = [each if isinstance(each, dict) else {} for each in file.images]
    ids = collections.Counter(str(row.get("id")) for row in rows)
    for record, row in enumerate(rows):
        written = str(row.get("file_name") or row.get("coco_url") or "")
        found = _nearest(data_folders, index.find(written), file.path, split)
        if not written or "id" not in row or ids[str(row["id"])] > 1:
            report("bad_annotation", record, f"the image {written!r} needs a name and its own id")
        elif not found:
            report("missing_image", record, f"there is no image {written}")
        elif len(found) > 1:
            report(
                "ambiguous_pair",
                record,
                f"{written} may be {some_of(list(map(data_folders.shown, found)))}",
            )
        elif (earlier := pairs.get(found[0])) and earlier.mask != file.path:
            raise UsageError(
                f"{earlier.mask} and {file.path} both have labels for {written}. "
                "Choose one with --masks FILE."
            )
        elif earlier:
            report("ambiguous_pair", record, f"{written} is listed twice")
        else:
            objects = file.objects.get(str(row["id"]), [])
            names = {
                o.category: file.names[o.category] for o in objects if o.category in file.names
            }
            size = as_size(row.get("height"), row.get("width"))
            drawn = CocoImage(record, size is None, size, tuple(objects), names)
            pairs[found[0]] = data_folders.pair(found[0], file.path, drawn, split)
    if lost := [image for image in file.objects if image not in ids]:
        count = counted(sum(len(file.objects[image]) for image in lost), "annotation")
        report("bad_annotation", None, f"no image has the id {some_of(lost)}, of {count}")


def _nearest(
    data_folders: DataFolders, images: list[str], file: str, split: Split | None
) -> list[str]:
    """Of images with one name, returns those in the file's split, and then in its folder."""
    if len(images) > 1:
        images = [path for path in images if split_of(data_folders.shown(path)) == split] or images
        shared = {path: len(os.path.commonpath([path, file])) for path in images}
        images = [path for path in images if shared[path] == max(shared.values())]
    return images


def _classes(files: list[_File]) -> tuple[tuple[Entry, ...], list[str]]:
    """Returns the classes that have annotations, by id, and the names of the others."""
    used: dict[str, Entry] = {}
    for file in files:
        ids = {each.category for objects in file.objects.values() for each in objects}
        for key, name in file.names.items():
            if key in ids:
                used.setdefault(
                    name, Entry(name, int(key) if re.fullmatch(r"-?\d+", key) else None)
                )
    unused = {name: None for file in files for name in file.names.values() if name not in used}
    return tuple(sorted(used.values(), key=lambda entry: entry.value or 0)), list(unused)
