"""From the folders that a user names to pairs, without decoding anything."""

from __future__ import annotations

import collections
import dataclasses
import os

from tfrobust.corpus.labels.class_list import FILE_NAMES
from tfrobust.corpus.layouts.groups import Group, find_groups, images_beside, one_folder_group
from tfrobust.corpus.layouts.pairing import pair_groups
from tfrobust.corpus.layouts.tree import Folder, read_tree, stem_of
from tfrobust.corpus.layouts.unsupported import refuse_unsupported
from tfrobust.corpus.layouts.vocabulary import Split, meaning_of, normal
from tfrobust.corpus.options import PathLike
from tfrobust.corpus.pairs import Corpus, Pair
from tfrobust.faults import Fault, UsageError, counted


def discover(
    root: PathLike | None = None,
    *,
    images: PathLike | None = None,
    masks: PathLike | None = None,
    val_images: PathLike | None = None,
    val_masks: PathLike | None = None,
    mask_suffix: str | None = None,
) -> Corpus:
    """Finds the pairs below `root`, or in the folders that replace it.

    Raises:
        UsageError: The layout is unclear or not supported, or there are no images.
    """
    if (val_images is None) != (val_masks is None):
        raise UsageError("Give --val-images and --val-masks together.")
    if images is None and masks is not None:
        images = images_beside(_folder(masks, root))
    if images is not None:
        trees, groups = _given_folders(images, masks, root, mask_suffix)
        top = os.path.commonpath([tree.path for tree in trees])
        top = top if root is None else _folder(root, None)
    elif root is not None:
        top = _folder(root, None)
        trees = [read_tree(top)]
        groups = find_groups(trees[0], mask_suffix)
    else:
        raise UsageError("No data was given. Name a folder, or pass --images DIR --masks DIR.")
    if val_images is not None:
        val_trees, val_groups = _given_folders(val_images, val_masks, None, mask_suffix)
        trees += val_trees
        groups += [dataclasses.replace(group, split="val") for group in val_groups]
    faults = [each.fault for tree in trees for each in tree.walk() if each.fault]
    if not any(group.masks for group in groups) or not any(group.images for group in groups):
        return _without_masks(top, trees, groups, faults, masks_given=masks is not None)

    groups = [part for group in groups for part in _apart_from_unlabelled_test(group)]
    passed_over = [group for group in groups if not _is_labelled_data(group, top)]
    groups = [group for group in groups if _is_labelled_data(group, top)]
    pairing = pair_groups([_as_masks(group, top) for group in groups], mask_suffix)
    pairs = []
    for group, image, mask in pairing.pairs:
        relative = _relative(image, top if images is None else group.image_folder)
        split = group.split or _split_of(relative) or _split_of(_relative(mask, group.mask_folder))
        if val_images is not None and group.split is None and split == "val":
            continue
        if group.split is not None:
            relative = os.path.join("val", _relative(image, group.image_folder))
        name = normal(stem_of(relative)).replace(os.sep, "/")
        pairs.append(Pair(name, image, mask, split or "train"))
    if _is_named_by_chance(pairs):
        pairs = [dataclasses.replace(pair, split="train") for pair in pairs]
    rules = "; ".join(map(str, pairing.rules)) or "no rule pairs these names"
    lines = [f"Layout: {_describe([g for g in groups if g.masks], top)}", f"Pairing: {rules}"]
    if passed_over:
        lines.append(f"Passed over, for want of masks: {_describe(passed_over, top)}")
    return Corpus(
        root=top,
        pairs=tuple(sorted(pairs, key=lambda pair: (pair.name, pair.image))),
        faults=(*faults, *pairing.faults),
        class_list=_find_class_list(top, groups),
        lines=tuple(lines),
    )


def list_images(path: PathLike) -> list[tuple[str, str]]:
    """Returns the relative stem and the absolute path of an image, or of each one in a folder.

    Where `a.jpg` lies beside `a.png`, their stems keep the extensions.
    """
    top = os.path.abspath(path)
    if os.path.lexists(top) and not os.path.isdir(top):
        return [(stem_of(os.path.basename(top)), top)]
    tree = read_tree(_folder(path, None))
    if not tree.has_images:
        refuse_unsupported(tree)
        raise UsageError(f"There are no images in {path}.")
    names = {file: _relative(file, top).replace(os.sep, "/") for file in tree.files()}
    uses = collections.Counter(map(stem_of, names.values()))
    return [(n if uses[stem_of(n)] > 1 else stem_of(n), file) for file, n in names.items()]


def _folder(path: PathLike, root: PathLike | None) -> str:
    if root is not None and not os.path.exists(path) and os.path.isdir(os.path.join(root, path)):
        path = os.path.join(root, path)
    if not os.path.isdir(path):
        problem = "is not a folder" if os.path.exists(path) else "does not exist"
        raise UsageError(f"{os.fspath(path)} {problem}. Name the folder that holds the data.")
    return os.path.abspath(path)


def _given_folders(
    images: PathLike, masks: PathLike | None, root: PathLike | None, mask_suffix: str | None
) -> tuple[list[Folder], list[Group]]:
    image_tree = read_tree(_folder(images, root))
    if masks is None or os.path.samefile(image_tree.path, _folder(masks, root)):
        folders = [folder for folder in image_tree.walk() if folder.images]
        groups = [one_folder_group(folder, mask_suffix) for folder in folders]
        top = image_tree.path
        return [image_tree], [Group(top, top, group.images, group.masks) for group in groups]
    mask_tree = read_tree(_folder(masks, root))

    def files(tree: Folder, other: Folder) -> list[str]:
        inner = os.path.join(other.path, "")
        nested = inner.startswith(os.path.join(tree.path, ""))
        return [path for path in tree.files() if not (nested and path.startswith(inner))]

    found = files(image_tree, mask_tree), files(mask_tree, image_tree)
    return [image_tree, mask_tree], [Group(image_tree.path, mask_tree.path, *found)]


