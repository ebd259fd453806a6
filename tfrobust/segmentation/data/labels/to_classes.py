"""Reads one mask under a scheme. The audit and training both get their verdicts here."""

from __future__ import annotations

import dataclasses

import numpy as np

from tfrobust.faults import counted
from tfrobust.segmentation.data.errors import BadFileError, bad_annotation
from tfrobust.segmentation.data.labels.blending import nearer_second_pole
from tfrobust.segmentation.data.labels.class_list import Entry
from tfrobust.segmentation.data.labels.colours import distance, unpack
from tfrobust.segmentation.data.labels.masks import Mask, MaskSummary, all_ignored
from tfrobust.segmentation.data.labels.scheme import LabelScheme

LOSSY_TOLERANCE = 48


@dataclasses.dataclass(frozen=True)
class MaskClasses:
    """A mask's labels as classes.

    Attributes:
        indices: The class index of each label; when thresholded, of each of the two poles.
        class_pixels: The number of pixels of each class that is present.
        thresholded: Whether in-between values go to the nearer pole.
        warnings: The code and message of each warning.
    """

    indices: list[int]
    class_pixels: dict[int, int]
    thresholded: bool
    warnings: tuple[tuple[str, str], ...]


def read_summary(summary: MaskSummary, scheme: LabelScheme) -> MaskClasses:
    """Gives each label its class, or refuses the mask."""
    indices, pixels = exact_indices(summary, scheme), summary.pixels
    warnings = []
    unknown = sum(count for count, index in zip(pixels, indices, strict=True) if index is None)
    if unknown and summary.legend:
        name = summary.legend[summary.labels[indices.index(None)]]
        raise bad_annotation(f"the class {name!r} is none of the {scheme.num_classes} classes")
    if unknown and summary.is_speck(unknown):
        strays = _named_unknown(summary, indices, scheme)
        warnings.append(("stray_pixels", f"the mask holds {strays}, which are ignored"))
        indices = [scheme.ignore_index if index is None else index for index in indices]
    thresholded = not indices or None in indices
    if thresholded:
        poles = _pole_indices(summary, scheme)
        if poles is None or summary.blend is None:
            raise _refusal(summary, indices, scheme)
        indices, pixels = list(poles), summary.blend.pole_pixels
        cause = "lossy compression" if summary.lossy else "smoothed edges"
        message = f"{summary.blend.distinct:,} values from {cause} are thresholded to two"
        warnings.append(("lossy_mask", message))
    known = [index for index in indices if index is not None]
    class_pixels: dict[int, int] = {}
    for index, count in zip(known, pixels, strict=True):
        if index != scheme.ignore_index:
            class_pixels[index] = class_pixels.get(index, 0) + count
    if scheme.shared and not thresholded:
        for classes, count in zip(classes_of_labels(summary, scheme), pixels, strict=True):
            for index in classes[:-1]:
                class_pixels[index] = class_pixels.get(index, 0) + count
    if not class_pixels:
        raise all_ignored()
    if len(class_pixels) == 1 and is_background(next(iter(class_pixels)), scheme):
        warnings.append(("empty_mask", "the mask holds only background"))
    return MaskClasses(known, class_pixels, thresholded, tuple(warnings))


def class_indices(mask: Mask, scheme: LabelScheme) -> tuple[np.ndarray, MaskClasses]:
    """Returns the class index of every pixel. Blending is looked for only if a label is unknown."""
    summary = mask.summary(examine=False)
    try:
        reading = read_summary(summary, scheme)
    except BadFileError:
        summary = mask.summary()
        reading = read_summary(summary, scheme)
    table = np.array(reading.indices, scheme.dtype)
    if reading.thresholded and summary.blend is not None:
        table = table.take(nearer_second_pole(mask.labels, mask.colours(), summary.blend))
    return mask.relabel(table, scheme.ignore_index), reading


def is_blended(summary: MaskSummary) -> bool:
    """Returns whether a mask has too many thin labels for them to be classes."""
    blend = summary.blend
    if blend is None:
        return False
    if blend.photographic:
        return True
    thin = blend.distinct - len(blend.solid)
    if not summary.labels or (thin > 160 and (summary.kind != "grey" or summary.labels[-1] < 256)):
        return True
    is_a_count = summary.kind == "grey" and summary.labels[-1] <= blend.distinct
    return not is_a_count and thin >= max(6, len(blend.solid)) and len(blend.solid) >= 2


