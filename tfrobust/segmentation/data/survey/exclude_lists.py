"""Finds the pairs that a user's list of samples names, so that they can be left out."""

from __future__ import annotations

import collections
import itertools
import operator
import os
import re
from collections.abc import Sequence

from tfrobust.core.storage.sample_lists import ListedSample
from tfrobust.faults import Fault, UsageError, counted, printable, say
from tfrobust.segmentation.data.files import relative
from tfrobust.segmentation.data.layouts.folder_names import normal
from tfrobust.segmentation.data.pairs import DatasetFiles


def listed_errors(
    rows: Sequence[ListedSample], path: str, dataset_files: DatasetFiles
) -> dict[tuple[str, int | None], Fault]:
    """Returns an error for each row of the list `path`, by the real path and the item.

    An image or a mask is known by the end of its path, so the data set may have moved.

    Raises:
        UsageError: No row names an image of `dataset_files`, or a row could mean several.
    """
    by_name: dict[str, list[str]] = collections.defaultdict(list)
    for pair in dataset_files.pairs:
        for file in pair.files if pair.record is None else (pair.image,):
            if file not in by_name[name := _parts_from_end(file)[0]][-1:]:
                by_name[name].append(file)
    are_images = {pair.image for pair in dataset_files.pairs}
    errors: dict[tuple[str, int | None], Fault] = {}
    unknown = []
    for line, written, item in rows:
        parts = _parts_from_end(written)
        images = _best_matches(parts, by_name[parts[0]], dataset_files.root)
        images = [each for each in images if each in are_images] or images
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
        count = counted(len(unknown), "row")
        say(f"warning: the data set has no image for {count} of {path}, such as {unknown[0]}")
    return errors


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
