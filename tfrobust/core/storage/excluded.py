"""Reads what `exclude` names: a fault log, an audit, the file of either, or paths."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from tfrobust.core.storage.cache import local_copy
from tfrobust.core.storage.remote import is_remote
from tfrobust.core.storage.sample_lists import ListedSample, read_sample_list
from tfrobust.faults import Fault, FaultLog, UsageError

Excluded = Any
"""A `FaultLog`, an audit's report, a run folder, a file, or an iterable of paths or faults."""

_LOG_OF_A_RUN = "faults.jsonl"
_AUDIT_VERSION = 1
# These say nothing against a sample.
_NOT_OF_A_SAMPLE = (
    "outage",
    "diverged",
    "out_of_memory",
    "checkpoint_damaged",
    "checkpoint_failed",
)


class Findings(NamedTuple):
    """The faults of a log or an audit, and the folder that the audit read."""

    faults: list[Fault]
    root: str = os.curdir


@dataclasses.dataclass(frozen=True)
class ExcludeList:
    """The samples to leave out.

    Attributes:
        name: What messages call the list.
        errors: The errors of a log or an audit that blame a sample. Warnings exclude nothing.
        root: The folder that an audit read.
        listed: The rows of a list of paths.
    """

    name: str
    errors: tuple[Fault, ...] = ()
    root: str = os.curdir
    listed: tuple[ListedSample, ...] = ()


def read_excluded(given: Excluded) -> ExcludeList | None:
    """Returns the samples that `given` names, or `None` if it is `None`."""
    if given is None or isinstance(given, ExcludeList):
        return given
    if isinstance(given, str | os.PathLike):
        name = os.fspath(given)
        if (found := read_findings(name)) is None:
            return ExcludeList(name, listed=tuple(read_sample_list(str(local_copy(name)))))
        return ExcludeList(name, blaming(found.faults), found.root)
    try:
        entries = list(given.findings if hasattr(given, "findings") else given)
        paths = [os.fsdecode(each) for each in entries if not isinstance(each, Fault)]
    except TypeError:
        raise UsageError(
            "exclude takes a fault log, an audit, the file of either, or a list of paths."
        ) from None
    listed = tuple(ListedSample(line, path, None) for line, path in enumerate(paths, 1))
    errors = blaming(each for each in entries if isinstance(each, Fault))
    return ExcludeList("exclude", errors, getattr(given, "root", os.curdir), listed)


def blaming(faults: Iterable[Fault]) -> tuple[Fault, ...]:
    """Returns the errors that blame one sample. Those that want one decoder are listed singly."""
    errors = []
    for fault in faults:
        is_named = fault.path or fault.item is not None
        if fault.severity == "error" and is_named and fault.code not in _NOT_OF_A_SAMPLE:
            others = fault.related if fault.code == "missing_decoder" else ()
            errors += [fault, *(dataclasses.replace(fault, path=path) for path in others)]
    return tuple(errors)


def read_findings(location: str) -> Findings | None:
    """Reads a fault log, that of a run folder, or an audit. Any other file gives `None`."""
    is_run = is_remote(location) and not os.path.splitext(location)[1]  # Only its log is fetched.
    path = local_copy(f"{location.rstrip('/')}/{_LOG_OF_A_RUN}" if is_run else location)
    if path.is_dir():
        path /= _LOG_OF_A_RUN
    try:
        with path.open("rb") as file:
            first = file.readline(2**20).lstrip(b"\xef\xbb\xbf \r\n")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    suffix = path.suffix.lower()
    if suffix == ".jsonl" or (
        first.startswith(b"{") and b'"code"' in first and b'"findings"' not in first
    ):
        return Findings(list(FaultLog(path, echo=False)))
    return _read_audit(path) if suffix == ".json" or first.startswith(b"{") else None


def _read_audit(path: Path) -> Findings:
    try:
        audit = json.loads(path.read_bytes())
        if audit["version"] > _AUDIT_VERSION:
            raise UsageError("This audit was written by a newer tfrobust. Upgrade to read it.")
        # The first release's findings have no item, and are in the order of these slices.
        slices = {file: iter(bad) for file, bad in audit.get("bad_slices", {}).items()}
        faults = [
            dataclasses.replace(each, item=next(slices.get(each.path, iter(())), each.item))
            if each.severity == "error"
            else each
            for each in map(Fault.from_dict, audit["findings"])
        ]
        return Findings(faults, audit.get("root", os.curdir))
    except UsageError:
        raise
    except RecursionError:
        raise UsageError(f"The audit {path} is nested too deeply. Write it again.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UsageError(f"{path} is not an audit. Write one with tfrobust audit --json.") from None
