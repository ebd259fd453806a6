"""What a worker process finds out about one pair, before the scheme is known."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterator

import numpy as np

from tfrobust.corpus.decoders import decode_file
from tfrobust.corpus.decoders.raster import Raster, Refusal
from tfrobust.corpus.images import ImageFacts, Picture, as_picture
from tfrobust.corpus.labels.masks import Mask, MaskSummary
from tfrobust.corpus.pairs import Pair
from tfrobust.corpus.reader import (
    KeptMask,
    align,
    as_warnings,
    blame,
    file_stamp,
    lone_picture,
    upright,
)
from tfrobust.faults import Fault, FaultError


@dataclasses.dataclass(frozen=True, slots=True)
class Request:
    """A pair to inspect. An empty path stands for a file that is absent or is to be skipped.

    Attributes:
        pair: The files.
        max_pixels: The size past which a file is refused.
        with_image: Whether to decode the image. That of a stack is decoded in any case.
        mask_bytes: The most memory that the decoded mask may take, to be handed back.
    """

    pair: Pair
    max_pixels: int
    with_image: bool = True
    mask_bytes: int = 0


@dataclasses.dataclass(slots=True)
class Inspection:
    """The findings about one pair that do not depend on the rest of the data set.

    Attributes:
        faults: The errors and warnings so far.
        slices: The length of two stacks that match, which are then inspected slice by slice.
        size: The height and width of the mask.
        image: The facts of the image, if it was decoded.
        digest: A hash of its pixels.
        mask: The summary of the mask, if it was decoded.
        measured: Where the image has nodata, the mask's labels that lie on other pixels.
        kept: The decoded mask, if it was wanted.
    """

    faults: tuple[Fault, ...] = ()
    slices: int = 0
    size: tuple[int, ...] = ()
    image: ImageFacts | None = None
    digest: bytes = b""
    mask: MaskSummary | None = None
    measured: tuple[int, ...] | None = None
    kept: KeptMask | None = None


def inspect(request: Request) -> Inspection:
    """Decodes both files in full. A fault in one does not hide a fault in the other."""
    pair, found = request.pair, Inspection()

    @contextlib.contextmanager
    def noting(path: str | None) -> Iterator[None]:
        try:
            with blame(pair, path) if path else contextlib.nullcontext():
                yield
        except FaultError as error:
            found.faults += (error.fault,)

    def decoded(path: str) -> Raster | None:
        with noting(path):
            return decode_file(path, max_pixels=request.max_pixels, page=pair.slice)
        return None

    stamp = file_stamp(pair.mask) if request.mask_bytes else ()
    mask = decoded(pair.mask) if pair.mask else None
    if mask is not None and pair.slice is None and (slices := _matching_slices(request, mask)):
        return Inspection(slices=slices)
    is_stack = pair.slice is not None or (mask is not None and mask.pages > 1)
    image = decoded(pair.image) if pair.image and (request.with_image or is_stack) else None
    aligned = False
    if image is not None and mask is not None:
        with noting(None):
            image, mask = align(pair, image, mask)
            aligned = True
    picture = None
    if image is not None:
        with noting(pair.image):
            picture = as_picture(image) if pair.mask else lone_picture(image)
            notes = image.warnings + picture.warnings if pair.mask else picture.warnings
            found.faults += tuple(as_warnings(pair, pair.image, notes))
            found.image, found.digest = picture.facts, _digest(picture)
    if mask is not None:
        with noting(pair.mask):
            mask = upright(mask)
            labels = Mask(mask)
            found.faults += tuple(as_warnings(pair, pair.mask, mask.warnings))
            found.mask, found.size = labels.summary(), mask.pixels.shape[:2]
            if stamp and labels.nbytes <= request.mask_bytes:
                found.kept = KeptMask(labels, stamp)
            if aligned and picture is not None and picture.nodata is not None:
                ranks = labels.relabel(np.arange(len(labels.labels), dtype=np.int32))
                found.measured = tuple(np.unique(ranks[~picture.nodata]).tolist())
    return found


def _matching_slices(request: Request, mask: Raster) -> int:
    """Returns the length of two stacks, or 0 if the files are not stacks of one length."""
    pair = request.pair
    # The first axis of an array may be bands or slices; a mask's bands make little sense.
    may_be_stack = mask.pixels.shape[-1] > 1 and pair.mask.lower().endswith(".npy")
    if not pair.image or (mask.pages == 1 and not may_be_stack):
        return 0
    try:
        lengths = {
            decode_file(path, max_pixels=request.max_pixels, page=0).pages
            for path in (pair.image, pair.mask)
        }
    except Refusal:
        return 0
    return max(lengths) if len(lengths) == 1 and max(lengths) > 1 else 0


def _digest(picture: Picture) -> bytes:
    """Hashes the pixels, alike for a grey image and its copy in three equal channels."""
    pixels = picture.pixels[..., : picture.facts.channels]
    if pixels.shape[-1] == 3 and all(
        (part == part[..., :1]).all() for part in (pixels[::16, ::16], pixels)
    ):
        pixels = pixels[..., :1]
    digest = hashlib.sha1(repr(pixels.shape).encode(), usedforsecurity=False)
    digest.update(np.ascontiguousarray(pixels).data)
    return digest.digest()
