"""labelme: a JSON file for each image, which lies beside it or inside it."""

from __future__ import annotations

import base64
import collections
import dataclasses
import io
import os
import re
from typing import Any

import numpy as np

from tfrobust.faults import Fault, counted
from tfrobust.segmentation.data.errors import BadFileError, bad_annotation
from tfrobust.segmentation.data.files import both_ends, parse_json, read_bytes, relative
from tfrobust.segmentation.data.formats import decode_stream
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile
from tfrobust.segmentation.data.geometry import Size
from tfrobust.segmentation.data.labels.class_list import ClassList, Entry
from tfrobust.segmentation.data.labels.shapes import (
    IGNORED,
    BadShapeError,
    Canvas,
    as_points,
    as_size,
)
from tfrobust.segmentation.data.layouts.data_folders import DataFolders, only_boxes, some_of
from tfrobust.segmentation.data.layouts.path_index import PathIndex
from tfrobust.segmentation.data.layouts.tree import stem_of
from tfrobust.segmentation.data.pairs import Annotation, DatasetFiles, Drawing, Pair

_SIGN = re.compile(rb'"(shapes|imagePath)"\s*:')
_FILES_OPENED = 50
_WITHOUT_AREA = ("point", "points", "line", "linestrip")


@dataclasses.dataclass(frozen=True)
class LabelmeFile(Annotation):
    """The shapes of one image."""

    path: str
    needs_image: bool = False

    def draw(self, drawing: Drawing) -> DecodedFile:
        document = _read(self.path)
        if (size := _size(document) or (drawing.image.size if drawing.image else None)) is None:
            raise bad_annotation("the file gives no imageHeight and imageWidth")
        canvas = Canvas(size, drawing.max_pixels)
        for number, shape in enumerate(document["shapes"], 1):
            try:
                _draw(shape, canvas, drawing.max_pixels)
            except BadShapeError as problem:
                raise bad_annotation(f"shape {number} ({shape.get('label')}): {problem}") from None
        return canvas.decoded()


def find(data_folders: DataFolders) -> DatasetFiles | None:
    """Returns a pair for each labelme file."""
    paths = data_folders.labels.others_ending(".json")
    some = paths[:: 1 + len(paths) // _FILES_OPENED]
    if not any(_SIGN.search(both_ends(path).replace(b"\0", b"")) for path in some):
        return None
    index = PathIndex[str]()
    for image in data_folders.images.files():
        index.add(stem_of(relative(image, data_folders.images.path)), image)
    pairs: list[Pair] = []
    faults: list[Fault] = []
    names: set[str] = set()
    kinds: collections.Counter[str] = collections.Counter()
    for path in paths:
        namesakes = index.find(relative(path, data_folders.labels.path)[:-5])
        try:
            document = _read(path)
        except BadFileError:  # Reading the pair will name it. Any other file is some tool's own.
            if len(namesakes) == 1 or _SIGN.search(both_ends(path)):
                pairs.append(data_folders.pair((*namesakes, path)[0], path, LabelmeFile(path)))
            continue
        written = str(document.get("imagePath") or "").replace("\\", "/")
        found = _images(path, written, namesakes, index) or [path] * bool(document.get("imageData"))
        if len(found) != 1:
            code = "ambiguous_pair" if found else "missing_image"
            message = f"{counted(len(found), 'image')} fit its name and its imagePath, {written}"
            faults.append(Fault(code=code, stage="pair", path=path, message=message))
            continue
        pairs.append(data_folders.pair(found[0], path, LabelmeFile(path, _size(document) is None)))
        kinds.update(map(_kind, document["shapes"]))
        drawn = (shape for shape in document["shapes"] if _kind(shape) not in _WITHOUT_AREA)
        names.update(filter(None, map(_name, drawn)))
    if kinds.keys() - set(_WITHOUT_AREA) == {"rectangle"}:
        raise only_boxes(data_folders.labels.path)
    if not names:
        return None
    if thin := sum(kinds[kind] for kind in _WITHOUT_AREA):
        message = f"points and lines have no area, and are passed over: {counted(thin, 'shape')}"
        where = data_folders.labels.path
        faults.append(
            Fault(code="no_area", severity="warning", stage="pair", path=where, message=message)
        )
    unlabelled, passed_over = data_folders.unpaired(pairs, "no labelme file has this image's name")
    folders = sorted({data_folders.shown(os.path.dirname(pair.mask)) + "/" for pair in pairs})
    return DatasetFiles(
        root=data_folders.root,
        pairs=tuple(pairs),
        faults=(*faults, *unlabelled),
        lines=(f"Layout: labelme files in {some_of(folders)}", *passed_over),
        classes=ClassList(
            data_folders.labels.path, tuple(map(Entry, sorted(names))), are_drawn=True
        ),
    )


def _images(path: str, written: str, namesakes: list[str], index: PathIndex[str]) -> list[str]:
    """A file that was renamed or copied keeps its old `imagePath`, so its own name comes first."""
    found = namesakes or index.find(stem_of(written))
    meant = os.path.normpath(os.path.join(os.path.dirname(path), written))
    if meant in found or (not found and os.path.isfile(meant)):
        return [meant]
    return [each for each in found if os.path.basename(each) == os.path.basename(written)] or found


def _read(path: str) -> dict[str, Any]:
    document = parse_json(read_bytes(path))
    shapes = document.get("shapes") if isinstance(document, dict) else None
    if not isinstance(shapes, list) or not all(isinstance(each, dict) for each in shapes):
        raise bad_annotation("the file has no list of shapes")
    return document


def _size(document: dict[str, Any]) -> Size | None:
    return as_size(document.get("imageHeight"), document.get("imageWidth"))


def _kind(shape: dict[str, Any]) -> str:
    return str(shape.get("shape_type") or "polygon")


def _name(shape: dict[str, Any]) -> str:
    return "" if shape.get("label") is None else str(shape["label"]).strip()


def _draw(shape: dict[str, Any], canvas: Canvas, max_pixels: int) -> None:
    kind = _kind(shape)
    if kind in _WITHOUT_AREA:
        return
    if not _name(shape):
        raise BadShapeError("it has no label")
    name = IGNORED if _name(shape) == "__ignore__" else _name(shape)
    is_polygon = kind in ("polygon", "oriented_rectangle", "rotation")
    points = as_points(shape.get("points"), 3 if is_polygon else 2, canvas.size)
    if is_polygon:
        canvas.add_polygon(name, points)
    elif kind == "rectangle":
        canvas.add_rectangle(name, points)
    elif kind == "circle":
        canvas.add_circle(name, points[0], points[1])
    elif kind == "mask":
        try:
            patch = decode_stream(io.BytesIO(base64.b64decode(shape["mask"])), max_pixels, None)
        except (KeyError, TypeError, ValueError, BadFileError):
            raise BadShapeError("its mask is not an image") from None
        left, top = np.min(points, axis=0).astype(int).tolist()
        canvas.add(name, patch.pixels[..., 0] > 0, top, left)
    else:
        raise BadShapeError(f"the shape type {kind!r} is not known")
