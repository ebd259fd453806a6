"""Finds and surveys the folders that a configuration names. Nothing here loads TensorFlow."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from tfrobust.corpus import (
    DEFAULT_MAX_PIXELS,
    Corpus,
    ImageFormat,
    LabelOptions,
    LabelScheme,
    ReadLimits,
    Survey,
    discover,
    read_exclusions,
    survey_corpus,
)
from tfrobust.learner.config import DATA_KEYS, LearnerConfig
from tfrobust.liveness import watch
from tfrobust.storage import local_copy


def find_corpus(config: LearnerConfig) -> Corpus:
    """Returns the pairs, having fetched what is remote."""
    root, images, masks, val_images, val_masks = (_local(getattr(config, k)) for k in DATA_KEYS)
    return discover(
        root,
        images=images,
        masks=masks,
        val_images=val_images,
        val_masks=val_masks,
        mask_suffix=config.mask_suffix,
    )


def limits_of(config: LearnerConfig) -> ReadLimits:
    """Returns the most that one file may cost."""
    return ReadLimits(max_pixels=config.max_pixels or DEFAULT_MAX_PIXELS)


def stamp_of(corpus: Corpus, config: LearnerConfig) -> str:
    """Returns a digest that changes whenever a survey of `corpus` might."""
    digest = hashlib.sha256(repr((corpus.faults, config.max_pixels)).encode())
    paths = [path for pair in corpus.pairs for path in (pair.image, pair.mask)]
    for path in filter(None, [*paths, _local(config.exclude)]):
        digest.update(os.fsencode(path))
        with contextlib.suppress(OSError):
            status = os.stat(path)
            digest.update(b"\0%d %d %d" % (status.st_size, status.st_mtime_ns, status.st_mode))
    return digest.hexdigest()


def run_survey(
    corpus: Corpus,
    config: LearnerConfig,
    *,
    scheme: LabelScheme | None,
    image_format: ImageFormat | None,
) -> Survey:
    """Surveys `corpus`. A pair that `config.exclude` names is rejected, as the audit says."""
    audit = _local(config.exclude)
    return survey_corpus(
        corpus,
        labels=LabelOptions(
            classes=_local(config.classes), ignore_label=config.ignore_label, binary=config.binary
        ),
        limits=limits_of(config),
        exclude=None if audit is None else read_exclusions(audit),
        scheme=scheme,
        image_format=image_format,
        progress=lambda _done, _total: watch.beat(),
    )


def _local(location: str | None) -> Path | None:
    return None if location is None else local_copy(location)
