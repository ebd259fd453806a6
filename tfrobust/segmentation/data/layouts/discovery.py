"""From the folders that a user names to pairs, without decoding the images."""

from __future__ import annotations

import collections
import dataclasses
import os

from tfrobust.faults import UsageError
from tfrobust.segmentation.data.files import relative
from tfrobust.segmentation.data.formats.registry import is_volume
from tfrobust.segmentation.data.layouts import (
    case_folders,
    coco,
    folders,
    labelme,
    run_lengths,
    vectors,
    yolo,
)
from tfrobust.segmentation.data.layouts.class_files import find_class_lists
from tfrobust.segmentation.data.layouts.data_folders import DataFolders, Layout
from tfrobust.segmentation.data.layouts.folder_names import Split, meaning_of
from tfrobust.segmentation.data.layouts.groups import AmbiguousLayoutError
from tfrobust.segmentation.data.layouts.locations import (
    data_folders_of,
    existing,
    existing_folder,
    take_regions,
)
from tfrobust.segmentation.data.layouts.regions import with_own_regions, with_regions
from tfrobust.segmentation.data.layouts.series import join_series
from tfrobust.segmentation.data.layouts.tree import read_tree, stem_of
from tfrobust.segmentation.data.layouts.unsupported import refuse_unsupported
from tfrobust.segmentation.data.options import PathLike
from tfrobust.segmentation.data.pairs import DatasetFiles, Pair
from tfrobust.segmentation.data.splits.lists import with_split_lists

NO_LISTS = "none"
ANNOTATION_LAYOUTS: tuple[Layout, ...] = (
    vectors.find,
    labelme.find,
    coco.find,
    yolo.find,
    run_lengths.find,
)


def discover(
    root: PathLike | None = None,
    *,
    images: PathLike | None = None,
    masks: PathLike | None = None,
    val_images: PathLike | None = None,
    val_masks: PathLike | None = None,
    test_images: PathLike | None = None,
    test_masks: PathLike | None = None,
    mask_suffix: str | None = None,
    splits: PathLike | None = None,
    regions: PathLike | None = None,
    label_field: str | None = None,
) -> DatasetFiles:
    """Finds the pairs below `root`, or in the folders that replace it.

    Raises:
        UsageError: The layout is unclear or not supported, or there are no images.
    """
    given: dict[Split, tuple[PathLike | None, PathLike | None]]
    given = {"val": (val_images, val_masks), "test": (test_images, test_masks)}
    for split, (its_images, its_masks) in given.items():
        if (its_images is None) != (its_masks is None):
            raise UsageError(f"Give --{split}-images and --{split}-masks together.")
    data_folders = dataclasses.replace(
        data_folders_of(root, images, masks), mask_suffix=mask_suffix, label_field=label_field
    )
    region_folders = [] if regions is None else take_regions(data_folders, regions)
    dataset_files = _pairs_of(data_folders)
    if _is_named_by_chance(dataset_files.pairs):
        pairs = tuple(dataclasses.replace(pair, split="train") for pair in dataset_files.pairs)
        dataset_files = dataclasses.replace(dataset_files, pairs=pairs)
    dataset_files = dataclasses.replace(dataset_files, class_lists=find_class_lists(dataset_files))
    if dataset_files.pairs and (splits is None or os.fspath(splits) != NO_LISTS):
        lists = None if splits is None else existing(splits, data_folders.root)
        dataset_files = with_split_lists(dataset_files, data_folders, lists)
    dataset_files = with_regions(dataset_files, region_folders)
    for split, (its_images, its_masks) in given.items():
        if its_images is not None:
            other = data_folders_of(None, its_images, its_masks)
            other = dataclasses.replace(other, mask_suffix=mask_suffix, label_field=label_field)
            found = _pairs_of(other)
            if regions is not None:
                found = with_own_regions(found, other, regions, region_folders, dataset_files)
            dataset_files = _joined(dataset_files, found, split)
    pairs = tuple(sorted(dataset_files.pairs, key=lambda pair: (pair.name, pair.image)))
    return dataclasses.replace(dataset_files, pairs=pairs)


