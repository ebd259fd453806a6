"""The validation split of a data set that has none."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Sequence

from tfrobust.corpus.layouts.vocabulary import meaning_of
from tfrobust.corpus.pairs import Pair

HELD_OUT = 0.2


def lot(name: str) -> float:
    """Returns a number from 0 to 1 that depends on the name alone.

    Folders such as `train` and `images` do not count, so that naming the root and naming the
    image folder give one split.
    """
    *folders, stem = name.split("/")
    name = "/".join([*(folder for folder in folders if meaning_of(folder).rest), stem])
    digest = hashlib.sha256(name.encode("utf-8", "surrogatepass")).digest()
    return int.from_bytes(digest[:8], "big") / 2**64


def hold_out(pairs: Sequence[Pair]) -> list[Pair]:
    """Moves a fifth of the training pairs to `val`, unless some are there already.

    A pair's side depends on its name alone, so it stays as other files come and go. The slices of
    a stack stay together, unless it is the only one. Of two or more, each side gets at least one.
    """
    training = [pair for pair in pairs if pair.split == "train"]
    if len(training) < 2 or any(pair.split == "val" for pair in pairs):
        return list(pairs)
    is_one_stack = len({pair.name for pair in training}) == 1
    lots = {
        pair: lot(f"{pair.name}#{pair.slice}" if is_one_stack else pair.name) for pair in training
    }
    lowest, highest = min(lots.values()), max(lots.values())
    chosen = {p for p, n in lots.items() if n == lowest or (n < HELD_OUT and n != highest)}
    return [dataclasses.replace(pair, split="val") if pair in chosen else pair for pair in pairs]


def by_lot_alone(pair: Pair) -> Pair:
    """Returns a pair that cannot be used, in the split that it would have had."""
    is_held_out = pair.split == "train" and lot(pair.name) < HELD_OUT
    return dataclasses.replace(pair, split="val") if is_held_out else pair
