"""Finds pictures that are nearly the same: resized, saved again, or neighbouring frames."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

from tfrobust.segmentation.data.layouts.folder_names import SPLITS

_SIDE = 16
_SAMPLED_SIDE = 96
# Thresholds on the correlation of two sketches. In the real sets that were tried, a resized or
# recompressed copy has over 0.95, and unrelated pictures have under 0.5 unless they share a layout,
# as photographs of retinas do. So below `_COPY`, two pictures must also be alike once the data
# set's average is subtracted, and in the areas away from their strong edges.
_COPY = 0.99
_ALIKE = 0.75
# This rises with the mean likeness of all pairs: for chest X-rays, two patients can reach 0.86.
_MEAN_LIKENESS, _ALIKE_LESS_THE_AVERAGE = (0.2, 0.5), (0.7, 0.9)
_ALIKE_IN_TEXTURE = 0.4  # Copies have over 0.5, and one shape on other noise under 0.3.
_COMPARED_IN_FULL = 8192
_BUCKET = 512
_ROUNDS = 12


def sketch_of(image: np.ndarray) -> bytes:
    """Returns an image's sketch: the local contrast of a 16x16 grey copy, as signed bytes.

    A blank or tiny image gets an empty sketch, and is compared with nothing.
    """
    if min(image.shape[:2]) < _SIDE:
        return b""
    rows, columns = (max(side // _SAMPLED_SIDE, 1) for side in image.shape[:2])
    bands = np.moveaxis(image[rows // 2 :: rows, columns // 2 :: columns, :3], -1, 0)
    grey = Image.fromarray(sum(bands[1:], bands[0].astype(np.float32)).astype(np.float32))
    small = np.asarray(grey.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR), np.float64)
    around = np.pad(small, 1, "edge")
    around = around[:-2] + around[1:-1] + around[2:]
    detail = small - (around[:, :-2] + around[:, 1:-1] + around[:, 2:]) / 9
    if not np.abs(detail).max() > 1e-5 * np.abs(small).max():
        return b""
    detail = np.sign(detail) * np.sqrt(np.abs(detail))  # So that no one strong edge decides.
    return (detail * (127 / np.abs(detail).max())).round().astype(np.int8).tobytes()


def near_copies(
    sketches: Sequence[bytes], splits: Sequence[str], files: Sequence[object]
) -> dict[int, int]:
    """Maps the position of each near copy to the position of the picture that it resembles.

    Of two like pictures, the copy is the later one, in the order training, validation, test. A
    match in another split is preferred, since it is a leak. Slices of one file are not compared.
    """
    ranks = [SPLITS.index(split) if split in SPLITS else 0 for split in splits]
    order = sorted((n for n, sketch in enumerate(sketches) if sketch), key=ranks.__getitem__)
    if len(order) < 2:
        return {}
    table = np.frombuffer(b"".join(sketches[n] for n in order), np.int8).reshape(len(order), -1)
    side = np.array([ranks[n] for n in order])
    numbers: dict[object, int] = {}
    file = np.array([numbers.setdefault(files[n], len(numbers)) for n in order])
    total = np.sum([_unit(part).sum(axis=0) for part in _parts(table)], axis=0)
    mean_likeness = (total @ total - len(order)) / (len(order) * (len(order) - 1))
    least_rest = np.interp(mean_likeness, _MEAN_LIKENESS, _ALIKE_LESS_THE_AVERAGE)
    best, partner = np.zeros(len(order)), np.zeros(len(order), np.intp)
    for members in _buckets(table, total / len(order)):
        vectors = _unit(table[members])
        for rows in _parts(np.arange(len(members))):
            own, others = members[rows], members[: rows[-1] + 1]
            likeness = vectors[rows] @ vectors[: rows[-1] + 1].T
            if np.count_nonzero(likeness >= _ALIKE) == len(rows):  # Each is like itself alone.
                continue
            likeness *= (others < own[:, None]) & (file[others] != file[own, None])
            for bonus, scores in (0, likeness), (1, likeness * (side[others] < side[own, None])):
                nearest, score = scores.argmax(axis=1), scores.max(axis=1)
                rest = _less_the_average(vectors[rows], vectors[nearest], total, len(order))
                is_alike = (score >= _ALIKE) & (rest >= least_rest)
                is_alike &= _in_texture(table[own], table[others[nearest]]) >= _ALIKE_IN_TEXTURE
                wins = (is_alike | (score >= _COPY)) & (score + bonus > best[own])
                best[own[wins]], partner[own[wins]] = score[wins] + bonus, others[nearest[wins]]
    return {order[n]: order[partner[n]] for n in np.flatnonzero(best)}


def _less_the_average(
    first: np.ndarray, second: np.ndarray, total: np.ndarray, count: int
) -> np.ndarray:
    """Returns the correlation of two sketches after the average of all others is subtracted."""
    average = (total - first - second) / max(count - 2, 1)
    return (_unit(first - average) * _unit(second - average)).sum(axis=1)


def _in_texture(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the likeness of two sketches in the half of the cells that has the least contrast."""
    contrast = np.maximum(abs(first), abs(second))
    is_quiet = contrast <= np.median(contrast, axis=1, keepdims=True)
    return (_unit(first * is_quiet) * _unit(second * is_quiet)).sum(axis=1)


def _buckets(table: np.ndarray, centre: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the positions to compare with each other: in a large set, those with one hash.

    Each bit of the hash is a side of a random plane, so like pictures meet in some round.
    """
    if len(table) <= _COMPARED_IN_FULL:
        yield np.arange(len(table))
        return
    bits = int(np.log2(len(table) / _BUCKET))
    planes = np.random.default_rng(0).standard_normal((_SIDE**2, _ROUNDS * bits), np.float32)
    sides = np.concatenate([(_unit(part) - centre) @ planes > 0 for part in _parts(table)])
    for signs in np.split(sides, _ROUNDS, axis=1):
        hashes = signs @ 2 ** np.arange(bits)
        order = np.argsort(hashes, kind="stable")
        yield from np.split(order, np.flatnonzero(np.diff(hashes[order])) + 1)


def _parts(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(_BUCKET, len(rows), _BUCKET))


def _unit(rows: np.ndarray) -> np.ndarray:
    vectors = rows.astype(np.float32)
    vectors -= vectors.mean(axis=1, keepdims=True)
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9)
