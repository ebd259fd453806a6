"""Training samples as the model gets them, to look at."""

from __future__ import annotations

import contextlib
import itertools

import numpy as np
import tensorflow as tf

from tfrobust.core.liveness import watch
from tfrobust.faults import FaultError
from tfrobust.segmentation.inputs import WindowSource
from tfrobust.segmentation.learner.data import Data
from tfrobust.segmentation.reports.examples import Example

_MOST_TRIED = 100


def training_examples(data: Data, source: WindowSource | None, *, count: int) -> list[Example]:
    """Returns the first samples that can be read: of `source`, or else of the user's data set."""
    examples: list[Example] = []
    if source is not None:
        for draw in itertools.takewhile(lambda _: len(examples) < count, source.draws(0)):
            with contextlib.suppress(FaultError), watch.reading(source.pair_of(draw).id.files):
                image, *_, target = source.sample(draw).value
                if target.ndim == 3:
                    image, target = image[len(image) // 2], target[len(target) // 2]
                shown = data.task.shown(target)
                examples.append(Example.of(source.pair_of(draw).name, image, shown))
        return examples
    batches = iter(data.datasets["train"])
    for _ in itertools.takewhile(lambda _: len(examples) < count, range(_MOST_TRIED)):
        with contextlib.suppress(tf.errors.OpError, StopIteration):
            for image, mask in zip(*map(np.asarray, next(batches)[:2]), strict=True):
                name = f"sample {len(examples)}"
                examples.append(Example.of(name, image, mask.reshape(image.shape[:2])))
    return examples[:count]