def list_images(path: PathLike, *, as_volumes: bool = False) -> list[tuple[str, str]]:
    """Returns the relative stem and the absolute path of an image, or of each one in a folder.

    Where `a.jpg` lies beside `a.png`, their stems keep the extensions. With `as_volumes`, a
    folder of DICOM slices is one image.
    """
    top = os.path.abspath(path)
    if os.path.lexists(top) and not os.path.isdir(top):
        return [(stem_of(os.path.basename(top)), top)]
    tree = read_tree(existing_folder(path, None))
    if not tree.has_images:
        refuse_unsupported(tree)
        raise UsageError(f"There are no images in {path}.")
    if as_volumes and join_series(tree):
        return [(os.path.basename(top), top)]
    names = {file: relative(file, top).replace(os.sep, "/") for file in tree.files()}
    uses = collections.Counter(map(stem_of, names.values()))
    return [(n if uses[stem_of(n)] > 1 else stem_of(n), file) for file, n in names.items()]


def _pairs_of(data_folders: DataFolders) -> DatasetFiles:
    """Mask files come first. Annotations are looked for where few or none pair up."""
    dataset_files, bad_file = None, None
    if any(map(is_volume, data_folders.labels.files())):
        join_series(data_folders.images)
    try:
        dataset_files = case_folders.find(data_folders) or folders.find(data_folders)
    except AmbiguousLayoutError:
        raise
    except UsageError as error:
        bad_file = error
    if dataset_files is None or len(dataset_files.pairs) <= len(dataset_files.faults):
        dataset_files = next(
            filter(None, (find(data_folders) for find in ANNOTATION_LAYOUTS)), dataset_files
        )
    elif not data_folders.named_labels:
        files = data_folders.labels.others_ending(".json")
        if named := [path for path in files if coco.NAMED_SO.search(os.path.basename(path))]:
            line = (
                f"Chosen: the mask files. --masks {data_folders.shown(named[0])} reads that instead"
            )
            dataset_files = dataclasses.replace(dataset_files, lines=(*dataset_files.lines, line))
    if dataset_files is None:
        assert bad_file is not None
        raise bad_file
    unlisted = [each.fault for tree in data_folders.trees for each in tree.walk() if each.fault]
    return dataclasses.replace(dataset_files, faults=(*unlisted, *dataset_files.faults))


def _joined(dataset_files: DatasetFiles, other: DatasetFiles, split: Split) -> DatasetFiles:
    """Returns `dataset_files` with the pairs of `other` in place of its own in `split`."""
    added = [dataclasses.replace(p, name=f"{split}/{p.name}", split=split) for p in other.pairs]
    classes = dataset_files.classes
    if bool(classes and classes.are_drawn) != bool(other.classes and other.classes.are_drawn):
        raise UsageError(f"--{split}-masks must be labels of the same kind as the training labels.")
    if classes and other.classes:
        known = {entry.name for entry in classes.entries}
        more = (entry for entry in other.classes.entries if entry.name not in known)
        classes = dataclasses.replace(classes, entries=(*classes.entries, *more))
    taken = {pair.image for pair in added} if split == "test" else set()
    return dataclasses.replace(
        dataset_files,
        pairs=(
            *(p for p in dataset_files.pairs if p.split != split and p.image not in taken),
            *added,
        ),
        faults=(*dataset_files.faults, *other.faults),
        lines=(
            *dataset_files.lines,
            *(line.replace(":", f" ({split}):", 1) for line in other.lines),
        ),
        classes=classes,
    )


def _is_named_by_chance(pairs: tuple[Pair, ...]) -> bool:
    """Returns whether all pairs lie in a folder such as `my_test`, which is then not a split."""
    if {pair.split for pair in pairs} not in ({"val"}, {"test"}) or pairs[0].record is not None:
        return False
    return all(each.rest for each in map(meaning_of, pairs[0].name.split("/")[:-1]) if each.split)
