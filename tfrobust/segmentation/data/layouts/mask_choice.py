"""Chooses the labels among sibling folders that also hold instances, colours or a field of view."""

from __future__ import annotations

from tfrobust.segmentation.data.layouts.data_folders import DataFolders
from tfrobust.segmentation.data.layouts.folder_names import kind_of, meaning_of, normal
from tfrobust.segmentation.data.layouts.mask_samples import MaskSample, sample_masks
from tfrobust.segmentation.data.layouts.naming import have_same_names
from tfrobust.segmentation.data.layouts.tree import Folder


class MaskChoice:
    """Narrows the folders at each level of one data set.

    Attributes:
        lines: Each choice that was made, with the flag for the other.
    """

    def __init__(self, data_folders: DataFolders) -> None:
        self.lines: dict[str, None] = {}
        self._data_folders = data_folders
        self._chosen: set[Folder] = set()
        self._samples: dict[str, MaskSample] = {}

    def holds_masks(self, folder: Folder) -> bool:
        """Returns whether a folder that `narrow` has kept is one of masks."""
        return folder in self._chosen or meaning_of(folder.name).role == "mask"

    def may_hold_classes(self, folder: Folder) -> bool:
        """Tells `masks` with `target` and `road` in it from a data set of its own."""
        inside = [meaning_of(child.name) for child in folder.children]
        is_plain = not any(each.role == "image" or each.split for each in inside)
        return self.holds_masks(folder) and is_plain

    def narrow(self, folders: list[Folder]) -> list[Folder]:
        """Returns the siblings that may be the images or the labels."""
        if named := [each for each in folders if normal(each.name) == self._data_folders.mask_name]:
            self._chosen.update(named)
            return [each for each in folders if each in named or not _names_labels(each)]
        if len(folders) < 2:
            return folders
        return self._without_field_of_view(self._semantic(folders))

    def _semantic(self, folders: list[Folder]) -> list[Folder]:
        kinds = {each: kind_of(each.name) for each in folders}
        semantic = [each for each in folders if kinds[each] == "semantic"]
        plain = [each for each in folders if self.holds_masks(each) and not kinds[each]]
        if not semantic and not plain:
            return folders
        others = [
            each
            for each, kind in kinds.items()
            if kind == "instance" or (kind and each not in semantic and _names_labels(each))
            if not _is_of_images(each) or kind == "colour"
        ]
        rest = [each for each in folders if each not in others]
        if len(rest) == len({*semantic, *plain}):
            return folders  # The images must be among the others.
        self._chosen.update(each for each in semantic if not _is_of_images(each))
        if others:
            names = " or ".join(f"{each.name}/" for each in others)
            line = f"Chosen: {(semantic or plain)[0].name}/ as the labels, not {names}"
            self.lines[f"{line}. --masks NAME chooses another"] = None
        return rest

    def _without_field_of_view(self, folders: list[Folder]) -> list[Folder]:
        for masks in filter(self.holds_masks, folders):
            split = meaning_of(masks.name).split
            beside = [f for f in folders if f is not masks and meaning_of(f.name).split == split]
            rivals = [each for each in beside if not _is_of_images(each)]
            if len(beside) < 2 or len(beside) > 8:
                continue
            rivals = [each for each in rivals if have_same_names(masks.files(), each.files())]
            if not rivals or not self._sample(masks).is_field_of_view:
                continue
            samples = {each: self._sample(each) for each in rivals}
            if labels := [f for f, s in samples.items() if s.are_masks and not s.is_field_of_view]:
                self._chosen.update(labels)
                self.lines[
                    f"Chosen: {labels[0].name}/ as the labels, since {masks.name}/ looks like a "
                    f"field of view. --regions {masks.name} ignores what lies outside it, and "
                    f"--masks {masks.name} takes it as the labels"
                ] = None
                return [each for each in folders if each is not masks]
        return folders

    def _sample(self, folder: Folder) -> MaskSample:
        """Folders of one name, as in each split, are judged by the first."""
        if folder.name not in self._samples:
            self._samples[folder.name] = sample_masks(folder.files())
        return self._samples[folder.name]


def _is_of_images(folder: Folder) -> bool:
    return meaning_of(folder.name).role == "image"


def _names_labels(folder: Folder) -> bool:
    """Tells `semantic_rgb` and `masks_colour` from `rgb` and `colour`, which are the images."""
    meaning = meaning_of(folder.name)
    return meaning.role == "mask" or any(kind_of(word) == "semantic" for word in meaning.rest)
