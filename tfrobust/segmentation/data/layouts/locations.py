"""What the paths and names that a user gives point to."""

from __future__ import annotations

import contextlib
import os

from tfrobust.faults import UsageError
from tfrobust.segmentation.data.layouts import vectors
from tfrobust.segmentation.data.layouts.data_folders import DataFolders
from tfrobust.segmentation.data.layouts.folder_names import meaning_of, normal
from tfrobust.segmentation.data.layouts.groups import images_beside
from tfrobust.segmentation.data.layouts.tree import Folder, read_tree
from tfrobust.segmentation.data.options import PathLike


def data_folders_of(
    root: PathLike | None, images: PathLike | None, masks: PathLike | None
) -> DataFolders:
    """Lists the folders. `masks` may be a folder, an annotation file, or a name in each split."""
    if root is None and images is None and masks is None:
        raise UsageError("No data was given. Name a folder, or pass --images DIR --masks DIR.")
    top = None if root is None else existing_folder(root, None)
    if top is not None and images is None and masks is not None and _is_bare_name(masks, top):
        tree, name = read_tree(top), normal(os.fspath(masks).rstrip(os.sep))
        if not any(normal(each.name) == name for each in tree.walk()):
            raise UsageError(f"There is no folder {name} in {top}. Check --masks.")
        _keep_only(tree, name)
        return DataFolders(root=top, images=tree, labels=tree, mask_name=name)
    labels = None if masks is None else _labels_at(existing(masks, top))
    if images is None and labels is not None:
        images = _images_for(labels, top)
    tree = read_tree(top or "" if images is None else existing_folder(images, top))
    if labels is None or (
        os.path.samefile(labels.path, tree.path) and not os.path.isfile(existing(masks or "", top))
    ):
        labels = tree
    return DataFolders(
        root=top or os.path.commonpath([tree.path, labels.path]),
        images=tree,
        labels=labels,
        named_images=images is not None,
        named_labels=masks is not None,
    )


def _is_bare_name(masks: PathLike, top: str) -> bool:
    """Returns whether `--masks` is a name to look up, and not a path with images beside it."""
    if os.sep in os.fspath(masks).rstrip(os.sep):
        return False
    with contextlib.suppress(UsageError):
        path = existing(masks, top)
        return os.path.isdir(path) and read_tree(path).has_images and not images_beside(path)
    return True


def _keep_only(folder: Folder, name: str, among_masks: bool = False) -> None:
    """Where the folder of that name lies inside one of masks, forgets its siblings."""
    if among_masks and any(normal(child.name) == name for child in folder.children):
        folder.children = [child for child in folder.children if normal(child.name) == name]
    for child in folder.children:
        _keep_only(child, name, among_masks or meaning_of(child.name).role == "mask")


def _labels_at(path: str) -> Folder:
    folder, name = os.path.split(path)
    return read_tree(path) if os.path.isdir(path) else Folder(folder, others=[name])


def _images_for(labels: Folder, top: str | None) -> str:
    """Masks have their images beside them. Annotations name theirs, anywhere in the data set."""
    if not labels.others_ending(".json", ".csv", *vectors.EXTENSIONS):
        return images_beside(labels.path)
    if labels.has_images:
        with contextlib.suppress(UsageError):
            return images_beside(labels.path)
    is_apart = meaning_of(labels.name).role == "mask"
    return top or (os.path.dirname(labels.path) if is_apart else labels.path)


def take_regions(data_folders: DataFolders, regions: PathLike) -> list[Folder]:
    """Returns the folders of `--regions`, which the layouts then do not see."""
    name = normal(os.fspath(regions).rstrip(os.sep))
    taken = []
    for folder in (each for tree in data_folders.trees for each in tree.walk()):
        paths = (os.path.abspath(name), os.path.join(data_folders.root, name))
        found = [c for c in folder.children if normal(c.name) == name or c.path in paths]
        folder.children = [child for child in folder.children if child not in found]
        taken += found
    return taken or [read_tree(existing_folder(regions, data_folders.root))]


def existing(path: PathLike, root: PathLike | None) -> str:
    """Returns an absolute path, which may have been given as seen from `root`."""
    if root is not None and not os.path.exists(path) and os.path.exists(os.path.join(root, path)):
        path = os.path.join(root, path)
    if not os.path.exists(path):
        raise UsageError(f"{os.fspath(path)} does not exist. Check the path.")
    return os.path.abspath(path)


def existing_folder(path: PathLike, root: PathLike | None) -> str:
    """Does what `existing` does, and refuses a file."""
    if not os.path.isdir(found := existing(path, root)):
        raise UsageError(f"{os.fspath(path)} is not a folder. Name the folder that holds the data.")
    return found