def exact_indices(summary: MaskSummary, scheme: LabelScheme) -> list[int | None]:
    """Returns the class index of each label as it stands, or `None` where it has none."""
    unknown = 1 if scheme.binary else None
    if summary.legend:
        names = (summary.legend[label] for label in summary.labels)
        return [scheme.index_of_name.get(name, unknown) for name in names]
    if summary.two_level and scheme.num_classes == 2 and not scheme.by_colour:
        return [int(label > 0) for label in summary.labels]
    labels = scheme.encoding.translate(summary, summary.labels)
    if base := scheme.id_base:
        labels = [n if n is None or n in scheme.ignored else n // base * base for n in labels]
    indices = [unknown if each is None else scheme.index_of.get(each, unknown) for each in labels]
    tag = summary.nodata
    if tag in summary.labels and tag not in scheme.despite_tag:
        indices[summary.labels.index(tag)] = scheme.ignore_index
    return indices


def classes_of_labels(summary: MaskSummary, scheme: LabelScheme) -> list[tuple[int, ...]]:
    """Returns all the classes that each label stands for, with its own class last."""
    shared, labels = dict(scheme.shared), scheme.encoding.translate(summary, summary.labels)
    own = [() if n in (None, scheme.ignore_index) else (n,) for n in exact_indices(summary, scheme)]
    return [shared.get(label, n) for label, n in zip(labels, own, strict=True)]  # type: ignore[arg-type, misc]


def _pole_indices(summary: MaskSummary, scheme: LabelScheme) -> list[int] | None:
    if summary.blend is None or not summary.blend.poles:
        return None
    poles = summary.blend.poles
    if summary.two_level and scheme.num_classes == 2:
        return [0, 1]
    if scheme.binary:
        dark = max(unpack(summary.colour_of(poles[0]))) <= LOSSY_TOLERANCE
        return [0, 1] if dark else None
    if summary.lossy:
        found = [_nearest_class(summary.colour_of(pole), scheme) for pole in poles]
    else:
        labels = scheme.encoding.translate(summary, poles)
        found = [None if label is None else scheme.index_of.get(label) for label in labels]
    low, high = found
    # Among many classes, a value between two of them may well be a third.
    if low is None or high is None or low == high or scheme.num_classes > 2:
        return None
    return [low, high]


def _nearest_class(colour: int, scheme: LabelScheme) -> int | None:
    gaps = [distance(colour, scheme.encoding.colour_of(label)) for label in scheme.labels]
    if gaps and min(gaps) <= LOSSY_TOLERANCE:
        return gaps.index(min(gaps))
    is_white = min(unpack(colour)) >= 255 - LOSSY_TOLERANCE
    return 1 if is_white and scheme.labels == (0, 1) else None


def _refusal(summary: MaskSummary, indices: list[int | None], scheme: LabelScheme) -> BadFileError:
    unknown = {each for each, index in zip(summary.labels, indices, strict=True) if index is None}
    blend = summary.blend
    if blend is not None:
        only_thin = len(unknown) > 1 and unknown.isdisjoint(blend.solid)
        if is_blended(summary) or (only_thin and len(blend.solid) > 1):
            cause = "lossy compression such as JPEG" if summary.lossy else "smoothing or resizing"
            message = f"{cause} has blended the classes into {blend.distinct:,} values"
            return BadFileError("blended_mask", message, "check")
    classes = scheme if scheme.labels else "classes"
    message = f"the mask holds {_named_unknown(summary, indices, scheme)}, outside the {classes}"
    return BadFileError("label_out_of_range", message, "check")


def _named_unknown(summary: MaskSummary, indices: list[int | None], scheme: LabelScheme) -> str:
    rows = zip(summary.pixels, summary.labels, indices, strict=True)
    unknown = sorted(((n, label) for n, label, index in rows if index is None), reverse=True)

    def name(label: int) -> str:
        colour = summary.colour_of(label)
        by_index = summary.kind == "palette" and scheme.palette[label : label + 1] == (colour,)
        if summary.kind == "grey" or by_index or (summary.kind == "palette" and scheme.by_index):
            return f"value {label}"
        value = None if scheme.by_colour else scheme.encoding.label_of(colour)
        return f"colour {list(unpack(colour))}" if value is None else f"value {value}"

    found = [f"{name(label)} ({counted(count, 'pixel')})" for count, label in unknown[:3]]
    more = f" and {len(unknown) - 3:,} more" if len(unknown) > 3 else ""
    return ", ".join(found) + more


def is_background(index: int, scheme: LabelScheme) -> bool:
    """Returns whether a class is the background, by its label or its name."""
    return scheme.labels[index] == 0 or Entry(scheme.names[index]).is_background
