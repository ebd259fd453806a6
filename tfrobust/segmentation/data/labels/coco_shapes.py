"""Draws the outlines of one image of a COCO file, through pycocotools."""

from __future__ import annotations

import dataclasses
import pickle
import re
import warnings
from typing import Any, NamedTuple

import numpy as np

from tfrobust.segmentation.data.errors import bad_annotation
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile
from tfrobust.segmentation.data.geometry import Size
from tfrobust.segmentation.data.labels.shapes import IGNORED, BadShapeError, Canvas, as_points
from tfrobust.segmentation.data.pairs import Annotation, Drawing

warnings.filterwarnings("ignore", category=DeprecationWarning, module="pycocotools")


class CocoObject(NamedTuple):
    """One annotation. `outline` is its segmentation, which this process has pickled."""

    id: Any
    image: Any
    category: str
    is_crowd: bool
    outline: bytes


@dataclasses.dataclass(frozen=True)
class CocoImage(Annotation):
    """The annotations of one image, and the names of their categories."""

    record: int = 0
    needs_image: bool = False
    size: Size | None = None
    objects: tuple[CocoObject, ...] = ()
    names: dict[str, str] = dataclasses.field(default_factory=dict)

    def draw(self, drawing: Drawing) -> DecodedFile:
        size = self.size or (drawing.image.size if drawing.image else None)
        assert size is not None
        canvas = Canvas(size, drawing.max_pixels)
        for each in self.objects:
            try:
                if each.category not in self.names:
                    raise BadShapeError(f"its category {each.category} is not among the categories")
                if not each.outline:
                    raise BadShapeError("it has no outline")
                region = _region(pickle.loads(each.outline), size)
            except BadShapeError as problem:
                raise bad_annotation(f"annotation {each.id}: {problem}") from None
            canvas.add(IGNORED if each.is_crowd else self.names[each.category], region)
        return canvas.decoded()


def _region(outline: Any, size: Size) -> np.ndarray:
    """Checks what pycocotools would take on trust, and then draws as it does."""
    from pycocotools import mask as codes

    if isinstance(outline, list):
        parts = outline if isinstance(outline[0], list) else [outline]
        # Tools leave a stray click as a part of one or two points, which covers nothing.
        parts = [part for part in parts if not _is_stray(part)] or parts
        polygons = [as_points(part, 3, size).ravel().tolist() for part in parts]
        return _decoded(codes.merge(codes.frPyObjects(polygons, *size)))
    if not isinstance(outline, dict) or "counts" not in outline:
        raise BadShapeError("its segmentation is neither polygons nor a run-length code")
    if outline.get("size") != list(size):
        raise BadShapeError(f"its code is for the size {outline.get('size')}, not {list(size)}")
    counts, unfit = outline["counts"], BadShapeError("its run lengths do not add up to the image")
    if isinstance(counts, list):
        if not all(type(n) is int and n >= 0 for n in counts) or sum(counts) != size[0] * size[1]:
            raise unfit
        return _decoded(codes.frPyObjects(outline, *size))
    # Characters from "P" on say that more follow, and a number takes seven at most.
    if not isinstance(counts, str) or not re.fullmatch(r"(?:[P-o]{0,6}[0-O])+", counts):
        raise unfit
    try:
        region = _decoded({"size": list(size), "counts": counts})
    except ValueError:
        raise unfit from None
    if codes.encode(np.asfortranarray(region, np.uint8))["counts"] != counts.encode():
        raise unfit
    return region


def _is_stray(part: Any) -> bool:
    return isinstance(part, list) and len(part) in (0, 2, 4) and not any(map(np.ndim, part))


def _decoded(code: Any) -> np.ndarray:
    from pycocotools import mask as codes

    return codes.decode(code).view(bool)
