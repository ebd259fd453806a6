"""Finds and surveys the folders that a configuration names. Nothing here loads TensorFlow."""

from __future__ import annotations

import contextlib
import csv
import functools
import hashlib
import io
import os
from pathlib import Path

from tfrobust.corpus import (
    DEFAULT_MAX_PIXELS,
    Corpus,
    Exclusions,
    ImageFormat,
    LabelOptions,
    LabelScheme,
    ReadLimits,
    Survey,
    discover,
    read_exclusions,
    read_listed,
    survey_corpus,
)
from tfrobust.corpus.files import read_bytes, relative
from tfrobust.corpus.options import EDITION
from tfrobust.corpus.refusal import Refusal
from tfrobust.corpus.text import as_cell
from tfrobust.faults import with_paths
from tfrobust.learner.config import DATA_KEYS, LearnerConfig
from tfrobust.liveness import watch
from tfrobust.storage import local_copy


def find_corpus(config: LearnerConfig, edition: int = EDITION) -> Corpus:
    """Returns the pairs, having fetched what is remote."""
    places = {key: _local(getattr(config, key)) for key in DATA_KEYS}
    return discover(places.pop("data"), **places, mask_suffix=config.mask_suffix, edition=edition)


def limits_of(config: LearnerConfig) -> ReadLimits:
    """Returns the most that one file may cost."""
    return ReadLimits(max_pixels=config.max_pixels or DEFAULT_MAX_PIXELS)


def stamp_of(corpus: Corpus, config: LearnerConfig) -> str:
    """Returns a digest that changes whenever a survey of `corpus` might, but not with a move."""
    shown = functools.partial(relative, top=corpus.root)
    faults = [with_paths(fault, shown) for fault in corpus.faults]
    splits = [pair.split for pair in corpus.pairs]
    digest = hashlib.sha256(repr((faults, splits, config.max_pixels)).encode())
    for path in dict.fromkeys(path for pair in corpus.pairs for path in pair.files):
        digest.update(os.fsencode(shown(path)))
        with contextlib.suppress(OSError):
            status = os.stat(path)
            digest.update(b"\0%d %d %d" % (status.st_size, status.st_mtime_ns, status.st_mode))
    if (audit := _local(config.exclude)) is not None:
        with contextlib.suppress(OSError):
            digest.update(audit.read_bytes())
    return digest.hexdigest()


def splits_table(survey: Survey) -> bytes:
    """Returns which sample went where, as a table that `--splits` reads."""
    rows = [(each.pair, "yes") for each in survey.pairs] + [(p, "no") for p in survey.rejected]
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(("name", "split", "item", "usable"))
    for pair, usable in sorted(rows, key=lambda row: (row[0].name, row[0].slice or 0)):
        writer.writerow((as_cell(pair.name), pair.split, pair.slice, usable))
    return table.getvalue().encode(errors="replace")


def run_survey(
    corpus: Corpus,
    config: LearnerConfig,
    *,
    scheme: LabelScheme | None,
    image_format: ImageFormat | None,
) -> Survey:
    """Surveys `corpus`. A pair that `config.exclude` names is rejected."""
    return survey_corpus(
        corpus,
        labels=LabelOptions(
            classes=_local(config.classes), ignore_label=config.ignore_label, binary=config.binary
        ),
        limits=limits_of(config),
        exclude=_exclusions(_local(config.exclude), corpus),
        split_options=config.split_options(),
        scheme=scheme,
        image_format=image_format,
        progress=lambda _done, _total: watch.beat(),
    )


def _exclusions(path: Path | None, corpus: Corpus) -> Exclusions | None:
    """Reads an audit, or else a list of samples."""
    if path is None:
        return None
    is_audit = path.suffix.lower() == ".json"
    with contextlib.suppress(Refusal):  # Either reader says why.
        is_audit |= read_bytes(str(path), 16).lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{")
    return read_exclusions(path) if is_audit else read_listed(str(path), corpus)


def _local(location: str | None) -> Path | None:
    return None if location is None else local_copy(location)
