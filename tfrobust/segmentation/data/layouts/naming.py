"""The rule by which a mask is named after its image."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import os
import re
from collections.abc import Callable, Collection, Hashable

from tfrobust.segmentation.data.layouts.folder_names import names_a_mask, normal
from tfrobust.segmentation.data.layouts.tree import stem_of

Key = tuple[Hashable, str]
"""Where a file is, in terms that its partner shares, and its stem."""

_BOUNDARY = re.compile(r"(?<=[\W_])|(?=[\W_])|(?<=\d)(?=\D)|(?<=\D)(?=\d)|(?<=[a-z])(?=[A-Z])")
_SAMPLE = 300
_CANDIDATES = 8


@dataclasses.dataclass(frozen=True)
class Affixes:
    """What stands before and after the part of a stem that an image and its mask share."""

    prefix: str = ""
    suffix: str = ""

    def core(self, stem: str) -> str | None:
        """Returns the shared part, or `None` if the stem does not have these affixes."""
        end = len(stem) - len(self.suffix)
        if end >= len(self.prefix) and stem.startswith(self.prefix) and stem.endswith(self.suffix):
            return stem[len(self.prefix) : end]
        return None

    def __len__(self) -> int:
        return len(self.prefix) + len(self.suffix)

    def __str__(self) -> str:
        return f"{self.prefix}NAME{self.suffix}"


@dataclasses.dataclass(frozen=True)
class Rule:
    """How the stems of an image and of its mask differ."""

    image: Affixes = Affixes()
    mask: Affixes = Affixes()

    def __str__(self) -> str:
        return "same name" if self == Rule() else f"image {self.image}, mask {self.mask}"


def suffixes_of(stem: str) -> list[str]:
    """Returns the proper endings of a stem that begin between words, numbers or separators."""
    return [stem[cut:] for cut in _cuts(stem) if 0 < cut < len(stem)]


def infer_rule(images: Collection[Key], masks: Collection[Key], mask_suffix: str | None) -> Rule:
    """Returns the rule that pairs most files; of equals, the one that takes least off the names."""
    given = Affixes(suffix=mask_suffix or "")
    best = Rule(mask=given)
    most = len(_cores(images, best.image) & _cores(masks, best.mask))
    if most * 2 > min(len(images), len(masks)) or not images or not masks:
        return best
    # Files are chosen by their numbers, so that both sides of a large set keep the same ones.
    images, masks = _numbered_sample(images, masks)
    most = len(_cores(images, best.image) & _cores(masks, best.mask))
    image_cores = {each: _cores(images, each) for each in _affixes(images)}
    mask_affixes = [
        Affixes(each.prefix, given.suffix) if given else each for each in _affixes(masks)
    ]
    mask_cores = {each: _cores(masks, each) for each in mask_affixes}
    rules = itertools.product(image_cores, mask_cores)
    for image, mask in sorted(rules, key=_plainness):
        shared = image_cores[image] & mask_cores[mask]
        if not names_a_mask(f"{mask.prefix} {mask.suffix}"):
            shared = {key for key in shared if key[1].strip("_-. ")}
            # One chance likeness, or numbers that differ, would be pairing by position.
            differing = image.prefix + image.suffix + mask.prefix + mask.suffix
            if (image and len(shared) < 2) or not any(map(str.isalpha, differing)):
                shared = shared if bool(image) != bool(mask) and len(shared) > 1 else set()
        if len(shared) > most:
            best, most = Rule(image, mask), len(shared)
    return best


def have_same_names(images: list[str], masks: list[str]) -> bool:
    """Returns whether some rule pairs most files of the smaller of two folders."""
    first, second = (
        [(None, stem) for stem in sorted({normal(stem_of(os.path.basename(p))) for p in paths})]
        for paths in (images, masks)
    )
    rule = infer_rule(first, second, None)
    shared = _cores(first, rule.image) & _cores(second, rule.mask)
    return len(shared) * 2 > min(len(first), len(second))


def shared_part(image: str, mask: str) -> str:
    """Returns the whole words with which two stems both begin, or else both end."""
    starts = (
        image[:cut] for cut in _cuts(image) if cut in _cuts(mask) and mask.startswith(image[:cut])
    )
    ends = set(suffixes_of(image)) & {mask, *suffixes_of(mask)}
    return max([*starts, *ends], key=len).strip("_-. ")


def _plainness(rule: tuple[Affixes, Affixes]) -> tuple[int, int]:
    """Orders rules by the letters and digits that they take off. Separators go with those."""
    text = "".join(each.prefix + each.suffix for each in rule)
    letters = sum(map(str.isalnum, text))
    return letters, -len(text) if letters else len(text)


def _cores(keys: Collection[Key], affixes: Affixes) -> set[Key]:
    if not affixes:
        return set(keys)
    return {(place, core) for place, stem in keys if (core := affixes.core(stem)) is not None}


def _numbered_sample(
    images: Collection[Key], masks: Collection[Key]
) -> tuple[list[Key], list[Key]]:
    """Thins a large set to the files that share a rare word or number with some sampled images."""
    if len(images) <= 10 * _SAMPLE:
        return list(images), list(masks)
    words = re.compile(r"\d+|[^\W\d_]+").findall
    counts = collections.Counter(word for _, stem in images for word in words(stem))
    sample = list(images)[:: len(images) // _SAMPLE]
    rare = {min(words(stem), key=counts.__getitem__, default="") for _, stem in sample}
    return sample, [key for key in masks if not rare.isdisjoint(words(key[1]))] or list(masks)


def _affixes(keys: Collection[Key]) -> list[Affixes]:
    stems = [stem for _, stem in keys][:: max(1, len(keys) // _SAMPLE)]

    def common(part: Callable[[str, int], str]) -> list[str]:
        votes = collections.Counter(part(stem, cut) for stem in stems for cut in _cuts(stem))
        ranked = sorted(votes, key=lambda text: (-votes[text], len(text)))
        return [text for text in ranked[:_CANDIDATES] if votes[text] * 3 >= len(stems)]

    prefixes, suffixes = common(lambda s, cut: s[:cut]), common(lambda s, cut: s[cut:])
    return [Affixes(prefix, suffix) for prefix in prefixes for suffix in suffixes]


def _cuts(stem: str) -> set[int]:
    return {0, len(stem), *(found.start() for found in _BOUNDARY.finditer(stem))}
