"""Labels that come as several masks for one image: one for each class, or for each object."""

from __future__ import annotations

import dataclasses

import numpy as np

from tfrobust.segmentation.data.alignment import size_of, upright
from tfrobust.segmentation.data.errors import BadFileError, in_file
from tfrobust.segmentation.data.formats import decode_file
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile
from tfrobust.segmentation.data.formats.stacks import View
from tfrobust.segmentation.data.labels.masks import Mask
from tfrobust.segmentation.data.labels.shapes import Canvas
from tfrobust.segmentation.data.pairs import Annotation, Drawing


@dataclasses.dataclass(frozen=True)
class MaskFiles(Annotation):
    """Masks that are each on or off, with the class of each. Without `names`, their union."""

    files: tuple[str, ...] = ()
    names: tuple[str, ...] | None = None
    needs_image: bool = False

    def draw(self, drawing: Drawing) -> DecodedFile:
        image, max_pixels, page, turn = drawing
        canvas, view = Canvas(image.size, max_pixels) if image else None, View(turn, as_labels=True)
        pages = {}
        for path, name in zip(self.files, self.names or ["on"] * len(self.files), strict=True):
            with in_file(path):
                decoded = upright(decode_file(path, max_pixels=max_pixels, page=page, view=view))
                canvas, pages[decoded.pages] = canvas or Canvas(size_of(decoded), max_pixels), path
                if size_of(decoded) != canvas.size or len(pages) > 1:
                    raise BadFileError(
                        "size_mismatch", "the masks of this image differ in size", "check"
                    )
                canvas.add(name, Mask(decoded).foreground(), is_object=self.names is None)
        assert canvas is not None
        geometry = decoded.geometry if self.files else None
        drawn = dataclasses.replace(
            canvas.decoded(), pages=max(pages, default=1), geometry=geometry
        )
        if self.names is None:
            union = drawn.pixels * np.uint8(255)
            return dataclasses.replace(drawn, pixels=union, one_bit=True, legend=())
        return drawn
