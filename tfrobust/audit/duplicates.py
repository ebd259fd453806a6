"""Finds samples that have the same input, and pictures that are nearly the same."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterable, Iterator, Sequence

from tfrobust.audit.sources.source import AuditedSample, common_folder
from tfrobust.faults import Fault, SampleId
from tfrobust.segmentation.data.images.near_duplicates import near_copies
from tfrobust.segmentation.data.layouts.folder_names import SPLITS

_MOST_RELATED = 20


def find_duplicates(samples: Iterable[AuditedSample], *, has_masks: bool = True) -> Iterator[Fault]:
    """Yields a warning for each copy: `split_leak` if its original is in another split.

    Unless labels are masks, a copy with another label is a `label_conflict`.

    Blank images are all alike, and have a warning of their own, so they are left out.
    """
    alike: dict[bytes, list[AuditedSample]] = collections.defaultdict(list)
    for each in samples:
        if each.digest and not any(fault.code == "constant_image" for fault in each.faults):
            alike[each.digest].append(each)
    for group in alike.values():
        original, *copies = _training_first(group)
        some = [original, *copies[:_MOST_RELATED]]
        for copy in copies:
            leaks = copy.split != original.split
            message = f"the same {'pixels' if copy.id.path else 'input'} as {_name(original, copy)}"
            message += f", which is in {original.split}" * leaks
            related = dict.fromkeys(e.id.path for e in some if e.id.path != copy.id.path)
            code = "split_leak" if leaks else "duplicate"
            if not has_masks and copy.labels != original.labels and copy.labels and original.labels:
                code, labels = "label_conflict", (", ".join(e.labels) for e in (copy, original))
                message += ". This is labelled {}, and that {}".format(*labels)
            yield _warning(code, copy, related, message)


def find_near_duplicates(samples: Sequence[AuditedSample]) -> Iterator[Fault]:
    """Yields a warning for each picture that is nearly another, and is no exact copy."""
    originals = {each.digest: each for each in reversed(_training_first(samples))}
    kept = [each for each in samples if each.sketch and originals[each.digest] is each]
    splits = [each.held_out or each.split for each in kept]
    files = [each.id.path for each in kept]
    for copy, original in near_copies([each.sketch for each in kept], splits, files).items():
        message = f"nearly the same picture as {_name(kept[original], kept[copy])}"
        if splits[copy] != splits[original]:
            message += f", which is in {splits[original]} while this is in {splits[copy]}"
        yield _warning("near_duplicate", kept[copy], [kept[original].id.path], message)


def _training_first(samples: Iterable[AuditedSample]) -> list[AuditedSample]:
    return sorted(samples, key=lambda each: SPLITS.index(each.split))


def _name(sample: AuditedSample, copy: AuditedSample) -> SampleId:
    """Returns a sample as seen from the folder that holds both it and its copy."""
    path, shared = sample.id.path, common_folder([sample.id.path, copy.id.path])
    return SampleId(path and path.removeprefix(os.path.join(shared, "")), sample.id.item)


def _warning(code: str, copy: AuditedSample, related: Iterable[str | None], message: str) -> Fault:
    return Fault(
        code=code,
        severity="warning",
        stage="check",
        path=copy.id.path,
        item=copy.id.item,
        related=tuple(filter(None, related)),
        message=message,
    )
