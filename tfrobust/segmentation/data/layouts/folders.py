"""The usual layout: image files, and mask files that are named after them."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Iterator

from tfrobust.faults import Fault, UsageError, counted
from tfrobust.segmentation.data.files import relative
from tfrobust.segmentation.data.labels.class_list import ClassList, Entry
from tfrobust.segmentation.data.labels.mask_files import MaskFiles
from tfrobust.segmentation.data.layouts import mask_kinds, nnunet
from tfrobust.segmentation.data.layouts.cityscapes import cityscapes_classes
from tfrobust.segmentation.data.layouts.data_folders import DataFolders, some_of
from tfrobust.segmentation.data.layouts.folder_names import meaning_of, normal, split_of
from tfrobust.segmentation.data.layouts.groups import Group, find_groups, one_folder_group
from tfrobust.segmentation.data.layouts.mask_choice import MaskChoice
from tfrobust.segmentation.data.layouts.naming import name_of
from tfrobust.segmentation.data.layouts.pairing import MaskFile, masks_by_image, match_masks
from tfrobust.segmentation.data.layouts.tree import Folder
from tfrobust.segmentation.data.layouts.unsupported import refuse_unsupported
from tfrobust.segmentation.data.pairs import DatasetFiles, Pair


def find(data_folders: DataFolders) -> DatasetFiles:
    """Returns the pairs, or the images alone where there are no masks."""
    top, choice = data_folders.root, MaskChoice(data_folders)
    groups = (
        _named_by_user(data_folders)
        if data_folders.named_images
        else find_groups(data_folders.images, data_folders.mask_suffix, choice)
    )
    if not any(group.masks for group in groups) or not any(group.images for group in groups):
        return _without_masks(data_folders, groups)
    groups = [part for group in groups for part in _separate_unlabelled_test(group)]
    passed_over = [group for group in groups if not _is_labelled_data(group, top)]
    groups = [_with_lone_masks(group, top) for group in groups if _is_labelled_data(group, top)]
    lines = list(choice.lines)
    if passed_over:
        lines.append(f"Passed over, for want of masks: {_describe(passed_over, top)}")
    where = _describe([group for group in groups if group.masks and group.images], top)
    found = _pair(data_folders, groups)
    return dataclasses.replace(found, lines=(f"Layout: {where}", *found.lines, *lines))


def _pair(data_folders: DataFolders, groups: list[Group]) -> DatasetFiles:
    """Pairs each image with one mask, or with a mask for each class or object."""
    suffix = normal(data_folders.mask_suffix or "")
    if suffix:
        groups = [group.keep_masks(lambda path: name_of(path).endswith(suffix)) for group in groups]
    groups = list(map(nnunet.join_channels, groups))
    masks, rules = match_masks(groups, suffix)
    lines = []
    if mask_kinds.has_several_kinds(masks, data_folders):
        if not (chosen := mask_kinds.choose_kind(masks)):
            return _with_several_masks(data_folders, groups, masks)
        groups = [group.keep_masks(chosen[0].__contains__) for group in groups]
        masks, rules = match_masks(groups)
        lines.append(chosen[1])
    found, faults = masks_by_image(groups, masks, several=False)
    pairs = []
    for group in groups:
        for image in filter(found.get, group.images):
            mask = found[image][0].path
            split = split_of(relative(image, data_folders.images.path))
            split = split or split_of(relative(mask, group.mask_folder)) or "train"
            pairs.append(data_folders.pair(image, mask, None, split, group.channels.get(image, ())))
    how = "; ".join(map(str, rules)) or "no rule pairs these names"
    if most := max((len(pair.channels) for pair in pairs), default=0):
        how += f"; the files of {most + 1} channels are stacked"
    return DatasetFiles(
        root=data_folders.root,
        pairs=tuple(pairs),
        faults=(*_unpaired(groups, found, pairs), *faults),
        lines=(f"Pairing: {how}", *lines),
        classes=cityscapes_classes(pairs),
    )


def _with_several_masks(
    data_folders: DataFolders, groups: list[Group], masks: list[MaskFile]
) -> DatasetFiles:
    """Returns pairs whose masks are drawn together, as classes or as objects."""
    names = mask_kinds.class_names(masks)
    found, faults = masks_by_image(groups, masks, several=True)
    pairs = []
    for group in groups:
        for image in filter(found.__contains__, group.images):
            files = tuple(mask.path for mask in found[image])
            if files or (names and group.masks):  # An image may show none of the classes.
                classes = tuple(names[mask.kind] for mask in found[image]) if names else None
                absent = os.path.join(group.mask_folder, os.path.basename(image))
                drawn = MaskFiles(files, classes, needs_image=not files)
                channels = group.channels.get(image, ())
                pairs.append(data_folders.pair(image, (*files, absent)[0], drawn, None, channels))
    entries = tuple(map(Entry, dict.fromkeys(names.values())))
    how = "a mask for each object"
    if names:
        how = "a mask for each class; where one is missing, the class is absent"
    return DatasetFiles(
        root=data_folders.root,
        pairs=tuple(pairs),
        faults=(*_unpaired(groups, found, pairs), *faults),
        lines=(f"Pairing: {how}",),
        classes=ClassList(groups[0].mask_folder, entries, are_drawn=True) if names else None,
    )


def _unpaired(groups: list[Group], images: Iterable[str], pairs: list[Pair]) -> Iterator[Fault]:
    """Yields a fault for each image that lacks a channel or a mask."""
    for group in groups:
        yield from group.faults
    paired, message = {pair.image for pair in pairs}, "no mask has this image's name"
    for image in images:
        if image not in paired:
            yield Fault(code="missing_mask", stage="pair", path=image, message=message)


def _named_by_user(data_folders: DataFolders) -> list[Group]:
    """Returns the files of `--images` and `--masks`. Either folder may lie inside the other."""
    top = data_folders.images.path
    if data_folders.labels is data_folders.images:
        folders = [folder for folder in data_folders.images.walk() if folder.images]
        groups = [one_folder_group(folder, data_folders.mask_suffix) for folder in folders]
        return [Group(top, top, group.images, group.masks) for group in groups]

    def files(tree: Folder, other: Folder) -> list[str]:
        inner = os.path.join(other.path, "")
        nested = inner.startswith(os.path.join(tree.path, ""))
        return [path for path in tree.files() if not (nested and path.startswith(inner))]

    found = (
        files(data_folders.images, data_folders.labels),
        files(data_folders.labels, data_folders.images),
    )
    return [Group(top, data_folders.labels.path, *found)]


def _without_masks(data_folders: DataFolders, groups: list[Group]) -> DatasetFiles:
    """Returns the images alone, unless there seem to be labels that could not be paired."""
    top = data_folders.root
    refuse_unsupported(*data_folders.trees)
    files = [path for group in groups for path in group.images]
    if not files:
        reason = f" ({data_folders.images.fault.message})" if data_folders.images.fault else ""
        raise UsageError(
            f"There are no images in {data_folders.images.path}{reason}. Check the path."
        )
    if data_folders.named_labels:
        raise UsageError("There are no masks in the --masks folder. Check it, or --mask-suffix.")
    alone = [group for group in groups if _with_lone_masks(group, top).masks]
    if 0 < len(alone) < len(groups):
        raise UsageError(
            f"Cannot tell which images go with {alone[0].image_folder}. "
            "Say so with --images DIR --masks DIR."
        )
    if len(groups) == 2 and not any(split_of(relative(g.images[0], top)) for g in groups):
        first, second = (set(map(name_of, g.images)) for g in groups)
        is_named = any(meaning_of(os.path.basename(g.image_folder)).role for g in groups)
        if len(first & second) * 2 > len(first | second) and not is_named:
            raise UsageError(
                f"{groups[0].image_folder} and {groups[1].image_folder} hold files of the same "
                "names. Say which is which with --images DIR --masks DIR."
            )
    line = f"Layout: {counted(len(files), 'image')}; no masks were found"
    return DatasetFiles(root=top, unlabelled=tuple(files), lines=(line,))


def _separate_unlabelled_test(group: Group) -> list[Group]:
    """Makes `images/test` a group of its own where there is no `masks/test`."""

    def in_test(paths: list[str], top: str) -> set[str]:
        return {path for path in paths if split_of(relative(path, top)) == "test"}

    test = in_test(group.images, group.image_folder)
    if not test or not group.masks or in_test(group.masks, group.mask_folder):
        return [group]
    stems = set(map(name_of, group.masks))
    is_flat = not any(split_of(relative(path, group.mask_folder)) for path in group.masks)
    if is_flat and any(name_of(path) in stems for path in test):
        return [group]
    folder = os.path.commonpath([os.path.dirname(path) for path in test])
    rest = [path for path in group.images if path not in test]
    return [dataclasses.replace(group, images=rest), Group(folder, folder, sorted(test), [])]


def _is_labelled_data(group: Group, top: str) -> bool:
    """Returns whether a group belongs to the labelled data, unlike a test set or a figure."""
    if group.masks:
        return True
    place = relative(group.images[0], top)
    split = split_of(place)
    has_role = any(meaning_of(part).role for part in place.split(os.sep)[:-1])
    return split != "test" and (split is not None or has_role)


def _with_lone_masks(group: Group, top: str) -> Group:
    """Takes the files as masks where a folder of masks has no images beside it."""
    roles = [meaning_of(part).role for part in relative(group.image_folder, top).split(os.sep)]
    if not group.masks and [role for role in roles if role][-1:] == ["mask"]:
        return dataclasses.replace(group, images=[], masks=group.images)
    return group


def _describe(groups: list[Group], top: str) -> str:
    def one(group: Group) -> str:
        images, masks = relative(group.image_folder, top), relative(group.mask_folder, top)
        if not group.masks:
            return f"{images}/ ({counted(len(group.images), 'image')})"
        return f"images and masks in {images}/" if images == masks else f"{images}/ with {masks}/"

    return some_of(list(dict.fromkeys(map(one, groups))))
