"""Computes an image's logits in overlapping tiles, and hands them on in small blocks.

Only the strips in which tiles are blended are kept, so memory does not grow with the image's
height, and hardly with its width.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

Block = tuple[slice, slice, np.ndarray]

_BLOCK_VALUES = 2**22


@dataclasses.dataclass(frozen=True)
class Span:
    """One tile along one axis.

    Attributes:
        window: The pixels of the image that the model sees.
        start: The first pixel of the output that the tile contributes to.
        positions: For each pixel that it contributes to, the place within the window.
        fade_in: How many of the first are shared with the tile before.
        fade_out: How many of the last are shared with the tile after.
    """

    window: slice
    start: int
    positions: np.ndarray
    fade_in: int
    fade_out: int

    @property
    def fade_out_from(self) -> int:
        """The first of `positions` that is shared with the tile after."""
        return len(self.positions) - self.fade_out


def spans(length: int, output_length: int, *, tile: int, overlap: int, fixed: bool) -> list[Span]:
    """Lays tiles along one axis. With `fixed`, the last is moved back to be a whole tile.

    The outer quarter of each overlap, where the model sees a false edge, is not used, and the
    tiles are blended over the half in the middle.
    """
    stride, scale = tile - overlap, output_length / length
    count = max(math.ceil((length - overlap) / stride), 1)
    seams = [
        (round((edge + overlap / 4) * scale), round((edge + overlap * 3 / 4) * scale))
        for edge in range(stride, count * stride, stride)
    ]
    seams = [(0, 0), *seams, (output_length, output_length)]
    laid = []
    for index, (before, after) in enumerate(itertools.pairwise(seams)):
        stop = min(index * stride + tile, length)
        first = max(stop - tile, 0) if fixed else index * stride
        centres = (np.arange(before[0], after[1]) + 0.5) / scale - 0.5
        positions = np.clip(centres - first, 0, stop - first - 1)
        fades = before[1] - before[0], after[1] - after[0]
        laid.append(Span(slice(first, stop), before[0], positions, *fades))
    return laid


def blended_blocks(
    logits_of: Callable[[slice, slice], np.ndarray], rows: list[Span], columns: list[Span]
) -> Iterator[Block]:
    """Yields the rows, columns and logits of blocks that cover the output once."""
    strips: dict[int, np.ndarray] = {}
    for row in rows:
        left = np.empty((len(row.positions), 0, 0), np.float32)
        for number, column in enumerate(columns):
            logits = logits_of(row.window, column.window)
            classes, done = logits.shape[-1], column.fade_out_from
            right = np.empty((len(row.positions), column.fade_out, classes), np.float32)
            below = np.empty((row.fade_out, done, classes), np.float32)
            for part in _parts(row, len(column.positions) * classes):
                block = interpolate(logits, row.positions[part], column.positions)
                if column.fade_in:
                    shared, own = np.split(block, [column.fade_in], axis=1)
                    shared = _mix(left[part], shared, _ramp(column.fade_in)[:, None])
                    block = np.concatenate([shared, own], axis=1)
                right[part], block = block[:, done:], block[:, :done]
                if part.start < row.fade_in:
                    block = _mix(strips[number][part], block, _ramp(row.fade_in)[part, None, None])
                if part.start >= row.fade_out_from:
                    below[part.start - row.fade_out_from : part.stop - row.fade_out_from] = block
                elif block.size:
                    top = row.start + part.start
                    yield (
                        slice(top, top + len(block)),
                        slice(column.start, column.start + done),
                        block,
                    )
            left, strips[number] = right, below


def as_block(logits: np.ndarray) -> Block:
    """Returns the logits of a whole image as its one block."""
    return slice(0, logits.shape[0]), slice(0, logits.shape[1]), logits


def interpolate(values: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Returns `values` sampled bilinearly at fractional rows and columns."""
    for axis, positions in enumerate((rows, columns)):
        before = positions.astype(np.intp)
        fractions = (positions - before).astype(np.float32)
        if len(before) and not fractions.any() and (np.diff(before) == 1).all():
            values = np.split(values, [before[0], before[-1] + 1], axis)[1]
        else:
            first, second = (values.take(i, axis, mode="clip") for i in (before, before + 1))
            values = _mix(first, second, fractions.reshape(-1, *[1] * (2 - axis)))
    return values


def _parts(row: Span, values_per_row: int) -> Iterator[slice]:
    """Cuts a tile's rows into small runs, each wholly inside or outside a blended strip."""
    step = max(_BLOCK_VALUES // max(values_per_row, 1), 1)
    for start, stop in itertools.pairwise((0, row.fade_in, row.fade_out_from, len(row.positions))):
        for first in range(start, stop, step):
            yield slice(first, min(first + step, stop))


def _ramp(length: int) -> np.ndarray:
    return (np.arange(length, dtype=np.float32) + 0.5) / length


def _mix(first: np.ndarray, second: np.ndarray, share: np.ndarray) -> np.ndarray:
    return first + (second - first) * share
