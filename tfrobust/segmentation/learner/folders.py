"""The folders that a configuration names, and whether they have changed."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os

from tfrobust.core.storage.excluded import read_excluded
from tfrobust.core.storage.tables import as_cell, table_bytes
from tfrobust.faults import with_paths
from tfrobust.segmentation.data import (
    DEFAULT_MAX_PIXELS,
    DatasetFiles,
    DatasetSummary,
    ReadLimits,
)
from tfrobust.segmentation.data.data_options import (
    DataOptions,
)
from tfrobust.segmentation.data.files import relative
from tfrobust.segmentation.data.formats.registry import is_volume
from tfrobust.segmentation.data.layouts.tree import read_tree
from tfrobust.segmentation.learner.config import (
    LearnerConfig,
)


def options_of(config: LearnerConfig) -> DataOptions:
    """Returns how the data is read, having fetched what is remote."""
    return DataOptions.of(
        config.model_dump() | ({"fold": f"1/{config.folds}"} if config.folds else {})
    )


def limits_of(config: LearnerConfig) -> ReadLimits:
    """Returns the most that one file, and an outage, may cost."""
    return ReadLimits(
        max_pixels=config.max_pixels or DEFAULT_MAX_PIXELS, outage_seconds=config.outage_seconds
    )


def stamp_of(dataset_files: DatasetFiles, config: LearnerConfig) -> str:
    """Returns a digest that changes whenever a survey of these files might, unless they moved."""
    shown = functools.partial(relative, top=dataset_files.root)
    faults = [with_paths(fault, shown) for fault in dataset_files.faults]
    splits = [pair.split for pair in dataset_files.pairs]
    digest = hashlib.sha256(repr((faults, splits, config.max_pixels)).encode())
    paths = dict.fromkeys(path for pair in dataset_files.pairs for path in pair.files)
    for path in (file for each in paths for file in _files_in(each)):
        digest.update(os.fsencode(shown(path)))
        with contextlib.suppress(OSError):
            status = os.stat(path)
            digest.update(b"\0%d %d %d" % (status.st_size, status.st_mtime_ns, status.st_mode))
    if (excluded := read_excluded(config.exclude)) is not None:
        named = [(each.path, each.item) for each in excluded.errors], excluded.listed
        digest.update(repr(named).encode())
    return digest.hexdigest()


def splits_table(survey: DatasetSummary) -> bytes:
    """Returns which sample went where, as a table that `--splits` reads."""
    rows = [(each.pair, "yes") for each in survey.pairs] + [(p, "no") for p in survey.rejected]
    rows.sort(key=lambda row: (row[0].name, row[0].slice or 0))
    cells = [(as_cell(pair.name), pair.split, pair.slice, usable) for pair, usable in rows]
    return table_bytes([("name", "split", "item", "usable"), *cells])


def _files_in(path: str) -> list[str]:
    """Returns a file, or the slices of a DICOM series."""
    return read_tree(path).files() if is_volume(path) and os.path.isdir(path) else [path]
