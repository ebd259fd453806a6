"""From the folders that a user names to pairs, without decoding the images."""

from __future__ import annotations

import collections
import dataclasses
import os

from tfrobust.corpus.files import relative
from tfrobust.corpus.layouts import coco, folders, labelme, yolo
from tfrobust.corpus.layouts.class_files import find_class_lists
from tfrobust.corpus.layouts.groups import Undecided
from tfrobust.corpus.layouts.locations import existing, existing_folder, site_of, take_regions
from tfrobust.corpus.layouts.regions import with_own_regions, with_regions
from tfrobust.corpus.layouts.site import Layout, Site
from tfrobust.corpus.layouts.tree import read_tree, stem_of
from tfrobust.corpus.layouts.unsupported import refuse_unsupported
from tfrobust.corpus.layouts.vocabulary import Split, meaning_of
from tfrobust.corpus.options import EDITION, PathLike
from tfrobust.corpus.pairs import Corpus, Pair
from tfrobust.corpus.splits.lists import with_split_lists
from tfrobust.faults import UsageError

NO_LISTS = "none"
ANNOTATION_LAYOUTS: tuple[Layout, ...] = (labelme.find, coco.find, yolo.find)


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
    edition: int = EDITION,
) -> Corpus:
    """Finds the pairs below `root`, or in the folders that replace it.

    Raises:
        UsageError: The layout is unclear or not supported, or there are no images.
    """
    given: dict[Split, tuple[PathLike | None, PathLike | None]]
    given = {"val": (val_images, val_masks), "test": (test_images, test_masks)}
    for split, (its_images, its_masks) in given.items():
        if (its_images is None) != (its_masks is None):
            raise UsageError(f"Give --{split}-images and --{split}-masks together.")
    site = dataclasses.replace(
        site_of(root, images, masks), mask_suffix=mask_suffix, edition=edition
    )
    region_folders = [] if regions is None else take_regions(site, regions)
    corpus = _pairs_of(site)
    if _is_named_by_chance(corpus.pairs):
        pairs = tuple(dataclasses.replace(pair, split="train") for pair in corpus.pairs)
        corpus = dataclasses.replace(corpus, pairs=pairs)
    corpus = dataclasses.replace(corpus, class_lists=find_class_lists(corpus))
    if corpus.pairs and (splits is None or os.fspath(splits) != NO_LISTS):
        lists = None if splits is None else existing(splits, site.root)
        corpus = with_split_lists(corpus, site, lists)
    corpus = with_regions(corpus, region_folders)
    for split, (its_images, its_masks) in given.items():
        if its_images is not None:
            other = site_of(None, its_images, its_masks)
            other = dataclasses.replace(other, mask_suffix=mask_suffix, edition=edition)
            found = _pairs_of(other)
            if regions is not None:
                found = with_own_regions(found, other, regions, region_folders, corpus)
            corpus = _joined(corpus, found, split)
    pairs = tuple(sorted(corpus.pairs, key=lambda pair: (pair.name, pair.image)))
    return dataclasses.replace(corpus, pairs=pairs)


def list_images(path: PathLike) -> list[tuple[str, str]]:
    """Returns the relative stem and the absolute path of an image, or of each one in a folder.

    Where `a.jpg` lies beside `a.png`, their stems keep the extensions.
    """
    top = os.path.abspath(path)
    if os.path.lexists(top) and not os.path.isdir(top):
        return [(stem_of(os.path.basename(top)), top)]
    tree = read_tree(existing_folder(path, None))
    if not tree.has_images:
        refuse_unsupported(tree)
        raise UsageError(f"There are no images in {path}.")
    names = {file: relative(file, top).replace(os.sep, "/") for file in tree.files()}
    uses = collections.Counter(map(stem_of, names.values()))
    return [(n if uses[stem_of(n)] > 1 else stem_of(n), file) for file, n in names.items()]


def _pairs_of(site: Site) -> Corpus:
    """Mask files come first. Annotations are looked for where few or none pair up."""
    corpus, refusal = None, None
    try:
        corpus = folders.find(site)
    except Undecided:
        raise
    except UsageError as error:
        refusal = error
    if corpus is None or len(corpus.pairs) <= (len(corpus.faults) if site.edition > 1 else 0):
        corpus = next(filter(None, (find(site) for find in ANNOTATION_LAYOUTS)), corpus)
    elif not site.named_labels:
        files = site.labels.others_ending(".json")
        if named := [path for path in files if coco.NAMED_SO.search(os.path.basename(path))]:
            line = f"Chosen: the mask files. --masks {site.shown(named[0])} reads that instead"
            corpus = dataclasses.replace(corpus, lines=(*corpus.lines, line))
    if corpus is None:
        assert refusal is not None
        raise refusal
    unlisted = [each.fault for tree in site.trees for each in tree.walk() if each.fault]
    return dataclasses.replace(corpus, faults=(*unlisted, *corpus.faults))


def _joined(corpus: Corpus, other: Corpus, split: Split) -> Corpus:
    """Returns `corpus` with the pairs of `other` in place of its own in `split`."""
    added = [dataclasses.replace(p, name=f"{split}/{p.name}", split=split) for p in other.pairs]
    classes = corpus.classes
    if bool(classes and classes.are_drawn) != bool(other.classes and other.classes.are_drawn):
        raise UsageError(f"--{split}-masks must be labels of the same kind as the training labels.")
    if classes and other.classes:
        known = {entry.name for entry in classes.entries}
        more = (entry for entry in other.classes.entries if entry.name not in known)
        classes = dataclasses.replace(classes, entries=(*classes.entries, *more))
    taken = {pair.image for pair in added} if split == "test" else set()
    return dataclasses.replace(
        corpus,
        pairs=(*(p for p in corpus.pairs if p.split != split and p.image not in taken), *added),
        faults=(*corpus.faults, *other.faults),
        lines=(*corpus.lines, *(line.replace(":", f" ({split}):", 1) for line in other.lines)),
        classes=classes,
    )


def _is_named_by_chance(pairs: tuple[Pair, ...]) -> bool:
    """Returns whether all pairs lie in a folder such as `my_test`, which is then not a split."""
    if {pair.split for pair in pairs} not in ({"val"}, {"test"}) or pairs[0].record is not None:
        return False
    return all(each.rest for each in map(meaning_of, pairs[0].name.split("/")[:-1]) if each.split)
