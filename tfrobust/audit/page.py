"""The HTML page of an audit."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfrobust.audit.report import AuditReport, group_findings
from tfrobust.audit.thumbnails import Thumbnails
from tfrobust.core.storage import original_path
from tfrobust.faults import Fault, SampleId
from tfrobust.segmentation.data import LabelScheme
from tfrobust.segmentation.reports.pages import data_uri, render

_CARDS_IN_A_GROUP = 12
_ROWS_IN_A_GROUP = 500


def audit_page(report: AuditReport) -> str:
    """Returns one self-contained page: the classes, and the findings with pictures."""
    total, count = sum(each.pixels for each in report.classes) or 1, len(report.classes)
    colours = (
        report.scheme or LabelScheme(names=("",) * (count + 1), labels=(*range(count + 1),))
    ).colours
    return findings_page(
        report.findings,
        report.source.thumbnails,
        twins=report.twins,
        examples=report.examples,
        title="Data audit",
        root=original_path(report.root),
        shorten=report.shorten,
        headline=report.headline,
        lines=report.lines,
        unit="Pixels" if report.source.has_masks else "Samples",
        classes=[
            (each, each.pixels / total, "#{:02x}{:02x}{:02x}".format(*colour))
            for each, colour in zip(report.classes, colours[len(colours) - count :], strict=True)
        ],
    )


def findings_page(
    findings: Sequence[Fault],
    draw: Callable[[Sequence[SampleId]], Mapping[SampleId, Thumbnails]],
    *,
    twins: Mapping[Fault, SampleId],
    examples: Sequence[SampleId],
    lines: Sequence[str],
    **context: Any,
) -> str:
    """Returns a page of faults by cause, with whatever `draw` can show of the first of each."""
    groups = group_findings(findings)
    shown = {
        fault: SampleId(fault.path, fault.item, fault.related)
        for group in groups
        for fault in group.findings[:_CARDS_IN_A_GROUP]
        if fault.path
    }
    shown |= {fault: SampleId(fault.path, fault.item) for fault in shown if fault in twins}
    drawn = draw([*shown.values(), *(twins[f] for f in shown if f in twins), *examples])

    def pictures(*panels: np.ndarray | None) -> list[str]:
        return [data_uri(each) for each in panels if each is not None]

    def of(sample: SampleId) -> Thumbnails:
        return drawn.get(sample, Thumbnails())

    thumbnails = {
        fault: pictures(
            of(sample).image, of(twins[fault]).image if fault in twins else of(sample).mask
        )
        for fault, sample in shown.items()
    }
    context |= {
        "facts": [line.split(": ", 1) for line in lines],
        "groups": groups,
        "cards": _CARDS_IN_A_GROUP,
        "rows": _ROWS_IN_A_GROUP,
        "thumbnails": thumbnails,
        "examples": [(each, found) for each in examples if (found := pictures(*of(each)))],
        "place": lambda fault: SampleId(context["shorten"](fault.path) or None, fault.item),
    }
    return render("audit.html", context, package=__package__)
