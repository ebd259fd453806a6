"""Computes a volume's logits in overlapping windows, and hands them on slice by slice.

Only one slab of windows is kept, so memory does not grow with the number of slices.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from tfrobust.segmentation.predict.tiling import blended_blocks, spans

_SLICES, _SIDE = 64, 160
_SLICES_SHARED, _SIDE_SHARED = 24, 40


def slices_of_logits(
    logits_of: Callable[[np.ndarray], np.ndarray], volume: np.ndarray, side: int | None = None
) -> Iterator[np.ndarray]:
    """Yields the (height, width, outputs) logits of each slice. `side` is that of a window."""
    count, height, width, _ = volume.shape
    side = side or _SIDE
    overlap = min(_SIDE_SHARED, side // 2)
    rows, columns = (spans(n, n, tile=side, overlap=overlap, fixed=True) for n in (height, width))
    fading: list[np.ndarray] = []
    for slab in spans(count, count, tile=_SLICES, overlap=_SLICES_SHARED, fixed=True):
        used = slab.positions.round().astype(int)

        # The slices of a window pass through the blending of tiles as further channels.
        def as_channels(
            rows: slice, columns: slice, window: slice = slab.window, used: np.ndarray = used
        ) -> np.ndarray:
            logits = np.moveaxis(logits_of(volume[window, rows, columns])[used], 0, 2)
            return logits.reshape(*logits.shape[:2], -1)

        blended = np.empty(0, np.float32)
        for down, across, block in blended_blocks(as_channels, rows, columns):
            if not blended.size:
                outputs = block.shape[2] // len(used)
                blended = np.empty((len(used), height, width, outputs), np.float32)
            blended[:, down, across] = np.moveaxis(
                block.reshape(*block.shape[:2], len(used), -1), 2, 0
            )
        for index, before in enumerate(fading):
            blended[index] = before + (blended[index] - before) * ((index + 0.5) / len(fading))
        fading = list(blended[slab.fade_out_from :].copy())
        yield from (each.copy() for each in blended[: slab.fade_out_from])
