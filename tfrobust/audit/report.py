"""The result of an audit, as an object, as JSON and as text."""

from __future__ import annotations

import collections
import dataclasses
import os
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

from tfrobust.audit.sources.source import ClassCount, Source
from tfrobust.core.storage import original_path
from tfrobust.faults import Fault, SampleId, Severity, counted, printable, remedy_for, with_paths
from tfrobust.segmentation.data import ImageFormat, LabelScheme, Pair, ReadLimits

_VERSION = 1
_WIDTH = 100
_CLASS_ROWS = 8
_FINDING_ROWS = 26
_MOST_EXAMPLES = 3


@dataclasses.dataclass(frozen=True)
class FindingGroup:
    """The findings that have one cause."""

    code: str
    severity: Severity
    remedy: str
    findings: list[Fault]


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class AuditReport:
    """What an audit found. `print(report)` shows what `tfrobust audit` prints.

    Attributes:
        root: The folder that holds the data set.
        pairs: How many pairs or other samples were found. Each slice of a stack is one.
        usable: How many of them have no error.
        classes: The classes, without the ignored label.
        findings: Every error and warning, errors first.
        splits: The number of usable pairs in each split that there is.
        lines: The layout, pairing rule, image format, label scheme and splits, in words.
        limits: The limits under which the files were read.
        source: What read the input. The page asks it for pictures.
        examples: A few usable samples, for the page.
        twins: For each finding about a copy, the sample that it repeats.
        scheme: How the masks were read, if the input is a folder of images.
        image_format: How those images were read.
        samples: Their pairs, or the images alone if there are no masks.
    """

    root: str
    pairs: int
    usable: int
    classes: list[ClassCount]
    findings: list[Fault]
    splits: dict[str, int]
    lines: tuple[str, ...]
    limits: ReadLimits
    source: Source
    examples: list[SampleId]
    twins: dict[Fault, SampleId] = dataclasses.field(default_factory=dict)
    scheme: LabelScheme | None = None
    image_format: ImageFormat | None = None
    samples: list[Pair] = dataclasses.field(default_factory=list)

    @property
    def ignore_label(self) -> int | str | list[int] | None:
        """The mask value or `[r, g, b]` that is ignored."""
        return self.scheme.ignore_label if self.scheme else None

    @property
    def errors(self) -> list[Fault]:
        """The findings that leave a file out."""
        return [fault for fault in self.findings if fault.severity == "error"]

    @property
    def bad_slices(self) -> dict[str, list[int]]:
        """For each stack with an error in some slices, those slices."""
        slices: dict[str, list[int]] = {}
        stacks = {path for pair in self.samples if pair.slice is not None for path in pair.files}
        for fault in self.errors:
            if fault.path in stacks and fault.item is not None:
                slices.setdefault(fault.path, []).append(fault.item)
        return slices

    @property
    def headline(self) -> str:
        """The verdict in one sentence."""
        errors = len(self.errors)
        warnings = len(self.findings) - errors
        tally = f"{counted(errors, 'error')}, {counted(warnings, 'warning')}."
        if self.samples and not self.pairs:
            return f"{counted(len(self.samples), 'image')} checked; no masks were found. {tally}"
        return f"{self.usable:,} of {counted(self.pairs, self.source.noun)} usable. {tally}"

    def shorten(self, path: str | None) -> str:
        """Returns a path as seen from the root."""
        return (path or "").removeprefix(os.path.join(self.root, ""))

    def to_dict(self) -> dict[str, Any]:
        """Returns what `--json` writes, and `train --exclude` reads. Remote files have URLs."""
        return {
            "version": _VERSION,
            "root": original_path(self.root),
            "summary": list(self.lines),
            "pairs": self.pairs,
            "usable": self.usable,
            "splits": self.splits,
            "classes": [dataclasses.asdict(each) for each in self.classes],
            "ignore_label": self.ignore_label,
            "findings": [with_paths(fault, original_path).to_dict() for fault in self.findings],
            "bad_slices": {original_path(path): bad for path, bad in self.bad_slices.items()},
        }

    def __repr__(self) -> str:
        return f"<AuditReport: {self.headline}>"

    def __str__(self) -> str:
        """Returns one screen of text, however many the classes and the findings."""
        heading = [*[f"Data: {original_path(self.root)}"] * bool(self.root), *self.lines]
        parts = [
            heading,
            self._class_lines(),
            finding_lines(self.findings, self.shorten, "--json FILE lists every finding"),
            [self.headline],
        ]
        return "\n\n".join("\n".join(map(printable, part)) for part in parts if part)

    def _class_lines(self) -> list[str]:
        total = sum(each.pixels for each in self.classes) or 1
        shown = self.classes[: 3 * _CLASS_ROWS]
        names = [_cut(printable(each.name), 24) for each in shown]
        sources = [
            "" if isinstance(e.source, str) or str(e.source) == e.name else str(e.source)
            for e in shown
        ]
        cells = [
            f"{source:>{max(map(len, sources))}} {name:<{max(map(len, names))}} "
            + (
                f"{_share(each.pixels / total):>6}"
                if self.source.has_masks
                else f"{each.pixels:>9,}"
            )
            for each, name, source in zip(shown, names, sources, strict=True)
        ]
        if not cells:
            return []
        columns = min(-(-len(cells) // _CLASS_ROWS), max(1, _WIDTH // (len(cells[0]) + 4)))
        cells = cells[: columns * (_CLASS_ROWS + 4)]
        rows = -(-len(cells) // columns)
        lines = ["  " + "    ".join(cells[row::rows]) for row in range(rows)]
        hidden = len(self.classes) - len(cells)
        more = [f"  and {hidden:,} more, which --json lists"] if hidden else []
        what = "share of the pixels" if self.source.has_masks else f"usable {self.source.noun}s"
        return [f"Classes, with their {what}:", *lines, *more]


def finding_lines(
    findings: Iterable[Fault], shorten: Callable[[str | None], str], more: str
) -> list[str]:
    """Returns each cause with its remedy and a few examples. `more` says where the rest are."""
    groups = group_findings(findings)
    examples = max(1, min(_MOST_EXAMPLES, _FINDING_ROWS // max(len(groups), 1) - 1))
    lines = []
    for group in groups:
        title = f"{group.severity} {group.code} ({len(group.findings):,}): {group.remedy}"
        lines += textwrap.wrap(title, _WIDTH + 20, subsequent_indent="    ")
        lines += [
            "  "
            + ": ".join(
                filter(
                    None,
                    (
                        str(SampleId(shorten(fault.path) or None, fault.item)),
                        _cut(fault.message, 2 * _WIDTH),
                    ),
                )
            )
            for fault in group.findings[:examples]
        ]
    if any(len(group.findings) > examples for group in groups):
        lines.append(f"These are examples. {more}.")
    return lines


def group_findings(findings: Iterable[Fault]) -> list[FindingGroup]:
    """Groups faults by cause: errors before warnings, and the commonest first."""
    groups: dict[tuple[str, Severity], list[Fault]] = collections.defaultdict(list)
    for fault in findings:
        groups[fault.code, fault.severity].append(fault)
    order = sorted(groups, key=lambda key: (key[1], -len(groups[key]), key[0]))
    return [FindingGroup(*key, remedy_for(key[0]), groups[key]) for key in order]


def _share(fraction: float) -> str:
    return "<0.1%" if 0 < fraction < 0.0005 else f"{fraction:.1%}"


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."
