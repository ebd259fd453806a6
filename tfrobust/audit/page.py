"""The HTML page of an audit."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from tfrobust.audit import AuditReport, group_findings
from tfrobust.core.storage import original_path
from tfrobust.faults import Fault
from tfrobust.segmentation.data import Crash, LabelScheme, Pair, map_isolated, read_preview
from tfrobust.segmentation.data.images import display
from tfrobust.segmentation.data.images.resizing import resize_nearest
from tfrobust.segmentation.reports.pages import data_uri, render

_CARDS_IN_A_GROUP = 12
_ROWS_IN_A_GROUP = 500
_EXAMPLES = 4
_SIDE = 200
_UNKNOWN_COLOUR = (255, 0, 255)


@dataclasses.dataclass(frozen=True)
class _Thumbnails:
    image: str | None = None
    overlay: str | None = None


def audit_page(report: AuditReport) -> str:
    """Returns one self-contained page: the classes, and the findings with pictures."""
    groups = group_findings(report.findings)
    pairs = {
        (path, pair.record if pair.record is not None and path == pair.mask else pair.slice): pair
        for pair in report.samples
        for path in pair.files
    }
    shown = {
        fault: pair
        for group in groups
        for fault in group.findings[:_CARDS_IN_A_GROUP]
        if (pair := _pair_of(fault, pairs))
    }
    faulty = {_pair_of(fault, pairs) for fault in report.errors}
    crashing = {fault.path for fault in report.errors if fault.code == "decoder_crash"}
    good = [p for p in report.samples if p not in faulty and crashing.isdisjoint(p.id.files)]
    examples = good[:: max(1, len(good) // _EXAMPLES)][:_EXAMPLES]
    thumbnails = _draw_all(list(dict.fromkeys([*shown.values(), *examples])), report)
    total = sum(each.pixels for each in report.classes) or 1
    return render(
        "audit.html",
        {
            "report": report,
            "root": original_path(report.root),
            "facts": [line.split(": ", 1) for line in report.lines],
            "classes": [
                (each, each.pixels / total, "#{:02x}{:02x}{:02x}".format(*colour))
                for each, colour in zip(report.classes, report.scheme.colours, strict=True)
            ],
            "largest": max((each.pixels for each in report.classes), default=0) or 1,
            "groups": groups,
            "cards": _CARDS_IN_A_GROUP,
            "rows": _ROWS_IN_A_GROUP,
            "thumbnails": {fault: thumbnails[pair] for fault, pair in shown.items()},
            "examples": [(pair, thumbnails[pair]) for pair in examples],
        },
    )


def _pair_of(fault: Fault, pairs: dict[tuple[str, int | None], Pair]) -> Pair | None:
    """Returns the files to show for a finding. One that crashes its decoder is not opened again."""
    if fault.path is None or fault.code in ("decoder_crash", "undeclared_class"):
        return None
    if fault.code == "missing_image":
        return Pair("", "", fault.path)
    whole = pairs.get((fault.path, None)) or pairs.get((fault.path, 0)) or Pair("", fault.path, "")
    return pairs.get((fault.path, fault.item), whole)


def _draw_all(pairs: list[Pair], report: AuditReport) -> dict[Pair, _Thumbnails]:
    draw = functools.partial(_draw, scheme=report.scheme, max_pixels=report.limits.max_pixels)
    return {
        pairs[position]: _Thumbnails() if isinstance(result, Crash) else result
        for position, result in map_isolated(draw, pairs, timeout=report.limits.decode_timeout)
    }


def _draw(pair: Pair, *, scheme: LabelScheme, max_pixels: int) -> _Thumbnails:
    """Draws the image, and the mask over it. A mask that does not fit its image stands alone."""
    preview = read_preview(pair, scheme, max_pixels)
    picture = None if preview.image is None else display.displayable(_small(preview.image))
    image = None if picture is None else data_uri(picture)
    if preview.mask is None:
        return _Thumbnails(image)
    fits = preview.image is not None and preview.image.shape[:2] == preview.mask.shape
    if picture is not None and fits:
        painted = display.overlay(picture, _small(preview.mask), scheme.colours)
    else:
        painted = display.coloured(_small(preview.mask), scheme.colours)
    if preview.unknown is not None:
        painted[_small(preview.unknown)] = _UNKNOWN_COLOUR
    return _Thumbnails(image, data_uri(painted))


def _small(array: np.ndarray) -> np.ndarray:
    scale = _SIDE / max(array.shape[:2])
    height, width = (max(1, round(side * scale)) for side in array.shape[:2])
    return resize_nearest(array, (height, width))
