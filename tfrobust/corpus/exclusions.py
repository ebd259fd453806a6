"""The pairs that a stored audit found unusable."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path

from tfrobust.corpus.discovery import Pair
from tfrobust.corpus.options import PathLike
from tfrobust.corpus.stored import check_version
from tfrobust.faults import UsageError


@dataclasses.dataclass(frozen=True)
class Exclusions:
    """The files that have an error.

    Attributes:
        root: The folder that was audited.
        files: Their real paths.
        slices: For a stack of which only some slices are bad, those slices.
    """

    root: str
    files: frozenset[str]
    slices: dict[str, frozenset[int]]

    def covers(self, pair: Pair, root: str) -> bool:
        """Returns whether a pair is excluded. `root` is its data set, which may have moved."""
        for path in (pair.image, pair.mask):
            for spelling in (path, os.path.join(self.root, os.path.relpath(path, root))):
                real = os.path.realpath(spelling)
                if real in self.files and (
                    real not in self.slices or pair.slice in self.slices[real]
                ):
                    return True
        return False


def read_exclusions(path: PathLike) -> Exclusions:
    """Reads the file that `tfrobust audit --json` wrote. Warnings exclude nothing."""
    try:
        audit = json.loads(Path(path).read_bytes())
        check_version(audit, "audit")
        errors = [each for each in audit["findings"] if each["severity"] == "error"]
        paths = [each["path"] for each in errors if each["path"]]
        paths += [
            p for each in errors if each["code"] == "missing_decoder" for p in each["related"]
        ]
        slices = audit.get("bad_slices", {})
        return Exclusions(
            root=audit.get("root", os.curdir),
            files=frozenset(map(os.path.realpath, paths)),
            slices={os.path.realpath(file): frozenset(bad) for file, bad in slices.items()},
        )
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"Cannot read the audit {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UsageError(f"{path} is not an audit. Write one with tfrobust audit --json.") from None
