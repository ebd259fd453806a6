"""Split lists: `train.txt` beside `val.txt` and `test.txt`, or one table of name and split."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from tfrobust.core.storage.tables import Row, read_lines, read_table
from tfrobust.faults import Fault, UsageError, counted
from tfrobust.segmentation.data.files import relative
from tfrobust.segmentation.data.layouts.data_folders import DataFolders, some_of
from tfrobust.segmentation.data.layouts.folder_names import SPLITS, Split, meaning_of, normal
from tfrobust.segmentation.data.layouts.naming import shared_part, suffixes_of
from tfrobust.segmentation.data.layouts.path_index import PathIndex
from tfrobust.segmentation.data.layouts.tree import Folder, read_tree, stem_of
from tfrobust.segmentation.data.pairs import DatasetFiles, Pair

_USUAL_PLACES = ((), ("splits",), ("ImageSets",), ("ImageSets", "Segmentation"))
_OTHER_TASKS = ("main", "layout", "action")
_HEADER = re.compile(r"(?i)\W*(images?|img|files?|names?|paths?|ids?|samples?|cases?)")
_PRIORITY: tuple[Split, ...] = ("val", "test", "train")


class _Row(NamedTuple):
    """One line of a list. `spellings` are what in it may be the name, the likeliest first."""

    split: Split
    spellings: list[str]
    path: str
    line: int


def with_split_lists(
    dataset_files: DatasetFiles, data_folders: DataFolders, given: str | None
) -> DatasetFiles:
    """Returns the pairs in the splits that the `given` lists say, or those that are found."""
    if given is None:
        folders = _folders_of_lists(data_folders)
    elif os.path.isdir(given):
        folders = _folders_of_lists(
            dataclasses.replace(data_folders, labels=read_tree(given)), only=given
        )
        if not folders:
            raise UsageError(
                f"There is no train.txt, val.txt or test.txt in {given}. Check --splits."
            )
    else:
        folders = [{}]
    if not folders:
        return dataset_files
    names = _Names(dataset_files)
    fitting = []
    for files in folders:
        rows = _rows_of_lists(files) if files else _rows_of_table(str(given), names)
        if any(names.find(row) for row in rows):
            fitting.append(rows)
    if len(fitting) > 1:
        places = " and ".join(os.path.dirname(rows[0].path) for rows in fitting[:2])
        raise UsageError(
            f"{places} both hold split lists. Choose with --splits DIR, or --splits none."
        )
    if fitting:
        return _assigned(dataset_files, data_folders, fitting[0], names, is_given=given is not None)
    if given is not None:
        example = dataset_files.pairs[0].name.rpartition("/")[2]
        raise UsageError(
            f"No name in {given} is that of a sample, such as {example}. Check --splits."
        )
    shown = some_of([data_folders.shown(path) for path in folders[0].values()])
    line = f"Passed over, since no sample has their names: the split lists {shown}"
    return dataclasses.replace(dataset_files, lines=(*dataset_files.lines, line))


class _Names:
    """Finds pairs by the names of their files, and else as a spreadsheet may have changed those."""

    def __init__(self, dataset_files: DatasetFiles) -> None:
        self._exact, self._loose = PathIndex[Pair](), PathIndex[Pair]()
        for pair in dataset_files.pairs:
            image, mask = (
                stem_of(relative(path, dataset_files.root)) for path in (pair.image, pair.mask)
            )
            *folders, stem = image.split(os.sep)
            plain = [each for each in folders if not meaning_of(each).role or meaning_of(each).rest]
            for path in (image, pair.name, "/".join([*plain, stem])):
                self._exact.add(path, pair)
            others = [stem]
            if pair.annotation is None and (of_mask := os.path.basename(mask)) != stem:
                others += [of_mask, shared_part(stem, of_mask)]
            for name in filter(None, others):
                self._loose.add(_loosely("/".join([*plain, name])), pair)
            if plain:  # A folder for each sample.
                self._loose.add(_loosely("/".join(plain)), pair)

    def fit(self, rows: list[_Row]) -> tuple[bool, int]:
        """Ranks a column of a table. One that counts the rows may fit numbered files by chance."""
        texts = [row.spellings[0] for row in rows]
        counts_rows = any(texts == list(map(str, range(n, n + len(rows)))) for n in (0, 1))
        found = len({pair for row in rows for pair in self.find(row)})
        return bool(found) and not counts_rows, found

    def find(self, row: _Row) -> list[Pair]:
        """Returns the pairs that a row names: of several, those in its split's folder."""
        for index, spell in (self._exact, str), (self._loose, _loosely):
            for text in row.spellings:
                if found := index.find(spell(stem_of(text))):
                    return [pair for pair in found if pair.split == row.split] or found
        return []


