"""Finds the pairs that a user's list of samples names, so that they can be left out."""

from __future__ import annotations

import collections
import itertools
import operator
import os
import re

from tfrobust.core.storage.sample_lists import read_sample_list
from tfrobust.faults import Fault, UsageError, counted, printable, say
from tfrobust.segmentation.data.files import relative
from tfrobust.segmentation.data.layouts.folder_names import normal
from tfrobust.segmentation.data.pairs import DatasetFiles
from tfrobust.segmentation.data.survey.exclusions import Exclusions


def read_listed(path: str, dataset_files: DatasetFiles) -> Exclusions:
    """Returns the exclusions that a list of samples asks for.

    An image is known by the end of its path, so the data set may have moved.

    Raises:
        UsageError: No row names an image of `dataset_files`, or a row could mean several.
    """
    by_name = collections.defaultdict(list)
    for pair in dataset_files.pairs:
        by_name[_parts_from_end(pair.image)[0]].append(pair.image)
    errors: dict[tuple[str, int | None], Fault] = {}
    unknown = []
    for line, written, item in read_sample_list(path):
        parts = _parts_from_end(written)
        images = _best_matches(parts, by_name[parts[0]], dataset_files.root)
        if len(images) > 1:
            raise UsageError(
                f"Line {line} of {path} could mean {images[0]} or {images[1]}. "
                "Give more of its path."
            )
        if images:
            message = f"{os.path.basename(path)} lists it on line {line}"
            fault = Fault(code="excluded", stage="pair", message=message)
            errors[os.path.realpath(images[0]), item] = fault
        else:
            unknown.append(f"{written[:200]!r} on line {line}")
    if unknown and not errors:
        raise UsageError(
            f"{path} names no image of this data set ({unknown[0]}). Give --exclude the rows "
            "of samples.csv to leave out, or the file that tfrobust audit --json wrote."
        )
    if unknown:
        rows = counted(len(unknown), "row")
        say(f"warning: the data set has no image for {rows} of {path}, such as {unknown[0]}")
    return Exclusions(dataset_files.root, errors)


def _best_matches(parts: list[str], images: list[str], root: str) -> list[str]:
    """Returns the images whose paths end most like `parts`. Folders below `root` must agree."""
    shared = {}
    for image in images:
        agreeing = map(operator.eq, _parts_from_end(image), parts)
        length = sum(itertools.takewhile(bool, agreeing))
        if length >= min(len(parts), len(_parts_from_end(relative(image, root)))):
            shared[image] = length
    longest = max(shared.values(), default=0)
    return [image for image, length in shared.items() if length == longest]


def _parts_from_end(path: str) -> list[str]:
    """Splits a path of any system into its names, spelled as `samples.csv` spells them."""
    names = re.split(r"[/\\]", printable(normal(path)))
    return [name for name in reversed(names) if name not in ("", ".")] or [""]
