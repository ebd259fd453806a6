"""Summarises a fault log or a stored audit: by cause, by folder and by label."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterable, Sequence

from tfrobust.audit.report import finding_lines
from tfrobust.audit.sources.source import common_folder
from tfrobust.core.storage.excluded import blaming, read_findings
from tfrobust.faults import UsageError, counted, printable
from tfrobust.segmentation.data import ReadLimits
from tfrobust.segmentation.data.layouts.data_folders import some_of

_MOST_LISTED = 8


class FaultSummary:
    """The faults in a log, in a run folder or in an audit's JSON.

    Attributes:
        faults: All of them, but for those that only repeat what `--exclude` left out.
        root: The folder that holds all their files.
    """

    def __init__(self, location: str) -> None:
        if (found := read_findings(location)) is None:
            raise UsageError(f"{location} is not a fault log, a run folder or an audit's JSON.")
        self.location, self.faults = location, [f for f in found.faults if f.code != "excluded"]
        shared = common_folder(fault.path for fault in self.faults)
        is_flat = all(os.path.dirname(fault.path or "") in ("", shared) for fault in self.faults)
        self.root = os.path.dirname(shared) if is_flat else shared

    @property
    def bad_files(self) -> list[str]:
        """The files that are bad as a whole, and not only in a record, a slice or a line."""
        errors = (each for each in blaming(self.faults) if each.code != "missing_decoder")
        return sorted({each.path for each in errors if each.path and each.item is None})

    @property
    def headline(self) -> str:
        """How many there are."""
        errors = sum(fault.severity == "error" for fault in self.faults)
        return f"{counted(errors, 'error')}, {counted(len(self.faults) - errors, 'warning')}."

    @property
    def lines(self) -> list[str]:
        """The errors by folder and by label, where those are known."""
        errors = [fault for fault in self.faults if fault.severity == "error"]
        folders = (f"{os.path.dirname(self.shorten(f.path)) or '.'}/" for f in errors if f.path)
        tallies = {"folder": _tally(folders), "label": _tally(f.label for f in errors if f.label)}
        return [f"Errors by {name}: {tally}" for name, tally in tallies.items() if tally]

    def shorten(self, path: str | None) -> str:
        """Returns a path as seen from the root."""
        return (path or "").removeprefix(os.path.join(self.root, ""))

    def page(self) -> str:
        """Returns one self-contained page, with pictures of the files that can still be read."""
        from tfrobust.audit.page import findings_page
        from tfrobust.audit.thumbnails import draw_files

        crashed = {fault.path for fault in self.faults if fault.code == "decoder_crash"}
        return findings_page(
            self.faults,
            lambda samples: draw_files((s for s in samples if s.path not in crashed), ReadLimits()),
            twins={},
            examples=(),
            title="Faults",
            root=self.location,
            shorten=self.shorten,
            headline=self.headline,
            lines=[*[f"Files in: {self.root}"] * bool(self.root), *self.lines],
            classes=(),
        )

    def __str__(self) -> str:
        heading = [f"Files in: {self.root}"] * bool(self.root)
        causes = finding_lines(
            self.faults, self.shorten, "--html FILE shows more, and --paths the files"
        )
        parts: Sequence[list[str]] = heading, causes, self.lines, [self.headline]
        return "\n\n".join("\n".join(map(printable, part)) for part in parts if part)


def _tally(names: Iterable[str]) -> str:
    counts = collections.Counter(names).most_common()
    return some_of([f"{name} ({count:,})" for name, count in counts], _MOST_LISTED)
