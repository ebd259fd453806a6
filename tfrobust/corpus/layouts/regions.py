"""Field-of-view masks, outside which pixels are ignored."""

from __future__ import annotations

import contextlib
import dataclasses
import os

from tfrobust.corpus.layouts.groups import Group
from tfrobust.corpus.layouts.pairing import pair_groups
from tfrobust.corpus.layouts.site import Site
from tfrobust.corpus.layouts.tree import Folder, read_tree
from tfrobust.corpus.options import PathLike
from tfrobust.corpus.pairs import Corpus
from tfrobust.faults import Fault, UsageError


def with_regions(corpus: Corpus, folders: list[Folder]) -> Corpus:
    """Gives each pair the region of its name, from the folder that lies nearest to its image."""
    if not folders or not corpus.pairs:
        return corpus
    beside = {os.path.dirname(folder.path): folder for folder in folders}
    served: dict[Folder, list[str]] = {folder: [] for folder in folders}
    for pair in corpus.pairs:
        place = pair.image
        while place not in beside and place != os.path.dirname(place):
            place = os.path.dirname(place)
        if place in beside or len(folders) == 1:
            served[beside.get(place, folders[0])].append(pair.image)
    groups = [
        Group(os.path.commonpath(list(map(os.path.dirname, images))), f.path, images, f.files())
        for f, images in served.items()
        if images
    ]
    regions = {image: region for _, image, region in pair_groups(groups, None).pairs}
    if not regions:
        raise UsageError(f"No file in {folders[0].path} has the name of an image. Check --regions.")
    message = "no one file of --regions has this image's name"
    lacking = [pair.image for pair in corpus.pairs if pair.image not in regions]
    return dataclasses.replace(
        corpus,
        pairs=tuple(
            dataclasses.replace(p, region=regions[p.image])
            for p in corpus.pairs
            if p.image in regions
        ),
        faults=(
            *corpus.faults,
            *(Fault(code="missing_mask", stage="pair", path=p, message=message) for p in lacking),
        ),
        lines=(
            *corpus.lines,
            f"Regions: pixels outside the masks in {folders[0].name}/ are ignored",
        ),
    )


def with_own_regions(
    corpus: Corpus, site: Site, given: PathLike, folders: list[Folder], main: Corpus
) -> Corpus:
    """Finds the regions of a split that lies apart: beside its images, or among `folders`."""
    beside = os.path.join(os.path.dirname(site.images.path), os.path.basename(given))
    with contextlib.suppress(UsageError):
        found = with_regions(corpus, [read_tree(beside)] if os.path.isdir(beside) else folders)
        owners = {pair.region: pair.image for pair in main.pairs}
        if all(owners.get(pair.region, pair.image) == pair.image for pair in found.pairs):
            return found
    line = "Regions: none were found for these images, so every pixel counts"
    return dataclasses.replace(corpus, lines=(*corpus.lines, line))
