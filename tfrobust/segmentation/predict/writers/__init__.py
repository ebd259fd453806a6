"""The files that `predict` writes. Each has one module here, and each task one row in `WRITERS`."""

from collections.abc import Callable
from pathlib import Path

from tfrobust.segmentation.predict.writers import class_masks, masks, objects
from tfrobust.segmentation.predict.writers.predicted import Predicted

WRITERS: dict[str, Callable[[Predicted], list[Path]]] = {
    "semantic": masks.write,
    "multilabel": class_masks.write,
    "objects": objects.write,
}
