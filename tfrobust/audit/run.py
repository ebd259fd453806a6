"""The audit of a data set, from its folder to its report."""

from __future__ import annotations

import collections

from tfrobust.audit.duplicates import find_duplicates
from tfrobust.audit.progress import progress_bar
from tfrobust.audit.report import AuditReport, ClassCount
from tfrobust.corpus import (
    DEFAULT_DECODE_TIMEOUT,
    DEFAULT_MAX_PIXELS,
    LabelOptions,
    PathLike,
    ReadLimits,
    describe_splits,
    discover,
    hold_out,
    scan_corpus,
)
from tfrobust.storage import local_copy


def audit_dataset(
    root: PathLike | None = None,
    *,
    images: PathLike | None = None,
    masks: PathLike | None = None,
    classes: PathLike | None = None,
    ignore_label: int | None = None,
    binary: bool = False,
    mask_suffix: str | None = None,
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
        masks: The folder of masks, likewise.
        classes: A class list. By default, the one at the root, if any.
        ignore_label: The mask value that means unlabelled.
        binary: Whether every non-zero value is foreground.
        mask_suffix: What a mask's name adds to its image's. By default, it is inferred.
        max_pixels: The size past which an image is refused, before it is decoded.
        decode_timeout: The seconds after which the decoding of a pair counts as hung.
        jobs: The number of processes. By default, one for each core.

    Raises:
        UsageError: The layout or the labels are unclear, or are not supported.
    """
    limits = ReadLimits(max_pixels=max_pixels, decode_timeout=decode_timeout)
    root, images, masks, classes = (
        None if path is None else local_copy(path) for path in (root, images, masks, classes)
    )
    labels = LabelOptions(classes=classes, ignore_label=ignore_label, binary=binary)
    corpus = discover(root, images=images, masks=masks, mask_suffix=mask_suffix)
    with progress_bar("Decoding") as progress:
        result = scan_corpus(corpus, labels=labels, limits=limits, jobs=jobs, progress=progress)

    scheme = result.scheme
    paired = [each for each in result.verdicts if each.pair.mask]
    usable = [each for each in paired if each.usable]
    pixels: collections.Counter[int] = collections.Counter()
    for each in usable:
        pixels.update(each.class_pixels)
    lines = list(corpus.lines)
    if any(each.found.image for each in result.verdicts):
        lines.append(f"Images: {result.image_format}")
    if paired:
        found = [each.pair for each in usable]
        split = hold_out(found)
        lines += [f"Labels: {scheme}", describe_splits(split, held_out=split != found)]
    findings = [*result.faults, *find_duplicates(result.verdicts)]
    counts = enumerate(zip(scheme.names, scheme.sources, strict=True))
    return AuditReport(
        root=corpus.root,
        pairs=len(paired),
        usable=len(usable),
        classes=[ClassCount(name, source, pixels[index]) for index, (name, source) in counts],
        findings=sorted(findings, key=lambda fault: (fault.severity, fault.path or "")),
        lines=tuple(lines),
        scheme=scheme,
        image_format=result.image_format,
        limits=limits,
        samples=[each.pair for each in result.verdicts],
    )
