"""Finds the class list that comes with a data set."""

from __future__ import annotations

import collections
import os

from tfrobust.faults import UsageError
from tfrobust.segmentation.data.labels.class_list import (
    FILE_NAMES,
    ClassList,
    read_class_list,
    read_dataset_json,
)
from tfrobust.segmentation.data.pairs import DatasetFiles


def find_class_lists(dataset_files: DatasetFiles) -> tuple[str, ...]:
    """Looks at the root, in the folders that merely wrap the data set, and then in each split."""
    found: dict[int, list[str]] = collections.defaultdict(list)
    top = os.path.join(dataset_files.root, "")
    places = {dataset_files.root}
    for place in {os.path.dirname(path) for pair in dataset_files.pairs for path in pair.id.files}:
        while place.startswith(top) and place not in places:
            places.add(place)
            place = os.path.dirname(place)
    for place in sorted(each for each in places if os.access(each, os.R_OK)):
        present = {name.lower(): os.path.join(place, name) for name in os.listdir(place)}
        is_inside = os.path.join(place, "")
        for name in (each for each in FILE_NAMES if each in present):
            is_above_all = all(pair.mask.startswith(is_inside) for pair in dataset_files.pairs)
            if name == "dataset.json" and read_dataset_json(present[name]) is None:
                continue
            if (
                place == dataset_files.root
                or is_above_all
                or name in ("labelmap.txt", "_classes.csv")
            ):
                found[place.count(os.sep)].append(present[name])
                break
    return tuple(found[min(found)]) if found else ()


def agreed_classes(paths: tuple[str, ...]) -> ClassList | None:
    """Reads the lists of the splits, and returns the fullest, with which the others must agree."""
    lists = sorted(map(read_class_list, paths), key=lambda each: -len(each.entries))
    for each in lists:
        if not set(each.entries) <= set(lists[0].entries):
            raise UsageError(
                f"{lists[0].path} and {each.path} disagree. Choose with --classes FILE."
            )
    return lists[0] if lists else None
