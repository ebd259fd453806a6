"""How likely it is that a mask is wrong, by what a trained model makes of its image.

Every model disagrees with every mask somewhere, so a sample is judged against the others, twice:

- Its disputes are added up, each in units of what is usual for those two classes. Taking a
  pavement for a road then counts for little, and a road for the sky for much. A pixel counts by
  how firmly the model rules its label out, and for less in an image that the model finds hard.
  The sum must stand out in the sample's own split too, since a model fits its training masks best.
- Where its mask lacks a class that the model sees, the masks of the images in which the model sees
  as much of that class are asked. This finds small objects that were left out.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

SUSPECT = 0.5

_MOST_CELLS = 2**16
_CONFIDENCE_POWER = 4
_GREATEST_LOSS, _LOSS_POWER = 9, 3  # A pixel's cross-entropy counts up to this, and to this power.
_LEAST_SHARE = 1e-4  # No dispute is so rare that less than this, or than two cells, is its unit.
_LEAST_SPREAD = 0.3
_USUAL_QUANTILE = 0.9  # So that the wrong masks do not set what is usual.
_LACKING = 0.1  # A mask with less than this share of what the model sees of a class lacks it.
_ALIKE = 2  # Amounts of a class within this factor of each other are as much.
# The deviations of the disputes, and the log odds against a lack, at which suspicion is one half,
# and the weight of each. They were chosen on faults that were planted in CamVid.
_DEVIATIONS, _DEVIATIONS_WEIGHT = 3.7, 1.5
_LOG_ODDS, _LOG_ODDS_WEIGHT = 6.2, 0.7


@dataclasses.dataclass(frozen=True, slots=True)
class Evidence:
    """What is kept of one sample. Amounts are shares of its labelled pixels.

    Attributes:
        labelled: The class in the mask, for each pair of classes that differ somewhere.
        predicted: The model's class, for each such pair.
        disputed: The amount of each pair, in which a pixel counts by its loss.
        present: The classes that the mask does not lack.
        classes: The classes that the model sees.
        seen: The amount of each, in which a pixel counts by the model's confidence.
        doubt: The share of the pixels that the model itself expects to get wrong.
        least: The least amount that means anything at this sample's size.
    """

    labelled: np.ndarray
    predicted: np.ndarray
    disputed: np.ndarray
    present: np.ndarray
    classes: np.ndarray
    seen: np.ndarray
    doubt: float
    least: float


class Judgement(NamedTuple):
    """The verdict on one mask.

    Attributes:
        suspicion: From 0 to 1. The higher, the likelier that the mask is wrong.
        dispute: The labelled and the predicted class of the most disputed region, if there is one.
        lacks: The class whose absence from the mask is the chief cause of suspicion, if one is.
    """

    suspicion: float = 0.0
    dispute: tuple[int, int] | None = None
    lacks: int | None = None


class Disputes:
    """A mask and the model's answer on a coarse grid, so that a large image costs no more."""

    def __init__(self, mask: np.ndarray, classes: int) -> None:
        self._classes = classes
        self._stride = math.ceil(math.sqrt(mask.size / _MOST_CELLS))
        self._labelled = mask[:: self._stride, :: self._stride].copy()
        self._predicted = np.zeros(self._labelled.shape, np.uint16)
        self._confidence, self._losses = np.zeros((2, *self._labelled.shape), np.float32)

    def add(self, rows: slice, columns: slice, logits: np.ndarray) -> None:
        """Takes the logits of one block of the image."""
        stride = self._stride
        logits = logits[-rows.start % stride :: stride, -columns.start % stride :: stride]
        top, left = -(-rows.start // stride), -(-columns.start // stride)
        cells = np.s_[top : top + logits.shape[0], left : left + logits.shape[1]]
        planes = np.ascontiguousarray(np.moveaxis(logits, -1, 0))
        self._predicted[cells] = logits.argmax(axis=-1)
        planes = planes - planes.max(axis=0)
        total, labels = np.exp(planes).sum(axis=0), self._labelled[cells].clip(0, len(planes) - 1)
        self._confidence[cells] = 1 / total
        self._losses[cells] = np.log(total) - np.take_along_axis(planes, labels[None], 0)[0]

    def evidence(self) -> Evidence:
        """Returns the little that is needed to judge the sample."""
        count = self._classes
        is_labelled = (self._labelled >= 0) & (self._labelled < count)
        labelled = self._labelled[is_labelled].astype(np.int32)
        predicted, cells = self._predicted[is_labelled], max(labelled.size, 1)
        confidence, differs = self._confidence[is_labelled], labelled != predicted
        losses = np.minimum(self._losses[is_labelled][differs] / _GREATEST_LOSS, 1)
        pairs, members = np.unique((labelled * count + predicted)[differs], return_inverse=True)
        seen = np.bincount(predicted, confidence**_CONFIDENCE_POWER / cells, count)
        return Evidence(
            labelled=pairs // count,
            predicted=pairs % count,
            disputed=np.bincount(members, losses**_LOSS_POWER / cells),
            present=np.flatnonzero(np.bincount(labelled, None, count) / cells > _LACKING * seen),
            classes=np.flatnonzero(seen),
            seen=seen[seen > 0],
            doubt=float((1 - confidence).sum() / cells),
            least=max(_LEAST_SHARE, 2 / cells),
        )

    def region(self, labelled: int, predicted: int) -> np.ndarray:
        """Returns the cells in which the model is most confident of one class against the other."""
        is_disputed = (self._labelled == labelled) & (self._predicted == predicted)
        weights = self._confidence**_CONFIDENCE_POWER * is_disputed
        return weights > weights.max() / 5


class Norms:
    """What is usual among some samples, by which each of them can be judged."""

    def __init__(self, samples: Sequence[Evidence], splits: Sequence[str], classes: int) -> None:
        self._classes = classes
        self._among_all = _UsualDisputes(samples)
        self._in_split = {
            split: _UsualDisputes([a for a, b in zip(samples, splits, strict=True) if b == split])
            for split in set(splits)
        }
        seen = np.zeros((classes, len(samples)), np.float32)
        has = np.zeros(seen.shape, bool)
        for number, each in enumerate(samples):
            seen[each.classes, number], has[each.present, number] = each.seen, True
        # For each class, how much the model sees where the mask has it, and where it lacks it.
        self._seen = [(np.sort(a[b]), np.sort(a[~b])) for a, b in zip(seen, has, strict=True)]

    def judge(self, sample: Evidence, split: str) -> Judgement:
        """Returns the verdict on one of the samples."""
        groups = self._among_all, self._in_split.get(split, self._among_all)
        deviations = min(group.deviations(sample) for group in groups)
        by_disputes = _DEVIATIONS_WEIGHT * (deviations - _DEVIATIONS)
        odds, lacks = max(self._odds_of_lacks(sample), default=(0.0, None))
        by_lack = _LOG_ODDS_WEIGHT * (math.log(odds) - _LOG_ODDS) if odds else -math.inf
        score = float(np.logaddexp(by_disputes, by_lack))
        lacks = lacks if by_lack > by_disputes and odds > _ALIKE else None
        # The root keeps a rare speck from being shown in place of a large region.
        weights = sample.disputed / np.sqrt(self._among_all.units(sample))
        if lacks in sample.predicted.tolist():
            weights *= sample.predicted == lacks
        dispute = _pairs(sample)[weights.argmax()] if weights.size else None
        return Judgement(0.5 + score / math.hypot(score, 2) / 2, dispute, lacks)

    def _odds_of_lacks(self, sample: Evidence) -> list[tuple[float, int | None]]:
        """Returns for each class that the mask lacks the odds that it ought to have it."""
        seen = np.zeros(self._classes, np.float32)
        seen[sample.classes] = sample.seen
        odds: list[tuple[float, int | None]] = []
        for index in np.setdiff1d(np.arange(self._classes), sample.present, True).tolist():
            having, lacking = self._seen[index]
            if having.size:
                have_with_less = having.searchsorted(seen[index] * _ALIKE, "right")
                lack_with_more = lacking.size - lacking.searchsorted(seen[index] / _ALIKE)
                odds.append(((have_with_less + 0.5) / max(lack_with_more, 1), index))
        return odds


class _UsualDisputes:
    """How much the model disputes in a group of samples.

    One in which both see nothing but one class, as in an empty slice, tells nothing of that.
    """

    def __init__(self, samples: Sequence[Evidence]) -> None:
        samples = [each for each in samples if each.classes.size > 1 or each.disputed.size]
        self._doubt = float(np.median([each.doubt for each in samples] or [0])) + _LEAST_SHARE
        amounts = collections.defaultdict(list)
        for each in samples:
            for pair, amount in zip(_pairs(each), self._disputed(each).tolist(), strict=True):
                amounts[pair].append(amount)
        self._usual = {pair: _usual(found, len(samples)) for pair, found in amounts.items()}
        totals = np.array([self._total(each) for each in samples] or [0.0])
        self._middle = float(np.median(totals))
        self._spread = max(1.48 * float(np.median(abs(totals - self._middle))), _LEAST_SPREAD)

    def deviations(self, sample: Evidence) -> float:
        """Returns how far a sample's disputes lie above the group's."""
        return (self._total(sample) - self._middle) / self._spread

    def units(self, sample: Evidence) -> np.ndarray:
        """Returns the usual amount of each of a sample's disputes."""
        return np.array([self._usual.get(pair, 0.0) for pair in _pairs(sample)]) + sample.least

    def _disputed(self, sample: Evidence) -> np.ndarray:
        """The floor is for a nearly empty image, which leaves the model in no doubt at all."""
        return sample.disputed / max(sample.doubt / self._doubt, 0.5)

    def _total(self, sample: Evidence) -> float:
        return math.log1p((self._disputed(sample) / self.units(sample)).sum())


def _pairs(sample: Evidence) -> list[tuple[int, int]]:
    return list(zip(sample.labelled.tolist(), sample.predicted.tolist(), strict=True))


def _usual(amounts: list[float], samples: int) -> float:
    """Returns the mean over all `samples`, in which the greatest tenth are cut down to the rest."""
    greater = math.ceil((1 - _USUAL_QUANTILE) * (samples - 1))
    if len(amounts) <= greater:
        return 0.0
    return float(np.minimum(amounts, sorted(amounts)[-greater - 1]).sum()) / samples
