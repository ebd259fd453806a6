"""The validation split of a data set that has none."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import re
from collections.abc import Sequence

from tfrobust.faults import Fault, UsageError, counted
from tfrobust.segmentation.data.layouts.folder_names import SPLITS, Split, meaning_of
from tfrobust.segmentation.data.layouts.tree import stem_of
from tfrobust.segmentation.data.pairs import DatasetFiles, Pair

HELD_OUT = 0.2


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitOptions:
    """How the validation split is made.

    Attributes:
        val_fraction: The share that is held out where there is no such split. By default, a fifth.
        group_by: A regular expression. Pairs whose paths give the same first group stay together.
        fold: `K/N`: the K-th of N parts of the training and validation pairs, from 1.
    """

    val_fraction: float | None = None
    group_by: str | None = None
    fold: str | None = None

    def __post_init__(self) -> None:
        if self.val_fraction is not None and not 0 < self.val_fraction < 1:
            raise UsageError(
                f"--val-fraction is {self.val_fraction}. Give a share between 0 and 1."
            )
        if self.fold is not None and not 1 <= self.part[0] <= self.part[1] > 1:
            raise UsageError(f"--fold is {self.fold}. Give K/N, such as 2/5, with K from 1 to N.")
        if self.fold is not None and self.val_fraction is not None:
            raise UsageError("--fold and --val-fraction both say what is held out. Give one.")
        try:
            if self.group_by is not None and not re.compile(self.group_by).groups:
                raise re.error("it has no group")
        except (re.error, RecursionError, OverflowError) as error:
            raise UsageError(
                f"--group-by is {self.group_by}, and {error}. Put the part of the path that names "
                r"the group in brackets, as in '(patient\d+)'."
            ) from None

    @property
    def part(self) -> tuple[int, int]:
        """The K and the N of `fold`."""
        found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", str(self.fold))
        return (int(found[1]), int(found[2])) if found else (0, 0)


DEFAULT_SPLITS = SplitOptions()


@dataclasses.dataclass(frozen=True)
class SplitAssignment:
    """The usable and the unusable pairs in their splits, and how those came about.

    `how` is empty unless a validation split was made.
    """

    usable: list[Pair]
    unusable: list[Pair]
    how: str = ""
    lines: tuple[str, ...] = ()
    faults: tuple[Fault, ...] = ()


def name_hash(name: str) -> float:
    """Returns a number from 0 to 1 that depends on the name alone.

    Folders such as `train` and `images` do not count, so that naming the root and naming the
    image folder give one split.
    """
    *folders, stem = name.split("/")
    name = "/".join([*(folder for folder in folders if meaning_of(folder).rest), stem])
    digest = hashlib.sha256(name.encode("utf-8", "surrogatepass")).digest()
    return int.from_bytes(digest[:8], "big") / 2**64


def hold_out(pairs: Sequence[Pair]) -> list[Pair]:
    """Moves a fifth of the training pairs to `val`, unless some are there already."""
    return divide(pairs, (), DEFAULT_SPLITS).usable


def divide(
    usable: Sequence[Pair], unusable: Sequence[Pair], options: SplitOptions
) -> SplitAssignment:
    """Makes a validation split where there is none, or where a fold is asked for.

    A pair's side depends on its name or its group alone, so it stays as other files come and go.
    The slices of a stack stay together, unless it is the only one. Each side gets a usable pair.
    """
    groups, lines = _groups([*usable, *unusable], options.group_by)
    pooled = ("train", "val") if options.fold else ("train",)
    pool = [pair for pair in usable if pair.split in pooled]
    if not options.fold and (len(pool) < 2 or any(pair.split == "val" for pair in usable)):
        if options.val_fraction is not None and len(pool) > 1:
            lines.append("Chosen: the data's own validation split. --val-fraction is not used")
        return SplitAssignment(
            list(usable), list(unusable), "", tuple(lines), _leaks(usable, groups)
        )
    is_one_stack = len({pair.name for pair in pool}) == 1 and not groups

    def lot_of(pair: Pair) -> float:
        name = f"{pair.name}#{pair.slice}" if is_one_stack else pair.name
        return name_hash(groups[pair.image].replace("/", "\\") if pair.image in groups else name)

    lots = {pair: lot_of(pair) for pair in (*usable, *unusable) if pair.split in pooled}
    drawn = {lots[pair] for pair in pool}
    if groups and len(drawn) == 1:
        raise UsageError(f"--group-by {options.group_by} puts every sample in one group. Check it.")
    what = "groups" if groups else "names"
    if options.fold:
        chosen, how = (
            _fold(sorted(set(lots.values())), *options.part),
            f"fold {options.fold} of the {what}",
        )
    else:
        share = options.val_fraction or HELD_OUT
        chosen = {each for each in lots.values() if each < share} - {max(drawn)} | {min(drawn)}
        how = f"held out by a hash of the {what}"

    def placed(pair: Pair) -> Pair:
        if pair not in lots:
            return pair
        return dataclasses.replace(pair, split="val" if lots[pair] in chosen else "train")

    pairs = list(map(placed, usable))
    return SplitAssignment(
        pairs, list(map(placed, unusable)), how, tuple(lines), _leaks(pairs, groups)
    )


def describe_splits(pairs: list[Pair], *, held_out: bool, how: str = "") -> str:
    """Returns the line that gives the size of each split."""
    sizes = collections.Counter(pair.split for pair in pairs)
    parts = [f"{sizes[name]:,} {name}" for name in SPLITS if name in sizes]
    how = f" (val is {how or 'held out by a hash of the names'})" if held_out else ""
    return f"Splits: {', '.join(parts) or 'no usable pair'}{how}"


def _fold(lots: list[float], number: int, count: int) -> set[float]:
    """Cuts by rank, so that the parts are of one size even in a small data set."""
    if len(lots) < count:
        raise UsageError(
            f"--fold asks for {count} parts, and there are {len(lots)} to share out. Give fewer."
        )
    return set(lots[len(lots) * (number - 1) // count : len(lots) * number // count])


def _groups(pairs: list[Pair], pattern: str | None) -> tuple[dict[str, str], list[str]]:
    """Returns the group of each image whose path has one, and a line about them."""
    if pattern is None or not pairs:
        return {}, []
    paths = {pair.image: pair.name + pair.image[len(stem_of(pair.image)) :] for pair in pairs}
    for spellings in (paths, {image: image for image in paths}):  # In the data set, or in full.
        found = {image: re.search(pattern, path) for image, path in spellings.items()}
        if groups := {image: each[1] for image, each in found.items() if each and each[1]}:
            line = f"Groups: {len(set(groups.values())):,} by {pattern}"
            alone = len(paths) - len(groups)
            return groups, [
                line + f"; {counted(alone, 'image')} in none, each on its own" * bool(alone)
            ]
    example = next(iter(paths.values()))
    raise UsageError(f"--group-by {pattern} matches no path, such as {example}. Check it.")


def _leaks(pairs: Sequence[Pair], groups: dict[str, str]) -> tuple[Fault, ...]:
    """Warns of each group that the data's own splits put on both sides."""
    sides: dict[str, dict[Split, str]] = collections.defaultdict(dict)
    for pair in pairs:
        if pair.image in groups:
            sides[groups[pair.image]].setdefault(pair.split, pair.image)
    return tuple(
        Fault(
            code="split_leak",
            severity="warning",
            stage="pair",
            path=list(images.values())[-1],
            related=tuple(images.values())[:-1],
            message=f"its group, {group}, is in {' and '.join(images)}",
        )
        for group, images in sides.items()
        if len(images) > 1
    )


def for_training(dataset_files: DatasetFiles) -> DatasetFiles:
    """Returns a data set that has only a validation split as one that can be trained on."""
    splits = {pair.split for pair in dataset_files.pairs}
    if "train" in splits or "val" not in splits:
        return dataset_files
    pairs = (
        dataclasses.replace(p, split="train") if p.split == "val" else p
        for p in dataset_files.pairs
    )
    line = "Chosen: the val pairs to train on, since there is no training split"
    return dataclasses.replace(
        dataset_files, pairs=tuple(pairs), lines=(*dataset_files.lines, line)
    )
