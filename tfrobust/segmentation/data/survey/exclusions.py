"""The pairs to leave out unread, and those among them that a stored audit found unusable."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
from pathlib import Path

from tfrobust.faults import Fault, UsageError
from tfrobust.segmentation.data.files import TOO_DEEP
from tfrobust.segmentation.data.options import PathLike
from tfrobust.segmentation.data.pairs import Pair
from tfrobust.segmentation.data.versions import check_version


@dataclasses.dataclass(frozen=True)
class Exclusions:
    """Why pairs of the folder `root` are left out, by the real path and the item at fault."""

    root: str
    errors: dict[tuple[str, int | None], Fault]

    def fault_of(self, pair: Pair, root: str) -> Fault | None:
        """Returns the error that excludes a pair. `root` is its data set, which may have moved."""
        for path in pair.files:
            for spelling in (path, os.path.join(self.root, os.path.relpath(path, root))):
                real = os.path.realpath(spelling)
                if pair.annotation is not None and path == pair.mask:
                    fault = self._of_annotation(pair, real)
                else:
                    fault = self.errors.get((real, pair.slice)) or self.errors.get((real, None))
                if fault:
                    related = tuple(each for each in pair.id.files if each != path)
                    message = f"{fault.message} (left out by --exclude)"
                    item = fault.item if pair.slice is None else pair.slice
                    return dataclasses.replace(
                        fault, path=path, item=item, related=related, message=message
                    )
        return None

    def _of_annotation(self, pair: Pair, real: str) -> Fault | None:
        """A shared file's error is that of one record, and the error of any line costs its file."""
        if pair.record is None:
            return self.errors.get((real, pair.slice)) or self._first_errors.get(
                real if pair.slice is None else ""
            )
        fault = self.errors.get((real, pair.record))
        names = map(os.path.basename, fault.related if fault else ())
        return fault if os.path.basename(pair.image) in names else None

    @functools.cached_property
    def _first_errors(self) -> dict[str, Fault]:
        return {path: fault for (path, _), fault in reversed(self.errors.items())}

    def covers(self, pair: Pair, root: str) -> bool:
        """Returns whether a pair is excluded."""
        return self.fault_of(pair, root) is not None


def read_exclusions(path: PathLike) -> Exclusions:
    """Reads the file that `tfrobust audit --json` wrote. Warnings exclude nothing."""
    try:
        audit = json.loads(Path(path).read_bytes())
        check_version(audit, "audit")
        # The first release's findings have no item, and are in the order of these slices.
        slices = {file: iter(bad) for file, bad in audit.get("bad_slices", {}).items()}
        errors: dict[tuple[str, int | None], Fault] = {}
        for fault in map(Fault.from_dict, audit["findings"]):
            if fault.severity == "error" and fault.path:
                item = next(slices.get(fault.path, iter(())), fault.item)
                others = fault.related if fault.code == "missing_decoder" else ()
                for file in (fault.path, *others):
                    errors.setdefault((os.path.realpath(file), item), fault)
        return Exclusions(audit.get("root", os.curdir), errors)
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"Cannot read the audit {path}: {error.strerror}.") from error
    except RecursionError:
        raise UsageError(f"The audit {path} {TOO_DEEP}. Write it again.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UsageError(f"{path} is not an audit. Write one with tfrobust audit --json.") from None
