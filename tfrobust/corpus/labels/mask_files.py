"""Labels that come as several masks for one image: one for each class, or for each object."""

from __future__ import annotations

import dataclasses

import numpy as np

from tfrobust.corpus.decoders import decode_file
from tfrobust.corpus.decoders.raster import Raster
from tfrobust.corpus.decoding import size_of, upright
from tfrobust.corpus.labels.masks import Mask
from tfrobust.corpus.labels.shapes import Canvas
from tfrobust.corpus.pairs import Annotation
from tfrobust.corpus.refusal import Refusal, in_file
from tfrobust.corpus.resizing import Size


@dataclasses.dataclass(frozen=True)
class MaskFiles(Annotation):
    """Masks that are each on or off, with the class of each. Without `names`, their union."""

    files: tuple[str, ...] = ()
    names: tuple[str, ...] | None = None
    needs_image: bool = False

    def draw(self, image_size: Size | None, max_pixels: int, page: int | None) -> Raster:
        canvas = Canvas(image_size, max_pixels) if image_size else None
        pages = {}
        for path, name in zip(self.files, self.names or ["on"] * len(self.files), strict=True):
            with in_file(path):
                raster = upright(decode_file(path, max_pixels=max_pixels, page=page))
                canvas, pages[raster.pages] = canvas or Canvas(size_of(raster), max_pixels), path
                if size_of(raster) != canvas.size or len(pages) > 1:
                    raise Refusal(
                        "size_mismatch", "the masks of this image differ in size", "check"
                    )
                canvas.add(name, Mask(raster).foreground())
        assert canvas is not None
        drawn = dataclasses.replace(canvas.raster(), pages=max(pages, default=1))
        if self.names is None:
            return Raster(pixels=drawn.pixels * np.uint8(255), one_bit=True, pages=drawn.pages)
        return drawn
