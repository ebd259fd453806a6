"""Spoils some masks of a data set, in the ways that real ones go wrong."""

from __future__ import annotations

import cv2
import numpy as np

# The score's constants were chosen on the first two groups, and never on the third.
KINDS = {
    "gross": ("another's mask", "flip", "shift", "swap", "erased"),
    "subtle": ("one relabelled", "grown", "boxed", "unfinished", "zoomed"),
    "untuned": ("shrunk", "stray stroke", "rotated", "coarse", "merged"),
}
_LEAST_SHARE = 0.005  # A class is swapped or erased only where it covers this much of the mask.


def plant(
    masks: list[np.ndarray],
    classes: list[int],
    count: int,
    seed: int,
    kinds: tuple[str, ...] = KINDS["gross"],
) -> dict[int, tuple[str, np.ndarray]]:
    """Returns the kind of fault and the spoiled mask for `count` positions, each kind in turn."""
    random = np.random.default_rng(seed)
    totals = {label: sum(int((mask == label).sum()) for mask in masks) for label in classes}
    small = [label for label in classes if totals[label] * len(classes) < sum(totals.values())]
    planted: dict[int, tuple[str, np.ndarray]] = {}
    for position in random.permutation(len(masks)).tolist():
        mask, kind = masks[position], kinds[len(planted) % len(kinds)]
        present = [label for label in classes if (mask == label).mean() >= _LEAST_SHARE]
        erasable = [label for label in present if label in small]
        if kind == "another's mask":
            spoiled = masks[random.integers(len(masks))]
        elif kind == "flip":
            spoiled = mask[:, ::-1]
        elif kind == "shift":
            spoiled = _shifted(mask, random.uniform(0.04, 0.1), random.uniform(0, 2 * np.pi))
        elif kind == "swap" and len(present) > 1:
            one, other = random.choice(present, 2, replace=False)
            spoiled = np.where(mask == one, other, np.where(mask == other, one, mask))
        elif kind == "erased" and erasable:
            spoiled = _erased(mask, mask == random.choice(erasable), np.isin(mask, classes))
        elif kind in ("one relabelled", "grown", "boxed") and erasable:
            label = random.choice(erasable)
            region = _REGIONS[kind](mask == label)
            others = [each for each in classes if each != label]
            spoiled = np.where(
                region, random.choice(others) if kind == "one relabelled" else label, mask
            )
        elif kind == "unfinished":
            spoiled, (height, width) = mask.copy(), np.floor_divide(mask.shape, 3)
            top, left = random.integers(2 * height), random.integers(2 * width)
            spoiled[top : top + height, left : left + width] = max(totals, key=totals.__getitem__)
        elif kind == "zoomed":
            spoiled = mask[np.ix_(*((np.arange(side) * 0.9).astype(int) for side in mask.shape))]
        elif kind == "shrunk" and erasable:
            area = mask == random.choice(erasable)
            spoiled = _erased(mask, area & _grown(~area), np.isin(mask, classes))
        elif kind == "stray stroke":
            start = random.uniform(0.15, 0.85, 2) * mask.shape[::-1]
            ends = start, start + random.choice([-0.12, 0.12], 2) * mask.shape[1]
            line = [each.astype(int).tolist() for each in ends]
            others = [each for each in classes if each != mask[line[0][1], line[0][0]]]
            spoiled = cv2.line(mask.copy(), *line, int(random.choice(others)), mask.shape[1] // 25)
        elif kind == "rotated":
            turn = cv2.getRotationMatrix2D(
                np.divide(mask.shape[::-1], 2), random.choice([-5, 5]), 1
            )
            how = {"flags": cv2.INTER_NEAREST, "borderMode": cv2.BORDER_REPLICATE}
            spoiled = cv2.warpAffine(mask, turn, mask.shape[::-1], **how)
        elif kind == "coarse":
            cell = mask.shape[1] // 20
            spoiled = mask[np.ix_(*(np.arange(side) // cell * cell for side in mask.shape))]
        elif kind == "merged" and len(present) > 1:
            area = mask == random.choice(present)
            around = mask[_grown(area) & ~area & np.isin(mask, classes)]
            spoiled = np.where(area, np.bincount(around).argmax(), mask) if around.size else mask
        else:
            continue
        if (spoiled != mask).any():
            planted[position] = kind, spoiled.astype(mask.dtype)
        if len(planted) == count:
            break
    return planted


def _largest(area: np.ndarray) -> np.ndarray:
    numbers = cv2.connectedComponents(area.astype(np.uint8))[1]
    return numbers == 1 + np.bincount(numbers[area])[1:].argmax()


def _grown(area: np.ndarray) -> np.ndarray:
    return cv2.dilate(area.astype(np.uint8), np.ones((1 + area.shape[1] // 20,) * 2, np.uint8)) > 0


def _box(area: np.ndarray) -> np.ndarray:
    largest = _largest(area)
    return largest.any(axis=1, keepdims=True) & largest.any(axis=0)


_REGIONS = {"one relabelled": _largest, "grown": _grown, "boxed": _box}


def _shifted(mask: np.ndarray, share: float, angle: float) -> np.ndarray:
    """Moves the mask by a share of its width, and repeats its edge."""
    steps = share * mask.shape[1] * np.array([np.sin(angle), np.cos(angle)])
    axes = zip(mask.shape, steps.round().astype(int), strict=True)
    return mask[np.ix_(*((np.arange(side) - step).clip(0, side - 1) for side, step in axes))]


def _erased(mask: np.ndarray, objects: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    """Gives each pixel of `objects` the class of the nearest labelled pixel outside them."""
    around = labelled & ~objects
    _, nearest = cv2.distanceTransformWithLabels(
        (~around).astype(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    return np.where(objects, mask[around][nearest - 1], mask)
