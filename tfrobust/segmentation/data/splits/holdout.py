"""The validation split of a data set that has none."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import re
from collections.abc import Callable, Hashable, Mapping, Sequence

from tfrobust.faults import Fault, UsageError, counted
from tfrobust.segmentation.data.layouts.folder_names import SPLITS, Split, meaning_of
from tfrobust.segmentation.data.layouts.tree import stem_of
from tfrobust.segmentation.data.pairs import DatasetFiles, Pair
from tfrobust.segmentation.data.splits.copies import leaders, original_name

HELD_OUT = 0.2


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitOptions:
    """How the validation split is made.

    Attributes:
        val_fraction: The share that is held out where there is no such split. By default, a fifth.
        group_by: A regular expression. Pairs whose paths give the same first group stay together.
        fold: `K/N`: the K-th of N parts of the training and validation pairs, from 1.
        settled: The splits that a run has already given its pairs, by name and slice.
        joins_copies: Whether the copies of a picture stay on one side.
    """

    val_fraction: float | None = None
    group_by: str | None = None
    fold: str | None = None
    settled: Mapping[tuple[str, int | None], Split] = dataclasses.field(default_factory=dict)
    joins_copies: bool = True

    def __post_init__(self) -> None:
        if self.val_fraction is not None and not 0 < self.val_fraction < 1:
            raise UsageError(
                f"--val-fraction is {self.val_fraction}. Give a share between 0 and 1."
            )
        if self.fold is not None and not 1 <= self.part[0] <= self.part[1] > 1:
            raise UsageError(
                f"--fold is {self.fold}. Give K/N, such as 2/5, with K from 1 to N."
                " To train them all, give train all/N."
            )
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
    digest = hashlib.sha256(_plain(name).encode("utf-8", "surrogatepass")).digest()
    return int.from_bytes(digest[:8], "big") / 2**64


def divide(
    usable: Sequence[Pair],
    unusable: Sequence[Pair],
    options: SplitOptions,
    digests: Callable[[], Mapping[Pair, bytes]] = dict,
) -> SplitAssignment:
    """Makes a validation split where there is none, or where a fold is asked for.

    A pair's side depends on its name or its group alone, so it stays as other files come and go.
    The slices of a stack stay together, unless it is the only one, and so do the copies of a
    picture. Each side gets a usable pair. `digests` gives the hash of each image's pixels, and is
    called only if a split is made.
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

    def name_of(pair: Pair) -> str:
        name = f"{pair.name}#{pair.slice}" if is_one_stack else pair.name
        return groups[pair.image].replace("/", "\\") if pair.image in groups else _plain(name)

    names = {pair: name_of(pair) for pair in (*usable, *unusable) if pair.split in pooled}
    if groups and len({names[pair] for pair in pool}) == 1:
        raise UsageError(f"--group-by {options.group_by} puts every sample in one group. Check it.")
    copies = _copies(names, digests()) if options.joins_copies else {}
    if copies and len({copies.get(names[pair], names[pair]) for pair in pool}) > 1:
        names = {pair: copies.get(name, name) for pair, name in names.items()}
        lines.append(f"Copies: kept together, of {counted(len(set(copies.values())), 'picture')}")
    lots = {pair: name_hash(name) for pair, name in names.items()}
    drawn = {lots[pair] for pair in pool}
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

    sides: dict[Pair, Split] = {p: "val" if each in chosen else "train" for p, each in lots.items()}
    kept = sides | _settled(names, options)
    if len({kept[pair] for pair in pool}) > 1:
        sides = kept

    def placed(pair: Pair) -> Pair:
        return dataclasses.replace(pair, split=sides[pair]) if pair in sides else pair

    pairs = list(map(placed, usable))
    return SplitAssignment(
        pairs, list(map(placed, unusable)), how, tuple(lines), _leaks(pairs, groups)
    )


def describe_splits(pairs: list[Pair], how: str) -> str:
    """Returns the line that gives the size of each split, and `how` any were held out."""
    sizes = collections.Counter(pair.split for pair in pairs)
    parts = [f"{sizes[name]:,} {name}" for name in SPLITS if name in sizes]
    how = how and f" (val is {how})"
    return f"Splits: {', '.join(parts) or 'no usable pair'}{how}"


def _plain(name: str) -> str:
    *folders, stem = name.split("/")
    return "/".join([*(folder for folder in folders if meaning_of(folder).rest), stem])


def _copies(names: Mapping[Pair, str], digests: Mapping[Pair, bytes]) -> dict[str, str]:
    """Returns, for each name that has a copy under another, the name that they all go by."""
    marks: dict[str, set[Hashable]] = collections.defaultdict(set)
    pixels: dict[tuple[str, str], list[bytes]] = collections.defaultdict(list)
    for pair, name in names.items():
        if (original := original_name(pair.name)) != pair.name and pair.slice is None:
            marks[name].add(_plain(original))
        if pair in digests:
            pixels[name, pair.image].append(digests[pair])
    for (name, _), slices in pixels.items():
        marks[name].add(tuple(slices))
    return leaders(marks)


def _settled(names: Mapping[Pair, str], options: SplitOptions) -> dict[Pair, Split]:
    """Returns the side of each pair that a run has placed, and of each newcomer to its group."""
    sides = {pair: options.settled.get((pair.name, pair.slice)) for pair in names}
    known = {pair: side for pair, side in sides.items() if side == "train" or side == "val"}
    of_group: dict[str, Split] = {names[pair]: side for pair, side in known.items()}
    return {pair: of_group[name] for pair, name in names.items() if name in of_group} | known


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
