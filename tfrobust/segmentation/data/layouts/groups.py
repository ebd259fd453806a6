"""Finds which folders hold the images and which their masks."""

from __future__ import annotations

import collections
import dataclasses
import os
import re
import shlex
from collections.abc import Callable, Mapping

from tfrobust.faults import Fault, UsageError
from tfrobust.segmentation.data.formats.registry import FORMAT_OF_EXTENSION
from tfrobust.segmentation.data.layouts.folder_names import meaning_of, names_a_mask, normal
from tfrobust.segmentation.data.layouts.mask_choice import MaskChoice
from tfrobust.segmentation.data.layouts.naming import have_same_names, name_of, suffixes_of
from tfrobust.segmentation.data.layouts.tree import Folder

_VOC_EXTRAS = ("segmentationobject", "segmentationclassnpy")


class AmbiguousLayoutError(UsageError):
    """There are masks, and the user must say which are meant."""


@dataclasses.dataclass(frozen=True)
class Group:
    """A folder of images and the folder of their masks, which may be the same one.

    Attributes:
        images: The image files in and below `image_folder`.
        masks: The mask files in and below `mask_folder`.
        channels: Where an image has a file for each channel, the other files by the first.
        faults: The images that were taken out because they lack a channel.
    """

    image_folder: str
    mask_folder: str
    images: list[str]
    masks: list[str]
    channels: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    faults: tuple[Fault, ...] = ()

    def keep_masks(self, is_kept: Callable[[str], bool]) -> Group:
        """Returns the group with only some of its masks."""
        return dataclasses.replace(self, masks=list(filter(is_kept, self.masks)))


def find_groups(root: Folder, mask_suffix: str | None, choice: MaskChoice) -> list[Group]:
    """Returns every image file below `root` in a group. Some groups may have no masks."""
    children = [
        child
        for child in root.children
        if child.has_images and (meaning_of(child.name).role != "preview" or _is_whole_set(child))
    ]
    if any(child.name.lower() == "segmentationclass" for child in children):
        children = [each for each in children if not each.name.lower().startswith(_VOC_EXTRAS)]
    has_images = any(meaning_of(child.name).role == "image" for child in children)
    siblings = [
        child
        for child in children
        if not _is_whole_set(child) or (has_images and choice.may_hold_classes(child))
    ]
    narrowed = choice.narrow(siblings)
    passed_over = set(siblings).difference(narrowed)
    children = [child for child in children if child not in passed_over]
    partners = _partners(root, narrowed, choice)
    groups = []
    for images, masks in partners.items():
        files = _loose_files(root) if images is root else images.files()
        groups.append(Group(images.path, masks.path, files, masks.files()))
    if root.images and not partners:
        groups.append(one_folder_group(root, mask_suffix))
    elif root.images and root not in partners:  # Figures and legends.
        groups.append(Group(root.path, root.path, _loose_files(root), []))
    for child in children:
        if child not in partners and child not in partners.values():
            groups += find_groups(child, mask_suffix, choice)
    return groups


def images_beside(masks: str) -> str:
    """Returns the one folder of images that lies beside a folder of masks."""
    parent, split = os.path.dirname(masks), meaning_of(os.path.basename(masks)).split
    meanings = {os.path.join(parent, name): meaning_of(name) for name in os.listdir(parent)}
    named = [path for path, each in meanings.items() if (each.role, each.split) == ("image", split)]
    folders = [path for path in named if os.path.isdir(path)]
    if len(folders) != 1:
        raise UsageError(f"Cannot tell which images go with {masks}. Pass --images DIR too.")
    return folders[0]


def one_folder_group(folder: Folder, mask_suffix: str | None) -> Group:
    """Tells the masks from the images among the files of one folder, by their names."""
    stems = {name: name_of(name) for name in folder.images}
    if mask_suffix:
        masks = {name for name, stem in stems.items() if stem.endswith(normal(mask_suffix))}
    else:
        masks = {name for name, stem in stems.items() if names_a_mask(stem)}
        if len(masks) == len(stems) or len(masks) * 5 < len(stems):
            is_for_images = meaning_of(folder.name).role == "image"
            masks = set() if is_for_images else _by_suffix(stems) or _by_format(stems)
    paths = {name: os.path.join(folder.path, name) for name in stems}
    images = [path for name, path in paths.items() if name not in masks]
    return Group(folder.path, folder.path, images, [paths[name] for name in sorted(masks)])


