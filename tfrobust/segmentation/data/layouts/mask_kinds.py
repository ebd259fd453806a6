"""Decides what several masks of one image are: alternatives to choose from, classes or objects."""

from __future__ import annotations

import collections
import os
import re

from tfrobust.segmentation.data.layouts.data_folders import DataFolders, some_of
from tfrobust.segmentation.data.layouts.folder_names import kind_of, meaning_of, names_a_mask
from tfrobust.segmentation.data.layouts.groups import AmbiguousLayoutError
from tfrobust.segmentation.data.layouts.mask_samples import sample_masks
from tfrobust.segmentation.data.layouts.pairing import MaskFile

_PREFERRED = ("labelTrainIds", "labelIds")
_HASH = re.compile(r"[0-9a-f]{12}")
_ANNOTATOR = re.compile(
    r"(?i)(?<![a-z])(1st|2nd|annotator|rater|expert|observer|reader|grader|v\d)"
)


def has_several_kinds(masks: list[MaskFile], data_folders: DataFolders) -> bool:
    """Returns whether the masks are of several kinds by design, and not through a stray file."""
    masks = [mask for mask in masks if mask.images]
    if data_folders.mask_suffix is not None or len({mask.kind for mask in masks}) < 2:
        return False
    kinds = collections.Counter(image for image, _ in {(m.images, m.kind) for m in masks})
    with_several = sum(count > 1 for count in kinds.values())
    if with_several * 2 > len(kinds) or with_several > max(2, len(kinds) / 5):
        return True
    # Perhaps most images show a single class. Then the names and the pixels must both say so.
    names = [_class_name(mask) for mask in masks]
    if "" in names or not 2 <= len(set(names)) <= len(names) / 2:
        return False
    folders = [os.path.dirname(mask.images[0]) for mask in masks]
    share_a_folder = len(set(zip(folders, names, strict=True))) > len(set(folders))
    return share_a_folder and sample_masks([mask.path for mask in masks]).are_on_or_off


def choose_kind(masks: list[MaskFile]) -> tuple[set[str], str] | None:
    """Picks the semantic masks from among those of instances or colours, as in Cityscapes.

    Returns their paths and a line that says so, or `None` if the kinds are not alternatives.
    """
    examples = {mask.kind: mask for mask in masks if mask.images}
    kinds = sorted(examples)
    preferred = ([kind for kind in kinds if kind.endswith(name)] for name in _PREFERRED)
    semantic = [kind for kind in kinds if kind_of(kind) not in ("instance", "colour")]
    chosen = next(filter(None, preferred), semantic)
    if len(chosen) != 1 or (chosen is semantic and _class_name(examples[chosen[0]])):
        return None  # "cell" beside "foreign object" are two classes.
    ending = chosen[0].rpartition("_")[2]
    others = some_of([kind.rpartition("_")[2] for kind in kinds if kind != chosen[0]])
    line = f"Chosen: the {ending or 'plain'} masks, not {others}. --mask-suffix or --masks chooses"
    paths = {mask.path for mask in masks if mask.kind == chosen[0]}
    orphans = {mask.path for mask in masks if not mask.images and mask.kind.endswith(ending)}
    return paths | orphans, f"{line} another kind"


def class_names(masks: list[MaskFile]) -> dict[str, str]:
    """Returns the class of each kind of mask, or nothing if each mask is an object.

    Raises:
        AmbiguousLayoutError: The kinds are neither, as with the masks of two annotators.
    """
    masks = [mask for mask in masks if mask.images]
    examples = {mask.kind: mask for mask in masks}
    names = {kind: _class_name(examples[kind]) for kind in sorted(examples, key=_natural_order)}
    if any(map(_ANNOTATOR.search, names)):
        raise _not_classes(masks)
    images_with = collections.Counter(
        name for name, _ in {(names[m.kind], m.images) for m in masks}
    )
    are_folders = all(mask.folder for mask in masks) and len({mask.folder for mask in masks}) > 1
    if len(images_with) == 1 and are_folders:  # Numbers alone, as in masks/1 and masks/2.
        return {kind: examples[kind].folder for kind in names}
    # Objects are numbered, or have names that no other image's masks have.
    are_numbered = len(images_with) == 1 and any(re.search(r"\d", kind) for kind in names)
    can_recur = len({mask.images for mask in masks}) > 1 or any(map(_HASH.search, names))
    are_unique = sum(count == 1 for count in images_with.values()) >= 0.9 * len(images_with)
    if are_numbered or (are_unique and can_recur and not are_folders):
        return {}
    if "" in images_with:
        raise _not_classes(masks)
    return names


def _not_classes(masks: list[MaskFile]) -> AmbiguousLayoutError:
    other = next(mask for mask in masks if mask.kind != masks[0].kind)
    return AmbiguousLayoutError(
        f"{masks[0].path} and {other.path} look like two kinds of mask, not two classes. "
        "Choose one kind with --mask-suffix or --masks."
    )


def _class_name(mask: MaskFile) -> str:
    """Returns `Hard Exudates` for `3. Hard Exudates`, and `cat` for `_mask_cat_2`."""
    for text in (mask.folder, mask.affix):
        if not re.search(r"(?i)(class|cls|label)[\W_]*\d", text):
            text = re.sub(r"^\d+[\W_]+|[\W_]*\d+\W*$", "", text)
        words = [word for word in re.split(r"([\W_]+)", text) if not _only_means_mask(word)]
        if name := re.sub(r"([\W_])\1+", r"\1", "".join(words)).strip("_-. /"):
            return name
    return ""


def _only_means_mask(word: str) -> bool:
    if not word.isalpha() or word.lower().startswith("target"):
        return False
    return kind_of(word) == "semantic" or (names_a_mask(word) and not meaning_of(word).rest)


def _natural_order(text: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(12), text.lower())
