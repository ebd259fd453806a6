"""Writes the probability of each output, block by block, so that a scene need not fit in memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from tfrobust.core.storage import atomic_path
from tfrobust.segmentation.data.geometry import Geometry, TiffHeader, Turn

Store = Callable[[int, slice, slice, np.ndarray], None]
"""Takes the probabilities of some rows and columns of a slice."""

_TILE = 256


@contextlib.contextmanager
def storing(stem: Path, geometry: Geometry, outputs: int, turn: Turn | None) -> Iterator[Store]:
    """Streams `NAME.npy`, with the outputs as a last axis. A GeoTIFF also gets one of its own.

    Args:
        geometry: That of the image as it is predicted.
        turn: What brought it there from its file's grid.
    """
    shape, (height, width) = (*geometry.shape, outputs), geometry.size
    with atomic_path(path := Path(f"{stem}.npy")) as scratch, scratch.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        start = file.tell()
        file.truncate(start + int(np.prod(shape)) * 4)

        def store(index: int, rows: slice, columns: slice, block: np.ndarray) -> None:
            for row, values in enumerate(block.astype("<f4"), index * height + rows.start):
                file.seek(start + (row * width + columns.start) * values[0].nbytes)
                file.write(values.tobytes())

        yield store
    if turn is not None:
        with atomic_path(path) as scratch, scratch.open("wb") as file:
            np.save(file, turn.back.of_array(np.load(path, mmap_mode="r")))
    if (
        isinstance(geometry.header, TiffHeader)
        and geometry.header.geo_tags
        and not geometry.is_stack
    ):
        _write_geotiff(path, Path(f"{stem}.probabilities.tif"), shape, geometry.header)


def _write_geotiff(source: Path, path: Path, shape: tuple[int, ...], header: TiffHeader) -> None:
    import tifffile

    def tiles() -> Iterator[np.ndarray]:
        for top in range(0, shape[0], _TILE):
            strip = np.array(np.load(source, mmap_mode="r")[top : top + _TILE])
            yield from (strip[:, left : left + _TILE] for left in range(0, shape[1], _TILE))

    with atomic_path(path) as scratch:
        tifffile.imwrite(
            scratch,
            tiles(),
            shape=shape if shape[2] > 1 else shape[:2],
            dtype=np.float32,
            tile=(_TILE, _TILE),
            bigtiff=bool(np.prod(shape) >= 2**29),
            photometric="minisblack",
            planarconfig="contig" if shape[2] > 1 else None,
            metadata=None,
            extratags=header.geo_tags,
        )
