"""The HTML page of an audit."""

from __future__ import annotations

from tfrobust.audit.report import AuditReport, group_findings
from tfrobust.core.storage import original_path
from tfrobust.faults import SampleId
from tfrobust.segmentation.reports.pages import data_uri, render

_CARDS_IN_A_GROUP = 12
_ROWS_IN_A_GROUP = 500


def audit_page(report: AuditReport) -> str:
    """Returns one self-contained page: the classes, and the findings with pictures."""
    groups = group_findings(report.findings)
    shown = {
        fault: SampleId(fault.path, fault.item)
        for group in groups
        for fault in group.findings[:_CARDS_IN_A_GROUP]
    }
    drawn = report.source.thumbnails([*shown.values(), *report.examples])
    pictures = {
        sample: [None if each is None else data_uri(each) for each in thumbnails]
        for sample, thumbnails in drawn.items()
    }
    total = sum(each.pixels for each in report.classes) or 1
    colours = report.scheme.colours if report.scheme else ()
    return render(
        "audit.html",
        {
            "report": report,
            "root": original_path(report.root),
            "facts": [line.split(": ", 1) for line in report.lines],
            "classes": [
                (each, each.pixels / total, "#{:02x}{:02x}{:02x}".format(*colour))
                for each, colour in zip(report.classes, colours, strict=True)
            ],
            "largest": max((each.pixels for each in report.classes), default=0) or 1,
            "groups": groups,
            "cards": _CARDS_IN_A_GROUP,
            "rows": _ROWS_IN_A_GROUP,
            "thumbnails": {f: pictures[sample] for f, sample in shown.items() if sample in drawn},
            "examples": [(each, pictures[each]) for each in report.examples if each in drawn],
        },
        package=__package__,
    )
