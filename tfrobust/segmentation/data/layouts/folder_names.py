"""What the name of a folder or a file says about its role and its split."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import unicodedata
from typing import Literal

Split = Literal["train", "val", "test"]
Kind = Literal["semantic", "instance", "colour"]
Role = Literal["image", "mask", "preview"]

SPLITS: tuple[Split, ...] = ("train", "val", "test")

_SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_IMAGE = r"(jpeg|png|left)?(images?|imgs?)|photos?|pictures?|frames?|inputs?|originals?|rgb|raw"
_MASK = (
    r"masks?|labels?|labell?ed|lbls?|annotations?|annots?|anns?|annos?|gts?|gtfine|groundtruths?"
    r"|truths?|segmentation(s|class|object)?|segs?|segmaps?|targets?|trimaps?|manual"
)
_PREVIEW = r"visuali[sz]ations?|vis|viz|previews?|overlays?|thumbnails?|thumbs|predictions?"
_KINDS: dict[Kind, str] = {
    "colour": rf"colou?r(ed|s)?|rgb|{_PREVIEW}",
    "instance": r"instances?|inst|objects?|panoptic|segmentationobject",
    "semantic": r"semantics?",
}
_GLUED = re.compile(f"({'|'.join(_SPLITS)})({_IMAGE}|{_MASK})")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")
_FILLERS = ("ground", "dir", "folder")


@dataclasses.dataclass(frozen=True)
class Meaning:
    """A name taken apart: `Train_masks_2` is the role mask, the split train, and the rest `2`."""

    role: Role | None
    split: Split | None
    rest: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def meaning_of(name: str) -> Meaning:
    """Reads a folder's name, in any letter case."""
    roles: set[Role] = set()
    split = None
    rest = []
    for word in _words(name):
        if word in _SPLITS:
            split = _SPLITS[word]
        elif re.fullmatch(_MASK, word):
            roles.add("mask")
        elif re.fullmatch(_IMAGE, word):
            roles.add("image")
        elif re.fullmatch(f"(segmentation(class|object))?({_PREVIEW})", word):
            roles.add("preview")
        elif word not in _FILLERS:
            rest.append(word)
    order: tuple[Role, ...] = ("preview", "mask", "image")
    return Meaning(next((role for role in order if role in roles), None), split, tuple(rest))


def split_of(relative: str) -> Split | None:
    """Returns the split that the deepest folder with one names, a bare name before any other."""
    meanings = [meaning_of(part) for part in reversed(relative.split(os.sep)[:-1])]
    named = sorted((each for each in meanings if each.split), key=lambda each: bool(each.rest))
    return named[0].split if named else None


def kind_of(name: str) -> Kind | None:
    """Returns which of the kinds of mask that a data set may hold side by side a name means."""
    words = _words(name)
    return next(
        (k for k, sign in _KINDS.items() if any(re.fullmatch(sign, w) for w in words)), None
    )


def names_a_mask(stem: str) -> bool:
    """Returns whether a file's name has a word such as `mask` or `gt` in it."""
    return any(re.fullmatch(_MASK, word.lower()) for word in _WORD.findall(stem))


def normal(text: str) -> str:
    """Returns one spelling for names that macOS and Linux store differently."""
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def _words(name: str) -> list[str]:
    name = normal(name)
    lower = name.lower()
    if lower in _SPLITS or re.fullmatch(f"{_IMAGE}|{_MASK}", lower):
        return [lower]
    if glued := re.fullmatch(r"(images|labels)(tr|ts)", lower):
        return [glued[1], "train" if glued[2] == "tr" else "test"]
    words: list[str] = []
    for word in (each.lower() for each in _WORD.findall(name)):
        glued = _GLUED.fullmatch(word)
        words += glued.groups()[:2] if glued else [word]
    return words
