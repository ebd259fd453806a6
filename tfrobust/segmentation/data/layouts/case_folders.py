"""BraTS and its like: a folder for each case, with a volume for each modality and one mask."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterable

from tfrobust.faults import Fault
from tfrobust.segmentation.data.formats.registry import is_volume
from tfrobust.segmentation.data.layouts.data_folders import DataFolders
from tfrobust.segmentation.data.layouts.folder_names import meaning_of, names_a_mask
from tfrobust.segmentation.data.layouts.naming import name_of
from tfrobust.segmentation.data.pairs import DatasetFiles


def find(data_folders: DataFolders) -> DatasetFiles | None:
    """Returns a pair for each case, whose modalities are the channels, ordered by name."""
    if data_folders.labels is not data_folders.images or data_folders.mask_name:
        return None
    files, suffix = data_folders.images.files(), data_folders.mask_suffix
    masks = collections.defaultdict(list)
    for path in files:
        if name_of(path).endswith(suffix) if suffix else _is_mask(path):
            masks[os.path.dirname(path)].append(path)
    is_mask = {path for own in masks.values() for path in own}
    cases, faults = by_folder(path for path in files if path not in is_mask)
    if sum(len(masks.get(os.path.dirname(path), ())) == 1 for path in cases) * 2 <= len(cases):
        return None
    pairs = []
    for image, others in cases.items():
        if len(own := masks.get(os.path.dirname(image), [])) == 1:
            pairs.append(data_folders.pair(image, own[0], channels=others))
        else:
            code = "ambiguous_pair" if own else "missing_mask"
            message = f"the folder of this case has {len(own) or 'no'} masks"
            faults.append(Fault(code=code, stage="pair", path=image, message=message))
    names = ", ".join(map(_kind, (pairs[0].image, *pairs[0].channels)))
    line = f"Layout: a folder for each case, with the channels {names}"
    return DatasetFiles(
        root=data_folders.root, pairs=tuple(pairs), faults=tuple(faults), lines=(line,)
    )


def by_folder(images: Iterable[str]) -> tuple[dict[str, tuple[str, ...]], list[Fault]]:
    """Returns the first file of each case with the others, and the cases that lack a modality.

    There are none unless most folders hold several volumes of the same kinds.
    """
    folders: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for path in filter(is_volume, images):
        folders[os.path.dirname(path)][_kind(path)] = path
    votes = collections.Counter(tuple(sorted(files)) for files in folders.values())
    usual = max(votes, key=lambda kinds: (votes[kinds], len(kinds)), default=())
    are_named = all(name_of(path) != kind for f in folders.values() for kind, path in f.items())
    are_splits = any(not meaning_of(os.path.basename(folder)).rest for folder in folders)
    if len(usual) < 2 or votes[usual] * 2 <= len(folders):
        return {}, []
    if not are_named and (len(folders) < 2 or are_splits):
        return {}, []
    cases, faults = {}, []
    for files in folders.values():
        first, *others = (files[kind] for kind in sorted(files))
        if tuple(sorted(files)) == usual:
            cases[first] = tuple(others)
        else:
            message = f"the case has {', '.join(sorted(files))}, and most have {', '.join(usual)}"
            faults.append(Fault(code="channel_mismatch", stage="pair", path=first, message=message))
    return cases, faults


def _kind(path: str) -> str:
    """Returns `t1` for `case_7/case_7_t1.nii.gz`."""
    return name_of(path).removeprefix(os.path.basename(os.path.dirname(path))).strip("_-. ")


def _is_mask(path: str) -> bool:
    return names_a_mask(_kind(path))
