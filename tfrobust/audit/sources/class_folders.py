"""A folder of images for each class, as `image_dataset_from_directory` reads them."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import os
from collections.abc import Sequence

from tfrobust.audit.sources.pairs import PairSource
from tfrobust.audit.sources.source import AuditedSample, Request, Source, label_counts
from tfrobust.faults import Fault, UsageError, counted
from tfrobust.segmentation.data import DatasetFiles, ProgressCallback, Split
from tfrobust.segmentation.data.files import both_ends, relative
from tfrobust.segmentation.data.formats.registry import HEAD_SIZE, identify
from tfrobust.segmentation.data.layouts.folder_names import SPLITS, meaning_of
from tfrobust.segmentation.data.layouts.mask_samples import sample_masks
from tfrobust.segmentation.data.layouts.tree import read_tree

_OF_TENSORFLOW = ("JPEG", "PNG", "GIF", "BMP")


def find(request: Request) -> Source | None:
    """Takes a folder with no masks, in which the images lie in folders of two names or more."""
    if request.options.layout.keys() != {"data"} or not os.path.isdir(request.data):
        return None
    top = os.path.abspath(request.data)
    try:
        if not request.files.unlabelled:
            return None
    except UsageError:  # Two classes may have files of the same names, as images and masks do.
        folders = [each for each in read_tree(top).walk() if each.images]
        if any(
            each.others for each in read_tree(top).walk() if not each.images and not each.children
        ):
            return None
        if len(folders) != 2 or any(sample_masks(each.files()).are_masks for each in folders):
            return None
    places = _places(read_tree(top).files(), top)
    names = {name for _, name in places.values()}
    if len(names) < 2 or any(meaning_of(name).role and not meaning_of(name).rest for name in names):
        return None
    return ClassFolderSource(request, top, places)


class ClassFolderSource(PairSource):
    """A file that TensorFlow cannot decode is an error, unless most are of its format."""

    noun = "image"
    has_masks = False

    def __init__(self, request: Request, root: str, places: dict[str, tuple[Split, str]]) -> None:
        super().__init__(request, DatasetFiles(root=root, unlabelled=tuple(places)))
        self._places = places

    def read(self, progress: ProgressCallback) -> list[AuditedSample]:
        samples = list(super().read(progress))
        formats = {s.id: identify(both_ends(s.id.files[0], HEAD_SIZE)) for s in samples if s.usable}
        usual = [
            name
            for name, n in collections.Counter(formats.values()).items()
            if n * 2 > len(formats)
        ]
        for sample in samples:
            sample.split, name = self._places[sample.id.files[0]]
            sample.labels = (name,)
            if sample.usable and formats[sample.id] not in (*_OF_TENSORFLOW, *usual):
                message = (
                    f"the file holds {formats[sample.id]} data, which TensorFlow cannot decode"
                )
                sample.faults += (
                    Fault(code="input_error", stage="decode", message=message).of(sample.id),
                )
                self.faults.append(sample.faults[-1])
        refused = {each.id.path for each in samples if not each.usable}
        self.faults = [
            dataclasses.replace(fault, label=self._places.get(fault.path or "", ("", None))[1])
            for fault in self.faults
            if fault.severity == "error" or fault.path not in refused
        ]
        counts = dict.fromkeys((name for _, name in self._places.values()), 0)
        counts |= collections.Counter(each.labels[0] for each in samples if each.usable)
        self.classes, self.details = label_counts(counts), {}
        sizes = collections.Counter(each.split for each in samples if each.usable)
        self.lines.insert(0, f"Layout: a folder for each of {counted(len(counts), 'class')}")
        self.lines.append(f"Splits: {', '.join(f'{sizes[s]:,} {s}' for s in SPLITS if s in sizes)}")
        return samples

    def counts(self, samples: Sequence[AuditedSample]) -> tuple[int, list[AuditedSample]]:
        return Source.counts(self, samples)


def _places(files: list[str], top: str) -> dict[str, tuple[Split, str]]:
    """Returns the split and the class of each image. Folders that hold everything do not count."""
    rows = {}
    for path in files:
        folders = relative(path, top).split(os.sep)[:-1]
        splits = [m.split for m in map(meaning_of, folders) if m.split and len(m.rest) < 2]
        names = [f for f in folders if not (meaning_of(f).split and len(meaning_of(f).rest) < 2)]
        if names:
            rows[path] = splits[-1] if splits else "train", names
    levels = zip(*(names for _, names in rows.values()), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    return {path: (split, names[shared]) for path, (split, names) in rows.items() if names[shared:]}
