"""Kaggle's layout: a table with a run-length code for each image, class or object."""

from __future__ import annotations

import collections
import dataclasses
import os
import re

import numpy as np

from tfrobust.core.storage.tables import Row, read_table
from tfrobust.faults import Fault, UsageError
from tfrobust.segmentation.data.errors import bad_annotation
from tfrobust.segmentation.data.files import both_ends, relative
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile
from tfrobust.segmentation.data.geometry import Size
from tfrobust.segmentation.data.labels.class_list import ClassList, Entry
from tfrobust.segmentation.data.labels.shapes import Canvas
from tfrobust.segmentation.data.labels.vector_shapes import ONE_CLASS
from tfrobust.segmentation.data.layouts.data_folders import DataFolders, some_of
from tfrobust.segmentation.data.layouts.folder_names import split_of
from tfrobust.segmentation.data.layouts.path_index import PathIndex
from tfrobust.segmentation.data.layouts.tree import stem_of
from tfrobust.segmentation.data.pairs import Annotation, DatasetFiles, Drawing, Pair

_HEADINGS = {
    "code": r"encodedpixels|rle(mask|code|encoding)?|maskrle|encoding|annotation|segmentation",
    "image": r"(image|img|file)(id|name)?(classid|label)?|id",
    "class": r"class(id|name)?|label|category(id)?|celltype",
}
_SIGN = re.compile(rb"(?i)encoded[ _]?pixels|\brle|_rle|\d+( \d+){5}")
_MAX_BYTES = 2**29
_EMPTY = ("", "-1", "nan", "none", "null")


@dataclasses.dataclass(frozen=True)
class RunLengths(Annotation):
    """The rows of one image, each as its line, its class and its code."""

    record: int = 0
    rows: tuple[tuple[int, str, str], ...] = ()
    are_objects: bool = False
    needs_image: bool = True

    def draw(self, drawing: Drawing) -> DecodedFile:
        assert drawing.image is not None
        canvas = Canvas(drawing.image.size, drawing.max_pixels)
        codes = [_runs(code, canvas.size, line) for line, _, code in self.rows]
        # Most tables count down the columns. In the right order, runs lie beside one another.
        down, across = (sum(_adjacent(runs, step) for runs in codes) for step in canvas.size)
        for (_, name, _), (starts, ends) in zip(self.rows, codes, strict=True):
            changes = np.zeros(np.prod(canvas.size) + 1, np.int8)
            np.add.at(changes, starts, 1)
            np.add.at(changes, ends, -1)
            inside = np.cumsum(changes[:-1], dtype=np.int8) > 0
            region = inside.reshape(canvas.size, order="C" if across > 2 * down else "F")
            canvas.add(name, region, is_object=self.are_objects)
        return canvas.decoded()


