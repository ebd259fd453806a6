"""Writes class indices as a mask file like those that the model was trained on."""

from __future__ import annotations

import gzip
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tfrobust.core.storage import atomic_path, write_bytes
from tfrobust.segmentation.data.formats.registry import GZIP, HEAD_SIZE, identify
from tfrobust.segmentation.data.images.display import IGNORED_COLOUR
from tfrobust.segmentation.data.labels.colours import unpack
from tfrobust.segmentation.data.labels.scheme import LabelScheme
from tfrobust.segmentation.data.options import PathLike

_GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
_NODATA_TAG = 42113
_DARKEST_VISIBLE = 64


def write_mask(
    stem: PathLike, indices: np.ndarray, scheme: LabelScheme, *, like: PathLike | None = None
) -> Path:
    """Writes a mask whole or not at all, and returns its path.

    Args:
        stem: The path without an extension. `.png` is added; `.tif` for a GeoTIFF, and for values
            that PNG cannot hold.
        indices: Height x width class indices. `scheme.ignore_index` becomes the ignored label, or
            the first class where the scheme has none.
        scheme: The values, palette or colours to write. Values that would all look black in a
            viewer get a palette.
        like: The image that was predicted on, whose georeferencing is kept.
    """
    from PIL import Image

    pixels = _label_pixels(indices, scheme)
    palette = _palette(scheme) if pixels.dtype == np.uint8 and pixels.ndim == 2 else None
    tags = [] if like is None else _georeferencing(like)
    as_tiff = bool(tags) or pixels.dtype.kind == "i"
    path = Path(f"{stem}.tif" if as_tiff else f"{stem}.png")
    with atomic_path(path) as scratch:
        if as_tiff:
            import tifffile

            if tags and scheme.ignored and pixels.ndim == 2:
                tags.append((_NODATA_TAG, "s", 0, str(scheme.ignored[0]), True))
            plain = "rgb" if pixels.ndim == 3 else "minisblack"
            tifffile.imwrite(
                scratch,
                pixels,
                photometric=plain if palette is None else "palette",
                colormap=None if palette is None else palette.T.astype(np.uint16) * 257,
                compression="zlib",
                metadata=None,
                extratags=tags,
            )
        else:
            image = Image.fromarray(pixels)
            if palette is not None:
                image.putpalette(palette.tobytes())
            image.save(scratch, "PNG", compress_level=3)
    return path


def write_volume(stem: PathLike, slices: np.ndarray, scheme: LabelScheme, *, like: str) -> Path:
    """Writes the class indices of each slice of `like`, with its geometry, and returns the path.

    A NIfTI volume gets one of its own kind, and any other stack a multi-page TIFF.
    """
    with open(like, "rb") as source:
        head = source.read(HEAD_SIZE)
        source.seek(0)
        if identify(head) != "NIfTI":
            return _write_stack(Path(f"{stem}.tif"), _label_pixels(slices, scheme), source, head)
        from tfrobust.segmentation.data.formats.nifti import volume_like

        labels = range(scheme.num_classes) if scheme.by_colour else scheme.labels
        plain = LabelScheme(
            names=scheme.names,
            labels=tuple(labels),
            ignored=() if scheme.by_colour else scheme.ignored,
        )
        content = volume_like(source, np.moveaxis(_label_pixels(slices, plain), 0, -1))
    path = Path(f"{stem}.nii.gz" if head.startswith(GZIP) else f"{stem}.nii")
    write_bytes(path, gzip.compress(content, 3, mtime=0) if head.startswith(GZIP) else content)
    return path


def write_pictures(stem: PathLike, pictures: Sequence[np.ndarray], *, is_stack: bool) -> None:
    """Writes one RGB picture as a PNG file, or those of a stack as the pages of a TIFF file."""
    import tifffile
    from PIL import Image

    with atomic_path(Path(f"{stem}.tif" if is_stack else f"{stem}.png")) as scratch:
        if is_stack:
            tifffile.imwrite(scratch, np.stack(pictures), photometric="rgb", compression="zlib")
        else:
            Image.fromarray(pictures[0]).save(scratch, "PNG", compress_level=3)


def _write_stack(path: Path, pixels: np.ndarray, source: BinaryIO, head: bytes) -> Path:
    import tifffile

    geometry: dict[str, Any] = {}
    known: dict[str, Any]
    if identify(head) == "TIFF":
        with tifffile.TiffFile(source) as tiff:
            first, known = tiff.pages.first, dict(tiff.imagej_metadata or ())
            geometry.update(resolution=first.resolution, resolutionunit=first.resolutionunit)
        if known and pixels.dtype.kind == "u":
            metadata: dict[str, Any] = {
                key: known[key] for key in ("spacing", "unit") if key in known
            }
            metadata["axes"] = "ZYXS"[: pixels.ndim]
            geometry.update(imagej=True, metadata=metadata)
    photometric = "rgb" if pixels.ndim == 4 else "minisblack"
    with atomic_path(path) as scratch:
        tifffile.imwrite(scratch, pixels, photometric=photometric, compression="zlib", **geometry)
    return path


def _palette(scheme: LabelScheme) -> np.ndarray | None:
    """Returns the colour of each 8-bit value, or `None` where the values can be seen as grey."""
    if scheme.palette:
        own = [unpack(colour) for colour in scheme.palette[:256]]
        return np.array(own + [(0, 0, 0)] * (256 - len(own)), np.uint8)
    if sorted(scheme.labels)[:2][-1] >= _DARKEST_VISIBLE:
        return None
    palette = np.arange(256, dtype=np.uint8).repeat(3).reshape(256, 3)
    colours = dict(zip(scheme.labels, scheme.colours, strict=True))
    for value, colour in (colours | dict.fromkeys(scheme.ignored[:1], IGNORED_COLOUR)).items():
        palette[value] = colour
        # A file that shows only greys is read by those, so no other value may be exactly grey.
        palette[value, 2] ^= min(colour) == max(colour) != value
    return palette


def _label_pixels(indices: np.ndarray, scheme: LabelScheme) -> np.ndarray:
    labels = np.array([*scheme.labels, (*scheme.ignored, *scheme.labels)[0]])
    if scheme.by_colour:
        table = np.array([unpack(label) for label in labels], np.uint8)
    elif labels.min() < 0 or labels.max() > 65535:
        table = labels.astype(np.int32)
    elif labels.max() > 255:
        table = labels.astype(np.uint16)
    elif scheme.channel is not None:
        table = (labels[:, None] * (np.arange(3) == scheme.channel)).astype(np.uint8)
    else:
        table = labels.astype(np.uint8)
    # Indexing, unlike `take`, makes no 64-bit copy of a large scene.
    return table[np.minimum(indices, min(len(table) - 1, np.iinfo(indices.dtype).max))]


def _georeferencing(path: PathLike) -> list[tuple[Any, ...]]:
    with open(path, "rb") as file:
        if identify(file.read(HEAD_SIZE)) != "TIFF":
            return []
    import tifffile

    with tifffile.TiffFile(path) as tiff:

        def value_of(tag: tifffile.TiffTag) -> Any:
            if tag.dtype != tifffile.DATATYPE.ASCII:
                return tag.value
            # Text is copied as bytes: it may be in any encoding, and other tags point into it.
            tiff.filehandle.seek(tag.valueoffset)
            return tiff.filehandle.read(tag.count)

        tags = tiff.pages.first.tags.values()
        return [(t.code, t.dtype, t.count, value_of(t), True) for t in tags if t.code in _GEO_TAGS]
