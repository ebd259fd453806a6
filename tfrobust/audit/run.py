"""The audit of a data set, from its folder to its report."""

from __future__ import annotations

import collections

from tfrobust.audit.duplicates import find_duplicates, find_near_duplicates
from tfrobust.audit.outliers import find_outliers
from tfrobust.audit.progress import progress_bar
from tfrobust.audit.report import AuditReport, ClassCount
from tfrobust.core.storage import local_copy
from tfrobust.segmentation.data import (
    DEFAULT_DECODE_TIMEOUT,
    DEFAULT_MAX_PIXELS,
    LabelOptions,
    PathLike,
    ReadLimits,
    SplitOptions,
    describe_splits,
    discover,
    scan_dataset,
)
from tfrobust.segmentation.data.layouts.folder_names import SPLITS
from tfrobust.segmentation.data.splits.holdout import divide
from tfrobust.segmentation.data.survey.digests import digests_of


def audit_dataset(
    root: PathLike | None = None,
    *,
    images: PathLike | None = None,
    masks: PathLike | None = None,
    classes: PathLike | None = None,
    ignore_label: int | str | None = None,
    binary: bool = False,
    mask_suffix: str | None = None,
    splits: PathLike | None = None,
    regions: PathLike | None = None,
    val_fraction: float | None = None,
    group_by: str | None = None,
    fold: str | None = None,
    max_pixels: int = DEFAULT_MAX_PIXELS,
    decode_timeout: float = DEFAULT_DECODE_TIMEOUT,
    jobs: int | None = None,
) -> AuditReport:
    """Decodes every image and mask in full, and reports the classes and all that is wrong.

    ```python
    report = audit_dataset("samples/nuclei")
    print(report)
    bad_files = [fault.path for fault in report.errors]
    ```

    Args:
        root: The data set's folder or URL. Its layout is detected.
        images: The folder of images, in place of `root`.
        masks: The folder of masks or an annotation file, or a folder's name in each split.
        classes: A class list. By default, the one at the root, if any.
        ignore_label: The mask value or colour that means unlabelled.
        binary: Whether every non-zero value is foreground.
        mask_suffix: What a mask's name adds to its image's. By default, it is inferred.
        splits: A folder of split lists, a table of name and split, or `none` to use no list.
        regions: The folder of field-of-view masks, or its name in each split.
        val_fraction: The share to hold out where there is no validation split.
        group_by: A regular expression. Paths with the same first group stay on one side.
        fold: `K/N`, to validate on the K-th of N parts.
        max_pixels: The size past which an image is refused, before it is decoded.
        decode_timeout: The seconds after which the decoding of a pair counts as hung.
        jobs: The number of processes. By default, one for each core.

    Raises:
        UsageError: The layout or the labels are unclear, or are not supported.
    """
    limits = ReadLimits(max_pixels=max_pixels, decode_timeout=decode_timeout)
    split_options = SplitOptions(val_fraction=val_fraction, group_by=group_by, fold=fold)
    root, images, masks, classes, splits, regions = (
        None if path is None else local_copy(path)
        for path in (root, images, masks, classes, splits, regions)
    )
    labels = LabelOptions(classes=classes, ignore_label=ignore_label, binary=binary)
    dataset_files = discover(
        root, images=images, masks=masks, mask_suffix=mask_suffix, splits=splits, regions=regions
    )
    with progress_bar("Decoding") as progress:
        result = scan_dataset(
            dataset_files, labels=labels, limits=limits, jobs=jobs, progress=progress
        )

    scheme = result.scheme
    paired = [each for each in result.verdicts if each.pair.mask]
    usable = [each for each in paired if each.usable]
    pixels: collections.Counter[int] = collections.Counter()
    for each in usable:
        pixels.update(each.class_pixels)
    division = divide(
        [each.pair for each in usable],
        [each.pair for each in paired if not each.usable],
        split_options,
        lambda: digests_of(usable, result.inspector, max_pixels),
    )
    lines = list(dataset_files.lines)
    if paired:
        sizes = describe_splits(division.usable, held_out=bool(division.how), how=division.how)
        lines += [*result.lines, *division.lines, sizes]
    elif any(each.found.image for each in result.verdicts):
        lines.append(result.lines[0])
    findings = [*result.faults, *division.faults, *find_duplicates(result.verdicts)]
    findings += find_near_duplicates(result.verdicts, [*division.usable, *division.unusable])
    findings += find_outliers(result.verdicts, result.image_format)
    splits_of = collections.Counter(pair.split for pair in division.usable)
    counts = enumerate(zip(scheme.names, scheme.sources, strict=True))
    return AuditReport(
        root=dataset_files.root,
        pairs=len(paired),
        usable=len(usable),
        classes=[ClassCount(name, source, pixels[index]) for index, (name, source) in counts],
        findings=sorted(findings, key=lambda fault: (fault.severity, fault.path or "")),
        splits={name: splits_of[name] for name in SPLITS if name in splits_of},
        lines=tuple(lines),
        scheme=scheme,
        image_format=result.image_format,
        limits=limits,
        samples=[each.pair for each in result.verdicts],
    )
