"""YOLO: `images` and `labels`, with a line of a text file for each polygon."""

from __future__ import annotations

import dataclasses
import os
import re
from typing import Any

from tfrobust.core.storage.tables import as_text
from tfrobust.faults import Fault, UsageError
from tfrobust.segmentation.data.errors import BadFileError, bad_annotation
from tfrobust.segmentation.data.files import TOO_DEEP, both_ends, read_bytes, relative
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile
from tfrobust.segmentation.data.labels.class_list import ClassList, Entry, read_class_list
from tfrobust.segmentation.data.labels.shapes import BadShapeError, Canvas, as_points
from tfrobust.segmentation.data.layouts.data_folders import DataFolders, only_boxes, some_of
from tfrobust.segmentation.data.layouts.folder_names import SPLITS, Split, meaning_of, normal
from tfrobust.segmentation.data.layouts.tree import stem_of
from tfrobust.segmentation.data.pairs import Annotation, DatasetFiles, Drawing

_ROW = re.compile(
    rb"^(?:\xef\xbb\xbf)?[ \t]*(\d{1,9})(?:\.0)?((?:[ \t]+[-+.\deE]+){4,7})", re.MULTILINE
)
_NAME_LISTS = ("classes.txt", "obj.names")
_LARGEST_SETTINGS = 1_000_000


@dataclasses.dataclass(frozen=True)
class YoloFile(Annotation):
    """The polygons of one image, in shares of its size. Without a file, it has none."""

    path: str | None
    names: dict[int, str]
    needs_image: bool = True

    def draw(self, drawing: Drawing) -> DecodedFile:
        assert drawing.image is not None
        canvas = Canvas(drawing.image.size, drawing.max_pixels)
        try:
            text = as_text(read_bytes(self.path)) if self.path else ""
        except UnicodeError:
            raise bad_annotation("the file is not text") from None
        for number, line in enumerate(text.splitlines(), 1):
            if words := line.split():
                try:
                    self._draw(words[0], words[1:], canvas)
                except BadShapeError as problem:
                    raise bad_annotation(f"line {number}: {problem}", number) from None
        return canvas.decoded()

    def _draw(self, label: str, coordinates: list[str], canvas: Canvas) -> None:
        known = re.fullmatch(r"(\d{1,9})(\.0*)?", label)
        if not known or int(known[1]) not in self.names:
            raise BadShapeError(
                f"the class {label[:20]} is not among the {len(self.names)} that are named"
            )
        if len(coordinates) == 4:
            raise BadShapeError("it is a box, or a polygon of 2 points")
        points = as_points(coordinates, 3, (1, 1)) * canvas.size[::-1]
        canvas.add_polygon(self.names[int(known[1])], points)


def find(data_folders: DataFolders) -> DatasetFiles | None:
    """Returns a pair for each image in a folder that has label files."""
    texts = {
        _key(path[:-4], data_folders.labels.path): path
        for path in data_folders.labels.others_ending(".txt")
    }
    keys = {
        path: _key(stem_of(path), data_folders.images.path) for path in data_folders.images.files()
    }
    rows = [row for key in set(keys.values()) & texts.keys() for row in _rows(texts[key])]
    if not rows:
        return None
    source, settings = _settings(data_folders)
    if not any(is_polygon for _, is_polygon in rows) or "kpt_shape" in settings:
        raise only_boxes(data_folders.labels.path)
    names = _names(data_folders, source, settings) or {
        n: f"class {n}" for n, _ in sorted(set(rows))
    }
    classes = ClassList(source, tuple(Entry(v, k) for k, v in names.items()), are_drawn=True)
    folders = {key[:-1]: os.path.dirname(texts[key]) for key in keys.values() if key in texts}
    splits = _splits(settings)
    pairs = []
    for image, key in keys.items():
        if key[:-1] in folders:
            absent = os.path.join(folders[key[:-1]], f"{key[-1]}.txt")
            split = splits.get(key[-2]) if len(key) > 1 else None
            pairs.append(
                data_folders.pair(
                    image, texts.get(key, absent), YoloFile(texts.get(key), names), split
                )
            )
    taken = set(keys.values())
    faults = [
        Fault(
            code="missing_image", stage="pair", path=path, message="no image has this file's name"
        )
        for key, path in texts.items()
        if key[:-1] in folders and key not in taken and _rows(path)
    ]
    where = some_of(sorted({data_folders.shown(folder) + "/" for folder in folders.values()}))
    named = f", named in {data_folders.shown(source)}" if settings else ""
    return DatasetFiles(
        root=data_folders.root,
        pairs=tuple(pairs),
        faults=tuple(faults),
        lines=(f"Layout: YOLO polygons in {where}{named}", *data_folders.unpaired(pairs, "")[1]),
        classes=classes,
    )


