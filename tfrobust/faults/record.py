"""The record of one fault, and its stored form."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal

from tfrobust.faults.identity import SampleId
from tfrobust.faults.text import one_line, printable

FORMAT_VERSION = 1

Severity = Literal["error", "warning"]
Stage = Literal["pair", "read", "decode", "check", "batch", "step", "validation", "checkpoint"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fault:
    """One thing that went wrong, and where.

    Attributes:
        code: A stable word such as `truncated` or `non_finite`.
        severity: `error` if the sample or step was left out, `warning` if it was used.
        stage: The part of the work that met the fault.
        path: The file at fault, or `None` where it cannot be known.
        item: The slice, record or line in that file, or else the sample's position in its source.
        related: Other files concerned: the partner, the duplicates, those of a failed batch.
        message: One line that names the cause.
        epoch: The epoch, counted from 0 as Keras's callbacks count it.
        step: The batch within that epoch, counted from 0.
        worker: The index of the worker that met the fault, in a cluster.
        time: Seconds since 1970, UTC.
        label: The sample's label, where it is known.
    """

    code: str
    severity: Severity = "error"
    stage: Stage
    path: str | None = None
    item: int | None = None
    related: tuple[str, ...] = ()
    message: str
    epoch: int | None = None
    step: int | None = None
    worker: int | None = None
    time: float | None = None
    label: str | None = None

    def __post_init__(self) -> None:
        if self.path is not None:
            object.__setattr__(self, "path", os.fsdecode(self.path))
        if self.item is not None:
            object.__setattr__(self, "item", int(self.item))
        object.__setattr__(self, "related", tuple(os.fsdecode(path) for path in self.related))
        object.__setattr__(self, "message", one_line(self.message))

    def __str__(self) -> str:
        where = str(SampleId(self.path, self.item))
        if not where and self.epoch is not None:
            where = f"epoch {self.epoch + 1}"
            if self.step is not None:
                where += f", {'validation batch' if self.stage == 'validation' else 'step'}"
                where += f" {self.step + 1}"
        return printable(": ".join(part for part in (self.code, where, self.message) if part))

    def of(self, sample: SampleId) -> Fault:
        """Returns a copy that names `sample`. If it already blames one file, that stays `path`."""
        path = self.path or sample.path
        related = dict.fromkeys(each for each in (*sample.files, *self.related) if each != path)
        has_own_item = self.path and (self.item is not None or not sample.path)
        item = self.item if has_own_item else sample.item
        return dataclasses.replace(self, path=path, item=item, related=tuple(related))

    def to_dict(self) -> dict[str, Any]:
        """Returns the fault as it is stored in `faults.jsonl` and in an audit."""
        fields = dataclasses.asdict(self)
        if self.label is None:
            del fields["label"]
        return {"version": FORMAT_VERSION, **fields, "related": list(self.related)}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Fault:
        """Reads what `to_dict` returned."""
        names = (field.name for field in dataclasses.fields(cls))
        return cls(**{name: stored[name] for name in names if name in stored})


def with_paths(fault: Fault, rename: Callable[[str], str]) -> Fault:
    """Returns a copy of `fault` in which `rename` has been applied to every path."""
    path, related = fault.path and rename(fault.path), tuple(map(rename, fault.related))
    return dataclasses.replace(fault, path=path, related=related)
