"""Builds small folders in which an image tells its own mask and its own number."""

import numpy as np
from PIL import Image

LEVELS = np.array([40, 120, 200], np.uint8)


def write_pair(root, number, size=(32, 32)):
    """Red shows the class, and green is the pair's number."""
    random = np.random.default_rng(number)
    coarse = random.integers(3, size=(4, 4)).astype(np.uint8)
    mask = np.asarray(Image.fromarray(coarse).resize(size[::-1], Image.Resampling.NEAREST))
    noise = random.integers(255, size=size).astype(np.uint8)
    image = np.dstack([LEVELS[mask], np.full(size, number, np.uint8), noise])
    for folder, pixels in ("images", image), ("masks", mask):
        (root / folder).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / folder / f"{number:03}.png")


def write_folder(root, count, sizes=((32, 32),)):
    for number in range(count):
        write_pair(root, number, sizes[number % len(sizes)])
    return root


def truncate(path):
    path.write_bytes(path.read_bytes()[:60])
    return str(path)


def numbers_in(dataset):
    return [int(image[0, 0, 1]) for images, _ in dataset.as_numpy_iterator() for image in images]
