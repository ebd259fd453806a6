"""Folders of images and of masks, which are paired by name."""

from __future__ import annotations

import dataclasses
import os

from tfrobust.faults import Fault, UsageError, counted
from tfrobust.segmentation.data.files import relative
from tfrobust.segmentation.data.layouts import many_masks, nnunet
from tfrobust.segmentation.data.layouts.cityscapes import cityscapes_classes
from tfrobust.segmentation.data.layouts.data_folders import DataFolders, some_of
from tfrobust.segmentation.data.layouts.folder_names import meaning_of, split_of
from tfrobust.segmentation.data.layouts.groups import Group, find_groups, one_folder_group
from tfrobust.segmentation.data.layouts.mask_choice import MaskChoice
from tfrobust.segmentation.data.layouts.pairing import pair_groups
from tfrobust.segmentation.data.layouts.tree import Folder, stem_of
from tfrobust.segmentation.data.layouts.unsupported import refuse_unsupported
from tfrobust.segmentation.data.pairs import DatasetFiles


def find(data_folders: DataFolders) -> DatasetFiles:
    """Returns the pairs, or the images alone where there are no masks."""
    top, choice = data_folders.root, MaskChoice(data_folders)
    groups = (
        _given(data_folders)
        if data_folders.named_images
        else find_groups(data_folders.images, data_folders.mask_suffix, choice)
    )
    if not any(group.masks for group in groups) or not any(group.images for group in groups):
        return _without_masks(data_folders, groups)
    groups = [part for group in groups for part in _apart_from_unlabelled_test(group)]
    passed_over = [group for group in groups if not _is_labelled_data(group, top)]
    groups = [_as_masks(group, top) for group in groups if _is_labelled_data(group, top)]
    lines = list(choice.lines)
    if passed_over:
        lines.append(f"Passed over, for want of masks: {_describe(passed_over, top)}")
    where = _describe([group for group in groups if group.masks and group.images], top)
    owned = many_masks.owners(data_folders, groups)
    if owned and (chosen := many_masks.choose_kind(owned)):
        groups = [
            dataclasses.replace(g, masks=[p for p in g.masks if p in chosen[0]]) for g in groups
        ]
        owned, lines = [], [chosen[1], *lines]
    dataset_files = (
        many_masks.merged(data_folders, groups, owned, where)
        if owned
        else _paired(data_folders, groups, where)
    )
    return dataclasses.replace(dataset_files, lines=(*dataset_files.lines, *lines))


def _paired(data_folders: DataFolders, groups: list[Group], where: str) -> DatasetFiles:
    channels: dict[str, tuple[str, ...]] = {}
    faults: list[Fault] = []
    for number, group in enumerate(groups):
        if data_folders.edition > 1 and nnunet.is_nnunet(group.image_folder):
            stems = {stem_of(os.path.basename(path)) for path in group.masks}
            if any(os.path.basename(nnunet.case_of(path)) in stems for path in group.images):
                cases, lacking = nnunet.by_case(group.images)
                gone = {os.path.basename(nnunet.case_of(str(each.path))) for each in lacking}
                masks = [p for p in group.masks if stem_of(os.path.basename(p)) not in gone]
                groups[number] = dataclasses.replace(group, images=list(cases), masks=masks)
                channels |= cases
                faults += lacking
    pairing = pair_groups(groups, data_folders.mask_suffix)
    if data_folders.mask_suffix and not pairing.pairs:  # It may be the end of a longer suffix.
        kept = [
            [p for p in g.masks if stem_of(p).endswith(data_folders.mask_suffix)] for g in groups
        ]
        if any(kept):
            narrowed = [dataclasses.replace(g, masks=m) for g, m in zip(groups, kept, strict=True)]
            pairing = pair_groups(narrowed, None)
    pairs = []
    for group, image, mask in pairing.pairs:
        split = split_of(relative(image, data_folders.images.path)) or split_of(
            relative(mask, group.mask_folder)
        )
        pair = data_folders.pair(image, mask, split=split or "train")
        pairs.append(
            dataclasses.replace(pair, channels=channels[image]) if image in channels else pair
        )
    rules = "; ".join(map(str, pairing.rules)) or "no rule pairs these names"
    if most := max(map(len, channels.values()), default=0):
        rules += f"; the files of {most + 1} channels are stacked"
    return DatasetFiles(
        root=data_folders.root,
        pairs=tuple(pairs),
        faults=(*faults, *pairing.faults),
        lines=(f"Layout: {where}", f"Pairing: {rules}"),
        classes=cityscapes_classes(pairs),
    )


def _given(data_folders: DataFolders) -> list[Group]:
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
    alone = [group for group in groups if _as_masks(group, top).masks]
    if 0 < len(alone) < len(groups):
        raise UsageError(
            f"Cannot tell which images go with {alone[0].image_folder}. "
            "Say so with --images DIR --masks DIR."
        )
    if len(groups) == 2 and not any(split_of(relative(g.images[0], top)) for g in groups):
        first, second = ({stem_of(os.path.basename(p)) for p in g.images} for g in groups)
        is_named = any(meaning_of(os.path.basename(g.image_folder)).role for g in groups)
        if len(first & second) * 2 > len(first | second) and not is_named:
            raise UsageError(
                f"{groups[0].image_folder} and {groups[1].image_folder} hold files of the same "
                "names. Say which is which with --images DIR --masks DIR."
            )
    line = f"Layout: {counted(len(files), 'image')}; no masks were found"
    return DatasetFiles(root=top, unlabelled=tuple(files), lines=(line,))


def _apart_from_unlabelled_test(group: Group) -> list[Group]:
    """Makes `images/test` a group of its own where there is no `masks/test`."""

    def in_test(paths: list[str], top: str) -> set[str]:
        return {path for path in paths if split_of(relative(path, top)) == "test"}

    test = in_test(group.images, group.image_folder)
    if not test or not group.masks or in_test(group.masks, group.mask_folder):
        return [group]
    stems = {stem_of(os.path.basename(path)) for path in group.masks}
    is_flat = not any(split_of(relative(path, group.mask_folder)) for path in group.masks)
    if is_flat and any(stem_of(os.path.basename(path)) in stems for path in test):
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


def _as_masks(group: Group, top: str) -> Group:
    """Turns round a folder of masks that stands alone, which was listed as images."""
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