def _without_masks(
    top: str, trees: list[Folder], groups: list[Group], faults: list[Fault], *, masks_given: bool
) -> Corpus:
    refuse_unsupported(*trees)
    files = [path for group in groups for path in group.images]
    if not files:
        reason = f" ({faults[0].message})" if faults else ""
        raise UsageError(f"There are no images in {trees[0].path}{reason}. Check the path.")
    if masks_given:
        raise UsageError("There are no masks in the --masks folder. Check it, or --mask-suffix.")
    alone = [group for group in groups if _as_masks(group, top).masks]
    if 0 < len(alone) < len(groups):
        raise UsageError(
            f"Cannot tell which images go with {alone[0].image_folder}. "
            "Say so with --images DIR --masks DIR."
        )
    if len(groups) == 2 and not any(_split_of(_relative(g.images[0], top)) for g in groups):
        first, second = ({stem_of(os.path.basename(p)) for p in g.images} for g in groups)
        is_named = any(meaning_of(os.path.basename(g.image_folder)).role for g in groups)
        if len(first & second) * 2 > len(first | second) and not is_named:
            raise UsageError(
                f"{groups[0].image_folder} and {groups[1].image_folder} hold files of the same "
                "names. Say which is which with --images DIR --masks DIR."
            )
    line = f"Layout: {counted(len(files), 'image')}; no masks were found"
    return Corpus(root=top, unlabelled=tuple(files), faults=tuple(faults), lines=(line,))


def _apart_from_unlabelled_test(group: Group) -> list[Group]:
    """Makes `images/test` a group of its own where there is no `masks/test`."""

    def in_test(paths: list[str], top: str) -> set[str]:
        return {path for path in paths if _split_of(_relative(path, top)) == "test"}

    test = in_test(group.images, group.image_folder)
    if not test or not group.masks or in_test(group.masks, group.mask_folder):
        return [group]
    stems = {stem_of(os.path.basename(path)) for path in group.masks}
    is_flat = not any(_split_of(_relative(path, group.mask_folder)) for path in group.masks)
    if is_flat and any(stem_of(os.path.basename(path)) in stems for path in test):
        return [group]
    folder = os.path.commonpath([os.path.dirname(path) for path in test])
    rest = [path for path in group.images if path not in test]
    return [dataclasses.replace(group, images=rest), Group(folder, folder, sorted(test), [])]


def _is_labelled_data(group: Group, top: str) -> bool:
    """Returns whether a group belongs to the labelled data, unlike a test set or a figure."""
    if group.masks or group.split:
        return True
    relative = _relative(group.images[0], top)
    split = _split_of(relative)
    has_role = any(meaning_of(part).role for part in relative.split(os.sep)[:-1])
    return split != "test" and (split is not None or has_role)


def _as_masks(group: Group, top: str) -> Group:
    """Turns round a folder of masks that stands alone, which was listed as images."""
    roles = [meaning_of(part).role for part in _relative(group.image_folder, top).split(os.sep)]
    if not group.masks and [role for role in roles if role][-1:] == ["mask"]:
        return dataclasses.replace(group, images=[], masks=group.images)
    return group


def _relative(path: str, top: str) -> str:
    inside = os.path.join(top, "")
    return path[len(inside) :] if path.startswith(inside) else os.path.relpath(path, top)


def _split_of(relative: str) -> Split | None:
    """Returns the split that the deepest folder with one names, a bare name before any other."""
    meanings = [meaning_of(part) for part in reversed(relative.split(os.sep)[:-1])]
    named = sorted((each for each in meanings if each.split), key=lambda each: bool(each.rest))
    return named[0].split if named else None


def _is_named_by_chance(pairs: list[Pair]) -> bool:
    """Returns whether all pairs lie in a folder such as `my_test`, which is then not a split."""
    if {pair.split for pair in pairs} not in ({"val"}, {"test"}):
        return False
    return all(each.rest for each in map(meaning_of, pairs[0].name.split("/")[:-1]) if each.split)


def _describe(groups: list[Group], top: str) -> str:
    def one(group: Group) -> str:
        images, masks = _relative(group.image_folder, top), _relative(group.mask_folder, top)
        if not group.masks:
            return f"{images}/ ({counted(len(group.images), 'image')})"
        return f"images and masks in {images}/" if images == masks else f"{images}/ with {masks}/"

    parts = list(dict.fromkeys(map(one, groups)))
    return ", ".join(parts[:3]) + (f" and {len(parts) - 3:,} more" if len(parts) > 3 else "")


def _find_class_list(top: str, groups: list[Group]) -> str | None:
    """Looks at the root, and in the folders that merely wrap the data set."""
    folders = [each for group in groups for each in (group.image_folder, group.mask_folder)]
    inner = os.path.commonpath(folders)
    places = [top]
    while inner.startswith(os.path.join(top, "")):
        places.append(inner)
        inner = os.path.dirname(inner)
    for place in filter(lambda each: os.access(each, os.R_OK), places):
        present = {name.lower(): name for name in os.listdir(place)}
        for name in FILE_NAMES:
            if name in present:
                return os.path.join(place, present[name])
    return None
