"""Small image folders in which every pixel of a pair is its number."""

import numpy as np
import tensorflow as tf
from PIL import Image

from tfrobust.core.training.adapters.arguments import adapter_for
from tfrobust.faults import Accountant


def write_pairs(folder, count=12):
    for number in range(count):
        write_image(folder / f"{number:02}.png", number)
        write_image(folder / f"{number:02}-mask.png", number)
    images = [str(folder / f"{number:02}.png") for number in range(count)]
    return images, [path.replace(".png", "-mask.png") for path in images]


def write_image(path, number, width=4):
    Image.fromarray(np.full((4, width), number, np.uint8)).save(path)


def empty(*paths):
    for path in paths:
        open(path, "w").close()


def decode(path):
    return tf.io.decode_png(tf.io.read_file(path), 1)


def decode_pair(path):
    return decode(path), decode(tf.strings.regex_replace(path, r"\.png$", "-mask.png"))


def adapter_of(data, policy=None):
    options = {"batch_size": None, "steps": None, "shuffle": False}
    return adapter_for(data, None, None, account=Accountant(policy).account("training"), **options)


def read(dataset, policy=None, limit=None, share=None):
    """Returns the batches of one pass as `fit_robust` reads them, the faults, and the source."""
    source = adapter_of(dataset, policy)
    with source.opened(seed=None, share=share):
        batches = [b for b, _ in zip(source.read(0), range(limit or 10**6), strict=False)]
    return batches, source.account.accountant.faults, source


def numbers(batches, part=None):
    """Returns the number of each sample."""
    tensors = (batch.data if part is None else batch.data[part] for batch in batches)
    return [int(np.ravel(row)[0]) for tensor in tensors for row in tensor]


def unknown_step(dataset):
    """Ends a pipeline in a step that the rescue cannot rewrite."""
    return dataset.scan(0, lambda state, element: (state, element))