def _loosely(name: str) -> str:
    name = unicodedata.normalize("NFKC", name).lower()
    return re.sub(r"(?<![^/])0+(?=\d+$)|(?<=\d)[.,]0$", "", name)


def _folders_of_lists(data_folders: DataFolders, only: str | None = None) -> list[dict[str, str]]:
    """Returns the lists of each folder that has some: VOC's for segmentation before any other."""
    trees = [data_folders.labels] if only else [*data_folders.trees, *_around(data_folders)]
    found: dict[Folder, dict[str, str]] = collections.defaultdict(dict)
    for folder in (each for tree in trees for each in tree.walk()):
        is_other_task = folder.name.lower() in _OTHER_TASKS and folder.path != only
        for name in () if is_other_task else folder.others:
            stem, extension = os.path.splitext(name.lower())
            part = _part_named(stem) if extension in (".txt", ".lst", ".csv") else None
            if part and (extension == ".txt" or part not in found[folder]):
                found[folder][part] = os.path.join(folder.path, name)
    first = [each for each in found if each.path == only]
    first = first or [each for each in found if each.name.lower() == "segmentation"]
    return [found[folder] for folder in first or found]


def _around(data_folders: DataFolders) -> Iterator[Folder]:
    """Yields the usual places of lists, which lie outside the folders of --images and --masks."""
    places = (os.path.join(data_folders.root, *parts) for parts in _USUAL_PLACES)
    listed = {folder.path for tree in data_folders.trees for folder in tree.walk()}
    above = [os.path.dirname(data_folders.labels.path)] * (
        data_folders.labels.path != data_folders.root
    )
    for path in dict.fromkeys([*places, *above]) if data_folders.named_images else ():
        if path not in listed:
            with contextlib.suppress(OSError):
                yield Folder(path, others=sorted(os.listdir(path)))


def _part_named(stem: str) -> str | None:
    if not stem.startswith(("train", "val", "test")):
        return None
    if re.fullmatch(r"train[_-]?val", stem):
        return "trainval"
    meaning = meaning_of(stem)
    return meaning.split if set(meaning.rest) <= {"list", "ids", "files", "split", "set"} else None


def _rows_of_lists(files: dict[str, str]) -> list[_Row]:
    paths = {split: files.get(split) for split in SPLITS}
    paths["train"] = paths["train"] or files.get("trainval")
    return [
        _Row(split, list(_spellings(text)), path, number)
        for split, path in paths.items()
        if path
        for number, text in read_lines(path, "split list").items()
    ]


def _spellings(line: str) -> Iterator[str]:
    """Yields the line, and then less and less of it: a name may hold spaces, and columns follow."""
    line = line.strip()
    ends = [found.start() for found in re.finditer(r"[\s,;|#]+", line[:1000])][:20]
    for end in (len(line), *reversed(ends)):
        yield line[:end].strip("\"'")
    yield from (
        word.strip("\"'") for word in re.split(r"[\s,;|]+", line)[1:2] if not word.isdigit()
    )