def _key(stem: str, top: str) -> tuple[str, ...]:
    """Returns the same for `train/images/a` and `train/labels/a`."""
    *folders, name = normal(relative(stem, top)).split(os.sep)
    plain = (each for each in folders if (m := meaning_of(each)).split or m.rest or not m.role)
    return *plain, name


def _rows(path: str) -> set[tuple[int, bool]]:
    """Returns the class of each line, and whether the line is more than a box with a score."""
    return {
        (int(n), len(rest.split()) > 5)
        for n, rest in _ROW.findall(both_ends(path).replace(b"\0", b"").lstrip(b"\xff\xfe"))
    }


def _beside(data_folders: DataFolders, *endings: str) -> list[str]:
    """Returns such files in the data set, and those just above a part that was named."""
    found = [path for tree in data_folders.trees for path in tree.others_ending(*endings)]
    is_part = data_folders.named_labels or meaning_of(data_folders.images.name).split
    for folder in (data_folders.root, os.path.dirname(data_folders.root)) if is_part else ():
        names = sorted(os.listdir(folder)) if os.access(folder, os.R_OK) else []
        found += [os.path.join(folder, name) for name in names if name.lower().endswith(endings)]
    return found


def _settings(data_folders: DataFolders) -> tuple[str, dict[str, Any]]:
    """Returns the first YAML file that names classes, and what it holds."""
    import yaml

    for path in _beside(data_folders, ".yaml", ".yml"):
        try:
            text = as_text(read_bytes(path, _LARGEST_SETTINGS))
            if re.search(r"^\W*names\W*:", text, re.MULTILINE):
                # A path of Windows in double quotes does not parse, and is of no use here.
                settings = yaml.safe_load(re.sub(r"(?m)^path\s*:.*", "", text))
                if isinstance(settings, dict) and "names" in settings:
                    return path, settings
        except (BadFileError, UnicodeError, ValueError, RecursionError, yaml.YAMLError) as error:
            cause = (
                f"it {TOO_DEEP}"
                if isinstance(error, RecursionError)
                else " ".join(str(error).split())
            )
            raise UsageError(f"Cannot read {path}: {cause[:200]}. Mend or remove it.") from None
    return data_folders.labels.path, {}


def _names(data_folders: DataFolders, source: str, settings: dict[str, Any]) -> dict[int, str]:
    if not settings:
        lists = [
            p for p in _beside(data_folders, *_NAME_LISTS) if os.path.basename(p) in _NAME_LISTS
        ]
        return (
            dict(enumerate(each.name for each in read_class_list(lists[0]).entries))
            if lists
            else {}
        )
    listed = settings["names"]
    names = dict(enumerate(listed)) if isinstance(listed, list) else listed
    if not isinstance(names, dict) or not all(
        str(key).isdecimal() and not isinstance(name, list | dict) for key, name in names.items()
    ):
        raise UsageError(f"Cannot read the names in {source}. Give a list, or a name for each id.")
    return dict(sorted((int(key), str(name)) for key, name in names.items()))


def _splits(settings: dict[str, Any]) -> dict[str, Split]:
    """Returns the split of each folder that the settings name. Only its last name counts."""
    claims: dict[str, list[Split]] = {}
    for split in SPLITS:
        given = settings.get(split)
        for path in given if isinstance(given, list) else [given]:
            parts = re.split(r"[/\\]", path) if isinstance(path, str) else []
            if own := [part for part in parts if part.strip(".") and part.lower() != "images"]:
                claims.setdefault(normal(own[-1]), []).append(split)
    return {folder: splits[0] for folder, splits in claims.items()}
