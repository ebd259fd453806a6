"""The pairs to leave out unread, and those among them that a stored audit found unusable."""

from __future__ import annotations

import dataclasses
import functools
import os

from tfrobust.core.storage import original_path
from tfrobust.core.storage.excluded import Excluded, read_excluded
from tfrobust.faults import Fault
from tfrobust.segmentation.data.pairs import DatasetFiles, Pair
from tfrobust.segmentation.data.survey.exclude_lists import listed_errors


@dataclasses.dataclass(frozen=True)
class Exclusions:
    """Why pairs of the folder `root` are left out, by the real path and the item at fault."""

    root: str
    errors: dict[tuple[str, int | None], Fault]

    def fault_of(self, pair: Pair, root: str) -> Fault | None:
        """Returns the error that excludes a pair. `root` is its data set, which may have moved."""
        for path in pair.files:
            moved = os.path.join(self.root, os.path.relpath(path, root))
            for spelling in (path, moved, original_path(path)):
                real = os.path.realpath(spelling)
                if pair.annotation is not None and path == pair.mask:
                    fault = self._of_annotation(pair, real)
                else:
                    fault = self.errors.get((real, pair.id.item)) or self.errors.get((real, None))
                if fault:
                    related = tuple(each for each in pair.id.files if each != path)
                    message = f"{fault.message} (left out by --exclude)"
                    item = fault.item if pair.id.item is None else pair.id.item
                    return dataclasses.replace(
                        fault, path=path, item=item, related=related, message=message
                    )
        return None

    def _of_annotation(self, pair: Pair, real: str) -> Fault | None:
        """A shared file's error is that of one record, and the error of any line costs its file."""
        if pair.record is None:
            return self.errors.get((real, pair.id.item)) or self._first_errors.get(
                real if pair.id.item is None else ""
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


def exclusions_of(given: Excluded, dataset_files: DatasetFiles) -> Exclusions | None:
    """Returns the pairs that a fault log, an audit or a list of paths leaves out."""
    if (excluded := read_excluded(given)) is None:
        return None
    errors = listed_errors(excluded.listed, excluded.name, dataset_files) if excluded.listed else {}
    for fault in excluded.errors:
        errors.setdefault((os.path.realpath(fault.path or ""), fault.item), fault)
    return Exclusions(dataset_files.root if excluded.listed else excluded.root, errors)
