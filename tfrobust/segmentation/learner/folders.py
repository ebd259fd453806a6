"""Finds and surveys the folders that a configuration names. Nothing here loads TensorFlow."""

from __future__ import annotations

import contextlib
import csv
import functools
import hashlib
import io
import os
from pathlib import Path

from tfrobust.core.liveness import watch
from tfrobust.core.storage import local_copy
from tfrobust.faults import with_paths
from tfrobust.segmentation.data import (
    DEFAULT_MAX_PIXELS,
    DatasetFiles,
    DatasetSummary,
    Exclusions,
    ImageFormat,
    LabelOptions,
    LabelScheme,
    ReadLimits,
    SplitOptions,
    discover,
    read_exclusions,
    read_listed,
    survey_dataset,
)
from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.files import read_bytes, relative
from tfrobust.segmentation.data.options import EDITION
from tfrobust.segmentation.data.tables import as_cell
from tfrobust.segmentation.learner.config import DATA_KEYS, LearnerConfig


def find_dataset_files(config: LearnerConfig, edition: int = EDITION) -> DatasetFiles:
    """Returns the pairs, having fetched what is remote."""
    places = {key: _local(getattr(config, key)) for key in DATA_KEYS}
    return discover(places.pop("data"), **places, mask_suffix=config.mask_suffix, edition=edition)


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
    for path in dict.fromkeys(path for pair in dataset_files.pairs for path in pair.files):
        digest.update(os.fsencode(shown(path)))
        with contextlib.suppress(OSError):
            status = os.stat(path)
            digest.update(b"\0%d %d %d" % (status.st_size, status.st_mtime_ns, status.st_mode))
    if (audit := _local(config.exclude)) is not None:
        with contextlib.suppress(OSError):
            digest.update(audit.read_bytes())
    return digest.hexdigest()


def splits_table(survey: DatasetSummary) -> bytes:
    """Returns which sample went where, as a table that `--splits` reads."""
    rows = [(each.pair, "yes") for each in survey.pairs] + [(p, "no") for p in survey.rejected]
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(("name", "split", "item", "usable"))
    for pair, usable in sorted(rows, key=lambda row: (row[0].name, row[0].slice or 0)):
        writer.writerow((as_cell(pair.name), pair.split, pair.slice, usable))
    return table.getvalue().encode(errors="replace")


def run_survey(
    dataset_files: DatasetFiles,
    config: LearnerConfig,
    *,
    scheme: LabelScheme | None,
    image_format: ImageFormat | None,
    split_options: SplitOptions,
) -> DatasetSummary:
    """Surveys `dataset_files`. A pair that `config.exclude` names is rejected."""
    return survey_dataset(
        dataset_files,
        labels=LabelOptions(
            classes=_local(config.classes), ignore_label=config.ignore_label, binary=config.binary
        ),
        limits=limits_of(config),
        exclude=_exclusions(_local(config.exclude), dataset_files),
        split_options=split_options,
        scheme=scheme,
        image_format=image_format,
        progress=lambda _done, _total: watch.beat(),
    )


def _exclusions(path: Path | None, dataset_files: DatasetFiles) -> Exclusions | None:
    """Reads an audit, or else a list of samples."""
    if path is None:
        return None
    is_audit = path.suffix.lower() == ".json"
    with contextlib.suppress(BadFileError):  # Either reader says why.
        is_audit |= read_bytes(str(path), 16).lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{")
    return read_exclusions(path) if is_audit else read_listed(str(path), dataset_files)


def _local(location: str | None) -> Path | None:
    return None if location is None else local_copy(location)
