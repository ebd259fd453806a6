"""Infers how masks are named after their images, as in `a_sat.jpg` and `a_mask.png`."""

from __future__ import annotations

import collections
import dataclasses
import os
import re
from collections.abc import Collection, Container, Hashable, Iterable

from tfrobust.segmentation.data.layouts.folder_names import names_a_mask, normal
from tfrobust.segmentation.data.layouts.tree import stem_of

Key = tuple[Hashable, str]
"""A file's place and its name. A rule pairs only files of the same place."""

_BOUNDARY = re.compile(r"(?<=[\W_])|(?=[\W_])|(?<=\d)(?=\D)|(?<=\D)(?=\d)|(?<=[a-z])(?=[A-Z])")
_NAMES_SAMPLED = 300
_MASKS_TRIED = 3000
_CANDIDATES = 8


@dataclasses.dataclass(frozen=True)
class Affixes:
    """The text before and after the part of a name that an image and its mask share."""

    prefix: str = ""
    suffix: str = ""

    def remove(self, name: str) -> str | None:
        """Returns the shared part, or `None` if the name does not have these affixes."""
        end = len(name) - len(self.suffix)
        if end >= len(self.prefix) and name.startswith(self.prefix) and name.endswith(self.suffix):
            return name[len(self.prefix) : end]
        return None

    def remove_from_all(self, keys: Iterable[Key]) -> set[Key]:
        """Returns the shared parts of the files that have these affixes."""
        return {(place, rest) for place, name in keys if (rest := self.remove(name)) is not None}

    def __str__(self) -> str:
        return f"{self.prefix}NAME{self.suffix}"


@dataclasses.dataclass(frozen=True)
class Rule:
    """How the names of an image and of its mask differ."""

    image: Affixes = Affixes()
    mask: Affixes = Affixes()

    @property
    def removed_text(self) -> str:
        """All four affixes in a row."""
        return self.image.prefix + self.image.suffix + self.mask.prefix + self.mask.suffix

    def shared_names(self, images: Iterable[Key], masks: Iterable[Key]) -> set[Key]:
        """Returns one key for each pair that this rule makes."""
        return self.image.remove_from_all(images) & self.mask.remove_from_all(masks)

    def __str__(self) -> str:
        return "same name" if self == Rule() else f"image {self.image}, mask {self.mask}"


def infer_rule(images: list[Key], masks: list[Key], mask_suffix: str = "") -> Rule:
    """Returns the rule that pairs most files. In a tie, it is the one that removes least."""
    expected = Rule(mask=Affixes(suffix=mask_suffix))
    if _pairs_most(expected, images, masks) or not images or not masks:
        return expected
    masks = masks[:: max(1, len(masks) // _MASKS_TRIED)]
    image_names = {name for _, name in images}
    mask_parts = {
        affixes: affixes.remove_from_all(masks)
        for affixes in _common_affixes(masks)
        if affixes.prefix.rstrip("_-. ") not in image_names  # "1_2" is no mask of image "2".
    }
    counts = {}
    for image in _common_affixes(images):
        image_parts = image.remove_from_all(images)
        for mask, parts in mask_parts.items():
            counts[Rule(image, mask)] = _credible_pairs(Rule(image, mask), image_parts & parts)
    counts[expected] = len(expected.shared_names(images, masks))
    return max([expected, *sorted(counts, key=_amount_removed)], key=counts.__getitem__)


def have_same_names(images: list[str], masks: list[str]) -> bool:
    """Returns whether some rule pairs most files of the smaller of two folders."""
    first: list[Key] = [(None, name) for name in sorted(set(map(name_of, images)))]
    second: list[Key] = [(None, name) for name in sorted(set(map(name_of, masks)))]
    return _pairs_most(infer_rule(first, second), first, second)


def name_of(path: str) -> str:
    """Returns a file's name without its folder and its extension."""
    return normal(stem_of(os.path.basename(path)))


def suffixes_of(name: str) -> list[str]:
    """Returns the endings of a name that begin at a word, number or separator, shortest first."""
    return [name[cut:] for cut in reversed(_cuts(name)[1:-1])]


def split_name(name: str, known: Container[str | None]) -> tuple[str, str]:
    """Returns the longest known name that begins `name`, or else ends it, and the rest of `name`.

    If there is none, the first is empty.
    """
    if name in known:
        return name, ""
    endings = suffixes_of(name)
    splits = [(name.removesuffix(end), end) for end in endings]
    splits += [(end, name.removesuffix(end)) for end in reversed(endings)]
    return next((split for split in splits if split[0] in known), ("", name))


def common_ending(names: list[str]) -> str:
    """Returns the longest ending with a letter in it that all of several names have."""
    endings = suffixes_of(names[0]) if len(names) > 1 else []
    shared = [end for end in endings if all(name.endswith(end) for name in names)]
    return max((end for end in shared if any(map(str.isalpha, end))), key=len, default="")


def shared_part(image: str, mask: str) -> str:
    """Returns the whole words with which two names both begin, or else both end."""
    starts = {image[:cut] for cut in _cuts(image)} & {mask[:cut] for cut in _cuts(mask)}
    ends = set(suffixes_of(image)) & {mask, *suffixes_of(mask)}
    return max([*starts, *ends], key=len).strip("_-. ")


def _pairs_most(rule: Rule, images: Collection[Key], masks: Collection[Key]) -> bool:
    return len(rule.shared_names(images, masks)) * 2 > min(len(images), len(masks))


def _credible_pairs(rule: Rule, shared: set[Key]) -> int:
    """Counts the pairs of a rule, or returns 0 if the likeness of their names may be chance."""
    if names_a_mask(f"{rule.mask.prefix} {rule.mask.suffix}"):
        return len(shared)
    count = sum(bool(name.strip("_-. ")) for _, name in shared)
    has_letters = any(map(str.isalpha, rule.removed_text))
    if Affixes() not in (rule.image, rule.mask) and not has_letters:
        return 0  # To pair a_1 with a_2 would be to pair by position.
    return count if count > 1 or (has_letters and rule.image == Affixes()) else 0


def _amount_removed(rule: Rule) -> tuple[int, int]:
    """Orders rules by the letters and digits that they remove. Separators go with those."""
    text = rule.removed_text
    letters = sum(map(str.isalnum, text))
    return letters, -len(text) if letters else len(text)


def _common_affixes(keys: list[Key]) -> list[Affixes]:
    """Combines the prefixes and the suffixes that at least a third of the names have."""
    names = [name for _, name in keys[:: max(1, len(keys) // _NAMES_SAMPLED)]]

    def most_common(texts: Iterable[str]) -> list[str]:
        counts = collections.Counter(texts)
        ranked = sorted(counts, key=lambda text: (-counts[text], len(text)))
        return [text for text in ranked[:_CANDIDATES] if counts[text] * 3 >= len(names)]

    prefixes = most_common(name[:cut] for name in names for cut in _cuts(name))
    suffixes = most_common(name[cut:] for name in names for cut in _cuts(name))
    return [Affixes(prefix, suffix) for prefix in prefixes for suffix in suffixes]


def _cuts(name: str) -> list[int]:
    """Returns the positions between the words, numbers and separators of a name, and its ends."""
    return sorted({0, len(name), *(found.start() for found in _BOUNDARY.finditer(name))})