def _by_suffix(stems: dict[str, str]) -> set[str]:
    """Finds masks named as their image plus a suffix, as in `a.png` and `a_L.png`."""
    known = set(stems.values())
    votes = collections.Counter(
        suffix
        for stem in known
        for suffix in suffixes_of(stem)
        if stem[: -len(suffix)] in known and any(map(str.isalpha, suffix))
    )
    common = tuple(suffix for suffix, count in votes.items() if count * 4 >= len(stems))
    return {name for name, stem in stems.items() if stem.endswith(common)}


def _by_format(stems: dict[str, str]) -> set[str]:
    """Finds PNG masks that have the same stems as images of another format."""
    formats = {name: FORMAT_OF_EXTENSION.get(os.path.splitext(name)[1].lower()) for name in stems}
    masks = {name for name in stems if formats[name] == "PNG"}
    shared = {stems[name] for name in masks} & {stems[name] for name in stems.keys() - masks}
    return masks if len(shared) * 3 > len(stems) else set()


def _partners(parent: Folder, siblings: list[Folder], choice: MaskChoice) -> dict[Folder, Folder]:
    """Returns the mask folder of each image folder among `siblings`, or of `parent` itself."""
    masks = list(filter(choice.holds_masks, siblings))
    if len(masks) == len(siblings):  # As in "segmentation_images" beside "segmentation_masks".
        masks = [each for each in masks if not re.search("(?i)image|img", each.name)] or masks
    others = [child for child in siblings if child not in masks]
    claims: dict[Folder, list[Folder]] = collections.defaultdict(list)
    for folder in masks:
        candidates = _image_candidates(folder, others) or ([parent] if parent.images else [])
        if len(candidates) > 1:
            raise _undecided(candidates, "images")
        if candidates:
            claims[candidates[0]].append(folder)
    named = [child for child in others if meaning_of(child.name).role == "image"]
    if not masks and len(named) == 1:  # Whatever stands beside the images, with the same names.
        split = meaning_of(named[0].name).split
        beside = [c for c in others if c is not named[0] and meaning_of(c.name).split == split]
        matching = [each for each in beside if _share_names(named[0], each)] or [
            each
            for each in beside
            if names_a_mask(each.files()[0].rpartition(os.sep)[2])
            and have_same_names(named[0].files(), each.files())
        ]
        if matching:
            claims[named[0]] = matching
    return {images: _choose_masks(candidates) for images, candidates in claims.items()}


def _image_candidates(masks: Folder, others: list[Folder]) -> list[Folder]:
    wanted = meaning_of(masks.name)
    in_split = [each for each in others if meaning_of(each.name).split == wanted.split]
    alike = [each for each in in_split if meaning_of(each.name).rest == wanted.rest]
    named = [each for each in in_split if meaning_of(each.name).role == "image"]
    candidates = [each for each in alike if each in named] or alike or named or in_split
    if not candidates and wanted.split is None and len(others) == 1:
        return others
    if len(candidates) > 1:
        return [each for each in candidates if _share_names(each, masks)] or candidates
    return candidates


def _choose_masks(candidates: list[Folder]) -> Folder:
    if len(candidates) > 1:
        raise _undecided(candidates, "masks")
    return candidates[0]


def _undecided(folders: list[Folder], what: str) -> UsageError:
    names = " and ".join(folder.path for folder in folders[:4])
    remedy = "Choose with --images DIR --masks DIR"
    if what == "masks":
        remedy = (
            f"Choose one, as with --masks {shlex.quote(folders[0].name)}. If each is a class, "
            "give --images, and as --masks the folder that holds them all"
        )
    return AmbiguousLayoutError(f"{names} could each be the {what}. {remedy}.")


def _is_whole_set(folder: Folder) -> bool:
    """Returns whether a folder has images and masks of its own, whatever it is called."""
    meanings = [meaning_of(child.name) for child in folder.children if child.has_images]
    roles = {meaning.role for meaning in meanings}
    if "mask" in roles and roles & {"image", None}:
        return True
    own = meaning_of(folder.name)
    splits = [child for child in folder.children if meaning_of(child.name).split]
    return bool(own.role) and any(map(_is_whole_set, splits))


def _share_names(images: Folder, masks: Folder) -> bool:
    """Returns whether most masks have a name that is, or begins with, that of an image."""
    image_stems, mask_stems = set(map(name_of, images.files())), set(map(name_of, masks.files()))
    shared = sum(
        stem in image_stems or any(stem[: -len(end)] in image_stems for end in suffixes_of(stem))
        for stem in mask_stems
    )
    return shared * 2 > len(mask_stems)


def _loose_files(folder: Folder) -> list[str]:
    return [os.path.join(folder.path, name) for name in folder.images]
