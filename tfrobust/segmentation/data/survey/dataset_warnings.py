"""The findings that no one pair shows, but only the data set as a whole."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Iterator

from tfrobust.faults import Fault, counted
from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.formats.registry import is_volume
from tfrobust.segmentation.data.images.resizing import is_scaled
from tfrobust.segmentation.data.labels.scheme import LabelScheme
from tfrobust.segmentation.data.reader import as_warnings, fault_of
from tfrobust.segmentation.data.survey.pair_scan import PairReport
from tfrobust.segmentation.data.survey.task_hints import hidden_share

_LEAST_SCALING = 0.05  # Masks that are a few pixels off were cropped, not scaled.


def warning(code: str, example: str, message: str) -> Fault:
    """Returns the one warning that stands for many files, of which it names the first."""
    return Fault(code=code, severity="warning", stage="check", path=example, message=message)


def mask_scale(verdicts: list[PairReport]) -> tuple[float | None, list[Fault]]:
    """Returns how many times larger the images are, if most masks are at one other scale."""
    sizes = {
        each.pair: (each.found.size, (each.found.image.height, each.found.image.width))
        for each in verdicts
        if each.found.image and each.found.mask
    }
    ratios = [max(image) / max(mask) for mask, image in sizes.values() if mask != image]
    if len(ratios) * 2 <= len(sizes) or abs(statistics.median_low(ratios) - 1) < _LEAST_SCALING:
        return None, []
    scale = statistics.median_low(ratios)
    fitting = [pair for pair, (mask, image) in sizes.items() if is_scaled(mask, image, scale)]
    if len(fitting) * 2 <= len(sizes) or (
        fitting[0].annotation and not fitting[0].annotation.files
    ):
        return None, []
    message = f"most masks are {1 / scale:.3g} times the size of their images"
    return scale, [warning("mask_scale", fitting[0].mask, f"{message}, and are resized to fit")]


def class_overlap(verdicts: list[PairReport], scheme: LabelScheme) -> Iterator[Fault]:
    """Gives the share of the labelled pixels that the masks of several classes claim.

    Outlines overlap as a matter of course, so only mask files and bands are warned of.
    """
    of_files = (v for v in verdicts if v.pair.annotation is None or v.pair.annotation.files)
    if scheme.task != "multilabel" and (overlapping := [v for v in of_files if v.found.hidden]):
        message = (
            f"classes overlap in {counted(len(overlapping), 'image')}, on "
            f"{hidden_share(verdicts) * 100:.3g}% of the labelled pixels; the smaller region wins"
        )
        yield warning("class_overlap", overlapping[0].pair.mask, message)


def judge_places(volumes: list[PairReport]) -> list[Fault]:
    """Gives an error to each mask that lies apart from its volume, and returns the warnings.

    Where most do, their tool has not kept the place, and they are paired voxel by voxel.
    """
    matches = [(each, each.found.volume) for each in volumes if each.found.volume]
    apart = [(each, match.offset) for each, match in matches if match.offset]
    warnings, voxelwise = [], "they are paired voxel by voxel"
    if len(apart) * 2 > len(matches):
        message = f"the headers of most masks put them apart from their volumes; {voxelwise}"
        warnings.append(warning("axes_mismatch", apart[0][0].pair.mask, message))
        apart = []
    for each, offset in apart:
        message = f"the mask lies {offset:,.0f} voxels from its volume in the scanner"
        bad_file = BadFileError("misaligned", message, "check")
        each.found.faults += (fault_of(each.pair, each.pair.mask, bad_file),)
    for each, match in matches:
        if match.mask_axes:
            note = f"the volume's axes point {match.image.axes}, and its mask's {match.mask_axes}"
            warnings += as_warnings(
                each.pair, each.pair.image, [("axes_mismatch", f"{note}; {voxelwise}")]
            )
    return warnings


def empty_volumes(verdicts: list[PairReport], scheme: LabelScheme) -> Iterator[Fault]:
    """Warns of a volume whose every slice is background. Some such slices are usual."""
    classes: dict[str, set[int]] = collections.defaultdict(set)
    for each in verdicts:
        if each.usable and is_volume(each.pair.image):
            classes[each.pair.mask].update(each.class_pixels)
    for mask, found in classes.items():
        if found == {0} and scheme.labels[0] == 0:
            yield warning("empty_mask", mask, "the whole volume holds only background")


def warn_of_rare_labels(verdicts: list[PairReport], scheme: LabelScheme) -> None:
    """Adds a warning to each mask that holds a class which very few others do."""
    holders = collections.Counter(index for each in verdicts for index in each.class_pixels)
    most = min(max(2, len(verdicts) / 100), len(verdicts) / 8, 20)
    rare = {index for index, count in holders.items() if count <= most}
    for each in verdicts if rare and scheme.num_classes > 2 else ():
        notes = [
            f"{scheme.sources[index]} ({counted(each.class_pixels[index], 'pixel')}) is in "
            f"{holders[index]} of {len(verdicts):,} masks"
            for index in sorted(rare & each.class_pixels.keys())
        ]
        if notes:
            note = ("rare_label", "the label " + "; ".join(notes))
            each.found.faults += tuple(as_warnings(each.pair, each.pair.mask, [note]))