def find(data_folders: DataFolders) -> DatasetFiles | None:
    """Returns a pair for each image that a table lists."""
    index = PathIndex[str]()
    for image in data_folders.images.files():
        index.add(stem_of(relative(image, data_folders.images.path)), image)
    tables = {
        path: listed
        for path in data_folders.labels.others_ending(".csv", ".tsv")
        if "submission" not in os.path.basename(path).lower() and _SIGN.search(both_ends(path))
        if (listed := _rows_by_image(path, data_folders.label_field))
    }
    pairs: dict[str, Pair] = {}
    faults, names = [], set[str]()
    for path, images in tables.items():
        are_objects = any(len({name for _, name, _ in r}) < len(r) for r in images.values())
        for record, (written, rows) in enumerate(images.items()):
            found = index.find(stem_of(written))
            found = [p for p in found if split_of(data_folders.shown(p)) != "test"] or found
            if len(found) != 1:
                code = "ambiguous_pair" if found else "missing_image"
                message = f"{len(found) or 'no'} images have the name {written}"
                faults.append(
                    Fault(code=code, stage="pair", path=path, item=record, message=message)
                )
            elif found[0] in pairs:
                raise UsageError(
                    f"{pairs[found[0]].mask} and {path} both have labels for {written}. "
                    "Choose one with --masks FILE."
                )
            else:
                drawn = RunLengths(record, tuple(rows), are_objects)
                pairs[found[0]] = data_folders.pair(found[0], path, drawn)
                names.update(name for _, name, _ in rows)
    if not pairs:
        return None
    message = "the table has no row for this image. If it shows nothing, add one with an empty code"
    unlisted, passed_over = data_folders.unpaired(list(pairs.values()), message)
    ids = {name: re.fullmatch(r"class (\d+)", name) for name in sorted(names)}
    entries = [Entry(name, int(found[1]) if found else None) for name, found in ids.items()]
    entries.sort(key=lambda entry: entry.value or 0)
    where = some_of(list(map(data_folders.shown, tables)))
    return DatasetFiles(
        root=data_folders.root,
        pairs=tuple(pairs.values()),
        faults=(*faults, *unlisted),
        lines=(f"Layout: run-length codes in {where}", *passed_over),
        classes=ClassList(next(iter(tables)), tuple(entries), are_drawn=True),
    )


def _rows_by_image(path: str, field: str | None) -> dict[str, list[tuple[int, str, str]]]:
    """Returns the rows that have a code, or nothing if the table is of another kind."""

    def columns_of(row: Row) -> dict[str, int]:
        words = [re.sub(r"[\W_]", "", cell.lower()) for cell in row.cells]
        headings = _HEADINGS | ({"class": re.sub(r"[\W_]", "", field.lower())} if field else {})
        found = {
            role: places[0]
            for role, pattern in headings.items()
            if (places := [n for n, word in enumerate(words) if re.fullmatch(pattern, word)])
        }
        if found.keys() >= {"image", "code"} and words[found["image"]].endswith(
            ("classid", "label")
        ):
            found["joined"] = found["image"]  # As in `a.jpg_3`.
        return found if found.keys() >= {"image", "code"} else {}

    table = read_table(path, "table of labels", max_bytes=_MAX_BYTES, within_cell=r"\d+( \d+)+")
    columns, rows = table.split_header(columns_of)
    if columns and field and "class" not in columns:
        raise UsageError(f"{path} has no column {field!r}. Check --label-field.")
    images: dict[str, list[tuple[int, str, str]]] = collections.defaultdict(list)
    for row in rows if columns else ():
        image, name, code = (row.cell(columns.get(key)) for key in ("image", "class", "code"))
        if "joined" in columns:
            image, _, name = image.rpartition("_")
        name = f"class {name}" if name.isdecimal() else name or ONE_CLASS
        images[image] += [(row.line, name, code)] * (code.lower() not in _EMPTY)
    return images


def _runs(code: str, size: Size, line: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns where each run starts and ends, counted from 0."""
    words = code.split()
    if len(words) % 2 or not all(word.isdecimal() and len(word) < 16 for word in words):
        raise bad_annotation(f"line {line}: the code is not pairs of a start and a length")
    starts, lengths = np.array(words, np.int64).reshape(-1, 2).T
    if starts.min() < 1 or (starts + lengths).max() > size[0] * size[1] + 1:
        raise bad_annotation(f"line {line}: a run lies outside the image of {size[1]}x{size[0]}")
    if (starts[1:] < (starts + lengths)[:-1]).any():
        raise bad_annotation(f"line {line}: the runs overlap. Are the starts relative?")
    return starts - 1, starts - 1 + lengths


def _adjacent(runs: tuple[np.ndarray, np.ndarray], step: int) -> int:
    """Returns how many runs have their middle beside another, if a line has `step` pixels."""
    starts, ends = runs
    beside = (starts + ends) // 2 + step
    return int((beside < ends[np.searchsorted(starts, beside, "right") - 1]).sum())
