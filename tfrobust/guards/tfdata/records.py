"""Names the TFRecord file behind an error, which TensorFlow leaves unnamed."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfrobust.faults import Fault, SampleId
from tfrobust.guards.causes import cause_of
from tfrobust.guards.ledger import Finding, Ledger


def without_missing_files(
    names: tf.data.Dataset, paths: list[str], ledger: Ledger
) -> tf.data.Dataset:
    """Records and removes the names of absent files, on which a reader would fail for ever."""

    def present(position: int, name: bytes) -> np.bool_:
        if tf.io.gfile.exists(name):
            return np.True_
        path = os.fsdecode(name)
        message = "the file is missing, and all its records are lost"
        fault = Fault(code="unreadable", stage="read", path=path, message=message)
        files = ledger.account.beside("files", len(paths) or None)
        ledger.enter([Finding(fault)], SampleId(path), int(position), files)
        return np.False_

    kept = names.enumerate().filter(
        lambda *pair: tf.reshape(tf.numpy_function(ledger.callback(present), pair, tf.bool), [])
    )
    return kept.map(lambda _, name: name)


@dataclasses.dataclass
class RecordFiles:
    """The files that a pipeline may read records from, and how it opens one."""

    paths: list[str]
    open: Callable[[tf.Tensor], tf.data.Dataset]
    _damage: list[Fault] | None = None

    def damage(self) -> list[Fault]:
        """Returns a fault for each damaged file. The files are read through once."""
        if self._damage is None:
            self._damage = [fault for path in self.paths if (fault := self._check(path))]
        return self._damage

    def _check(self, path: str) -> Fault | None:
        records = 0
        try:
            for _ in self.open(tf.constant(os.fsencode(path))):
                records += 1
        except tf.errors.DataLossError as error:
            cause = cause_of(error).split(" (Is this even")[0]
            return Fault(
                code="truncated" if "truncated" in cause else "corrupt",
                stage="read",
                path=path,
                message=f"{cause}; {records:,} records were read, and the rest of the file is lost",
            )
        except tf.errors.OpError:
            pass  # The pipeline meets this error itself.
        return None
