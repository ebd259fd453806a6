"""Several masks for one image: one for each class, one for each object, or kinds to choose from."""

from __future__ import annotations

import collections
import os
import re

from tfrobust.faults import Fault
from tfrobust.segmentation.data.labels.class_list import ClassList, Entry
from tfrobust.segmentation.data.labels.mask_files import MaskFiles
from tfrobust.segmentation.data.layouts.data_folders import DataFolders, some_of
from tfrobust.segmentation.data.layouts.folder_names import kind_of, meaning_of, names_a_mask
from tfrobust.segmentation.data.layouts.groups import AmbiguousLayoutError, Group
from tfrobust.segmentation.data.layouts.mask_samples import sample_masks
from tfrobust.segmentation.data.layouts.ownership import Owned, with_owners
from tfrobust.segmentation.data.pairs import DatasetFiles

_PREFERRED = ("labelTrainIds", "labelIds")
_HASH = re.compile(r"[0-9a-f]{12}")
_OPINIONS = re.compile(r"(?i)(?<![a-z])(1st|2nd|annotator|rater|expert|observer|reader|grader|v\d)")


def owners(data_folders: DataFolders, groups: list[Group]) -> list[Owned]:
    """Returns every mask with its image, or nothing where each image has just one kind of mask."""
    if data_folders.mask_suffix is not None or all(map(_has_same_names, groups)):
        return []
    owned = [each for group in groups if group.masks for each in with_owners(group)]
    kinds = collections.defaultdict(set)
    for each in owned:
        if each.image:
            kinds[each.image].add(each.kind)
    crowded = sum(len(each) > 1 for each in kinds.values())
    if crowded * 2 > len(kinds) or crowded > max(2, len(kinds) / 5):
        return owned
    # Few images may show more than one class. Then the names and the pixels must both fit.
    names = [_class_name(each) for each in owned if each.image]
    counts = collections.Counter(names)
    if data_folders.edition == 1 or len(counts) < 2 or "" in counts or len(counts) * 2 > len(names):
        return []
    places = {(os.path.dirname(each.image), _class_name(each)) for each in owned if each.image}
    is_mixed = len(places) > len({folder for folder, _ in places})
    return owned if is_mixed and sample_masks([each.mask for each in owned]).are_on_or_off else []


def _has_same_names(group: Group) -> bool:
    """Spares the usual layout the search: each mask has the relative path of an image."""
    images = {path[len(group.image_folder) :].rpartition(".")[0] for path in group.images}
    return (
        all(path[len(group.mask_folder) :].rpartition(".")[0] in images for path in group.masks)
        and "" not in images
    )


def choose_kind(owned: list[Owned]) -> tuple[set[str], str] | None:
    """Returns the semantic masks and a line that says so, where they lie among other kinds."""
    kinds = sorted({each.kind for each in owned if each.image})
    preferred = ([kind for kind in kinds if kind.endswith(name)] for name in _PREFERRED)
    rest = [kind for kind in kinds if kind_of(kind) not in ("instance", "colour")]
    chosen = next(filter(None, preferred), rest)
    if len(chosen) != 1 or len(kinds) == 1:
        return None
    if chosen is rest and _class_name(next(each for each in owned if each.kind == chosen[0])):
        return None  # As "cell" beside "foreign object": these are classes.
    ending = chosen[0].rpartition("_")[2]
    others = some_of([kind.rpartition("_")[2] for kind in kinds if kind != chosen[0]])
    line = f"Chosen: the {ending or 'plain'} masks, not {others}. --mask-suffix or --masks chooses"
    masks = {each.mask for each in owned if each.kind == chosen[0]}
    orphans = {each.mask for each in owned if not each.image and each.kind.endswith(ending)}
    return masks | orphans, f"{line} another kind"


def merged(
    data_folders: DataFolders, groups: list[Group], owned: list[Owned], where: str
) -> DatasetFiles:
    """Returns pairs whose masks are drawn together, as classes or as objects."""
    masks: dict[str, list[Owned]] = {path: [] for group in groups for path in group.images}
    faults = []
    for each in owned:
        if each.image:
            masks[each.image].append(each)
        else:
            message = "no image has this mask's name"
            faults.append(
                Fault(code="missing_image", stage="pair", path=each.mask, message=message)
            )
    names = _class_names([each for each in owned if each.image])
    pairs = []
    for group in groups:
        for image in group.images:
            files = tuple(each.mask for each in masks[image])
            if not files and not (names and group.masks):
                message = "no mask has this image's name"
                faults.append(Fault(code="missing_mask", stage="pair", path=image, message=message))
                continue
            named = tuple(names[each.kind] for each in masks[image]) if names else None
            mask = files[0] if files else os.path.join(group.mask_folder, os.path.basename(image))
            pairs.append(data_folders.pair(image, mask, MaskFiles(files, named, not files)))
    entries = tuple(map(Entry, dict.fromkeys(names.values())))
    how = "a mask for each object; their union is the foreground"
    if names:
        how = "a mask for each class; where one is missing, the class is absent"
    return DatasetFiles(
        root=data_folders.root,
        pairs=tuple(pairs),
        faults=tuple(faults),
        lines=(f"Layout: {where}", f"Pairing: {how}"),
        classes=ClassList(groups[0].mask_folder, entries, are_drawn=True) if names else None,
    )


def _class_names(owned: list[Owned]) -> dict[str, str]:
    """Returns the class of each kind of mask, or nothing if the masks are objects."""
    examples = {each.kind: each for each in owned}
    names = {kind: _class_name(examples[kind]) for kind in sorted(examples, key=_naturally)}
    if any(map(_OPINIONS.search, names)):
        raise _two_kinds(owned)
    holders = collections.Counter(name for name, _ in {(names[e.kind], e.image) for e in owned})
    are_folders = all(each.folder for each in owned) and len({e.folder for e in owned}) > 1
    if len(holders) == 1 and are_folders:  # Numbers alone, as in masks/1 and masks/2.
        return {kind: examples[kind].folder for kind in names}
    are_numbered = len(holders) == 1 and any(re.search(r"\d", kind) for kind in names)
    can_recur = len({each.image for each in owned}) > 1 or any(map(_HASH.search, names))
    are_unique = sum(count == 1 for count in holders.values()) >= 0.9 * len(holders)
    if are_numbered or (are_unique and can_recur and not are_folders):
        return {}
    if "" in holders:
        raise _two_kinds(owned)
    return names


def _two_kinds(owned: list[Owned]) -> AmbiguousLayoutError:
    other = next(each for each in owned if each.kind != owned[0].kind)
    return AmbiguousLayoutError(
        f"{owned[0].mask} and {other.mask} look like two kinds of mask, not two classes. "
        "Choose one kind with --mask-suffix or --masks."
    )


def _class_name(owned: Owned) -> str:
    """Returns `Hard Exudates` for `3. Hard Exudates`, and `cat` for `_mask_cat_2`."""
    for text in (owned.folder, owned.affix):
        if not re.search(r"(?i)(class|cls|label)[\W_]*\d", text):
            text = re.sub(r"^\d+[\W_]+|[\W_]*\d+\W*$", "", text)
        words = [word for word in re.split(r"([\W_]+)", text) if not _is_filler(word)]
        if name := re.sub(r"([\W_])\1+", r"\1", "".join(words)).strip("_-. /"):
            return name
    return ""


def _is_filler(word: str) -> bool:
    if not word.isalpha() or word.lower().startswith("target"):
        return False
    return kind_of(word) == "semantic" or (names_a_mask(word) and not meaning_of(word).rest)


def _naturally(text: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(12), text.lower())
