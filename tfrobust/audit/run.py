"""The audit of a data set, from its source to its report."""

from __future__ import annotations

import collections
import os
from typing import Any

from tfrobust.audit.duplicates import find_duplicates, find_near_duplicates
from tfrobust.audit.outliers import find_outliers
from tfrobust.audit.progress import progress_bar
from tfrobust.audit.report import AuditReport
from tfrobust.audit.sources import source_for
from tfrobust.audit.sources.source import AuditedSample, Request
from tfrobust.core.storage.excluded import Excluded, read_excluded
from tfrobust.faults import Fault, SampleId
from tfrobust.faults.bias import Outcome, biased_losses
from tfrobust.segmentation.data import (
    DEFAULT_DECODE_TIMEOUT,
    DEFAULT_MAX_PIXELS,
    DataOptions,
    PathLike,
    ReadLimits,
)
from tfrobust.segmentation.data.layouts.folder_names import SPLITS

_EXAMPLES = 4
_COPY_CODES = ("duplicate", "near_duplicate", "split_leak", "label_conflict")


def audit_dataset(
    root: Any = None,
    *,
    images: PathLike | None = None,
    masks: PathLike | None = None,
    classes: PathLike | None = None,
    ignore_label: int | str | None = None,
    binary: bool = False,
    mask_suffix: str | None = None,
    label_field: str | None = None,
    task: str | None = None,
    splits: PathLike | None = None,
    regions: PathLike | None = None,
    val_fraction: float | None = None,
    group_by: str | None = None,
    fold: str | None = None,
    exclude: Excluded = None,
    max_pixels: int = DEFAULT_MAX_PIXELS,
    decode_timeout: float = DEFAULT_DECODE_TIMEOUT,
    jobs: int | None = None,
) -> AuditReport:
    """Reads every sample in full, and reports the classes and all that is wrong.

    ```python
    report = audit_dataset("samples/nuclei")
    print(report)
    bad_files = [fault.path for fault in report.errors]
    ```

    Args:
        root: A folder or URL of images with masks, of class folders or of TFRecord files. Or
            anything that `fit_robust` takes as one argument, or a tuple of arrays.
        images: The folder of images, in place of `root`.
        masks: The folder of masks or an annotation file, or a folder's name in each split.
        classes: A class list. By default, the one at the root, if any.
        ignore_label: The mask value or colour that means unlabelled.
        binary: Whether every non-zero value is foreground.
        mask_suffix: What a mask's name adds to its image's. By default, it is inferred.
        label_field: The attribute of a vector file, or the column of a table, that gives the class.
        task: `semantic`, `multilabel` or `objects`.
        splits: A folder of split lists, a table of name and split, or `none` to use no list.
        regions: The folder of field-of-view masks, or its name in each split.
        val_fraction: The share to hold out where there is no validation split.
        group_by: A regular expression. Paths with the same first group stay on one side.
        fold: `K/N`, to validate on the K-th of N parts.
        exclude: A fault log, an audit, the file of either, or paths: the samples to leave out.
        max_pixels: The size past which an image is refused, before it is decoded.
        decode_timeout: The seconds after which the decoding of a pair counts as hung.
        jobs: The number of processes. By default, one for each core.

    Raises:
        UsageError: The layout or the labels are unclear, or are not supported.
    """
    is_path = root is None or isinstance(root, str | os.PathLike)
    options = DataOptions.of(locals() | {"data": root if is_path else None})
    return _audit(
        Request(
            data=options.layout.get("data") if is_path else root,
            options=options,
            exclude=read_excluded(exclude),
            limits=ReadLimits(max_pixels=max_pixels, decode_timeout=decode_timeout),
            jobs=jobs,
        )
    )


def _audit(request: Request) -> AuditReport:
    source = source_for(request)
    with progress_bar("Decoding") as progress:
        samples = list(source.read(progress))
    total, usable = source.counts(samples)
    findings = [
        *source.faults,
        *find_duplicates(samples, has_masks=source.has_masks),
        *find_near_duplicates(samples),
    ]
    findings += find_outliers(samples)
    outcomes = [Outcome(each.id, not each.usable, each.labels) for each in samples]
    are_slices = source.noun == "pair" and any(each.id.item is not None for each in samples)
    noun = "label" if source.noun in ("sample", "record") and not source.has_masks else "class"
    findings += biased_losses(outcomes, noun=noun, by_file=are_slices)
    splits = collections.Counter(each.held_out or each.split for each in usable)
    good = [each.id for each in samples if each.usable]
    return AuditReport(
        root=source.root,
        pairs=total,
        usable=len(usable),
        classes=source.classes,
        findings=sorted(findings, key=lambda fault: (fault.severity, fault.path or "")),
        splits={name: splits[name] for name in SPLITS if name in splits},
        lines=tuple(source.lines),
        limits=request.limits,
        source=source,
        twins=_twins(findings, samples),
        examples=good[:: max(1, len(good) // _EXAMPLES)][:_EXAMPLES],
        **source.details,
    )


def _twins(findings: list[Fault], samples: list[AuditedSample]) -> dict[Fault, SampleId]:
    """Returns, for each copy, a sample that it repeats."""
    copies = {SampleId(f.path, f.item): f for f in findings if f.code in _COPY_CODES and f.path}
    own = {SampleId(*each.id[:2]): each.digest for each in samples if copies}
    originals = {digest: sample for sample, digest in reversed(own.items()) if sample not in copies}
    return {
        fault: twin
        for sample, fault in copies.items()
        if (
            twin := originals.get(own.get(sample, b""))
            or (fault.related and SampleId(fault.related[0]))
        )
    }