def _rows_of_table(path: str, names: _Names) -> list[_Row]:
    """Reads a table of name and split. Its columns are known by what they hold."""
    rows = read_table(path, "split table").rows
    counts = collections.Counter(
        column for row in rows for column, cell in enumerate(row.cells) if _split_named(cell)
    )
    if not counts:
        raise UsageError(
            f"{path} has no column of train, val and test. "
            "Give --splits a table of name and split, or a folder of lists."
        )
    column = counts.most_common(1)[0][0]
    named: list[tuple[Split, Row]] = []
    headers = []
    for row in rows:
        if split := _split_named(cell := row.cell(column)):
            named.append((split, row))
        elif not named:
            headers.append(row.cells)
        elif cell and row.cells not in headers:
            raise UsageError(f"{path}, line {row.line}: {cell!r} is none of train, val and test.")

    def with_names_in(cells: slice) -> list[_Row]:
        return [
            _Row(split, [" ".join(row.cells[cells]).lstrip("'")], path, row.line)
            for split, row in named
        ]

    # The names are in the column that fits best. Between spaces, a name may take several cells.
    choices = [slice(n, n + 1) for n in range(min(len(named[0][1].cells), 20)) if n != column]
    choices.append(slice(0, -1) if column else slice(1, None))
    return max(map(with_names_in, choices), key=names.fit)


def _split_named(cell: str) -> Split | None:
    meaning = meaning_of(cell)
    return None if meaning.rest or meaning.role else meaning.split


def _assigned(
    dataset_files: DatasetFiles,
    data_folders: DataFolders,
    rows: list[_Row],
    names: _Names,
    is_given: bool,
) -> DatasetFiles:
    """Gives each pair its split. Unless no list is for training, the unlisted are left out."""
    claims: dict[Pair, dict[Split, _Row]] = collections.defaultdict(dict)
    unknown = []
    for row in rows:
        found = names.find(row)
        unknown += [row] * (not found)
        for pair in found:
            claims[pair].setdefault(row.split, row)
    is_whole = any("train" in splits for splits in claims.values())
    pairs, faults = [], []
    for pair in dataset_files.pairs:
        listed = [split for split in _PRIORITY if split in claims.get(pair, ())]
        if listed or not is_whole:
            pairs.append(dataclasses.replace(pair, split=listed[0]) if listed else pair)
        lists = [os.path.basename(claims[pair][split].path) for split in listed]
        if len(listed) > 1 and not (
            listed[-1] == "train" and "val" in lists[-1] and len(listed) == 2
        ):
            message = f"it is listed for {' and '.join(listed)}, and is used for {listed[0]} alone"
            faults.append(
                Fault(
                    code="split_leak",
                    severity="warning",
                    stage="pair",
                    path=pair.image,
                    message=message,
                )
            )
    wanted = {
        normal(stem_of(re.split(r"[/\\]", s)[-1])): row for row in unknown for s in row.spellings
    }
    lost = {(row.path, row.line): row for row in unknown}
    left_out = len(dataset_files.pairs) - len(pairs)
    for fault in dataset_files.faults:
        stem = normal(stem_of(os.path.basename(fault.path or "")))
        beginnings = (stem, *(stem[: -len(end)] for end in suffixes_of(stem)))
        listing = next((wanted[each] for each in beginnings if each in wanted), None)
        if fault.code == "missing_mask" and listing:
            lost.pop((listing.path, listing.line), None)
        if fault.code == "missing_mask" and (listing.split == "test" if listing else is_whole):
            left_out += 1
        else:
            faults.append(fault)
    # A header is no name, and a list's first line may be one.
    if unknown := [
        row for row in lost.values() if row.line > 1 or not _HEADER.match(row.spellings[0])
    ]:
        message = f"no pair has the name {some_of([row.spellings[0][:60] for row in unknown])}"
        first = unknown[0]
        faults.append(
            Fault(
                code="unknown_name",
                severity="warning",
                stage="pair",
                path=first.path,
                item=first.line,
                message=message,
            )
        )
    files = some_of(list(dict.fromkeys(data_folders.shown(row.path) for row in rows)))
    lines = [f"Split lists: {files}" + ("" if is_given else ". --splits none turns them off")]
    if left_out:
        lines.append(
            f"Left out, since no list names them with a mask: {counted(left_out, 'image')}"
        )
    return dataclasses.replace(
        dataset_files,
        pairs=tuple(pairs),
        faults=tuple(faults),
        lines=(*dataset_files.lines, *lines),
    )
