"""What a worker process finds out about one pair, before the scheme is known."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterator

import numpy as np

from tfrobust.faults import Fault
from tfrobust.segmentation.data.alignment import aligned, decode_image, decode_mask, size_of
from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.files import file_stamp
from tfrobust.segmentation.data.formats import decode_file
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile
from tfrobust.segmentation.data.formats.registry import is_volume
from tfrobust.segmentation.data.images.conversion import (
    CleanImage,
    ImageFacts,
    clean_image,
    with_moments,
)
from tfrobust.segmentation.data.images.near_duplicates import sketch_of
from tfrobust.segmentation.data.images.resizing import Size, resize_nearest
from tfrobust.segmentation.data.labels.masks import Mask, MaskSummary
from tfrobust.segmentation.data.pairs import Pair
from tfrobust.segmentation.data.reader import (
    KeptMask,
    as_warnings,
    clean_unlabelled_image,
    fault_of,
)


@dataclasses.dataclass(frozen=True, slots=True)
class ScanRequest:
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
class PairScan:
    """The findings about one pair that do not depend on the rest of the data set.

    Attributes:
        faults: The errors and warnings so far.
        slices: The length of two stacks that match, which are then inspected slice by slice.
        size: The height and width of the mask.
        image: The facts of the image, if it was decoded.
        digest: A hash of its pixels.
        sketch: What a picture that is nearly the same has in common with it.
        mask: The summary of the mask, if it was decoded.
        measured: Where the image has nodata, the mask's labels that lie on other pixels.
        kept: The decoded mask, if it was wanted.
        overlap: The pixels that the masks of several classes claim.
    """

    faults: tuple[Fault, ...] = ()
    slices: int = 0
    size: Size = (0, 0)
    image: ImageFacts | None = None
    digest: bytes = b""
    sketch: bytes = b""
    mask: MaskSummary | None = None
    measured: tuple[int, ...] | None = None
    kept: KeptMask | None = None
    overlap: int = 0


@dataclasses.dataclass(slots=True)
class PairReport:
    """All that is known of one pair. `class_pixels` has the classes that its mask holds."""

    pair: Pair
    found: PairScan
    class_pixels: dict[int, int] = dataclasses.field(default_factory=dict)

    @property
    def error(self) -> Fault | None:
        """The first error of the pair."""
        return next((fault for fault in self.found.faults if fault.severity == "error"), None)

    @property
    def usable(self) -> bool:
        """Whether the pair has no error."""
        return self.error is None


def inspect(request: ScanRequest) -> PairScan:
    """Decodes both files in full. A fault in one does not hide a fault in the other."""
    pair, found = request.pair, PairScan()

    @contextlib.contextmanager
    def noting(path: str) -> Iterator[None]:
        try:
            yield
        except BadFileError as bad_file:
            found.faults += (fault_of(pair, path, bad_file),)

    is_one_file = pair.annotation is None and pair.region is None
    stamp = file_stamp(pair.mask) if request.mask_bytes and is_one_file else ()
    is_drawn_last = pair.annotation is not None and pair.annotation.needs_image
    image = mask = picture = None
    if pair.mask and not is_drawn_last:
        with noting(pair.mask):
            mask = decode_mask(pair, request.max_pixels)
    if pair.slice is None and (slices := _matching_slices(request, mask)):
        return PairScan(slices=slices)
    is_stack = pair.slice is not None or (mask is not None and mask.pages > 1)
    if pair.image and (request.with_image or is_stack or is_drawn_last):
        with noting(pair.image):
            image = decode_image(pair, request.max_pixels)
    if image is not None:
        with noting(pair.mask):
            mask = decode_mask(pair, request.max_pixels, image) if is_drawn_last else mask
            image = image if mask is None else aligned(pair, image, mask)
        with noting(pair.image):
            picture = clean_image(image) if pair.mask else clean_unlabelled_image(pair, image)
            notes = image.warnings + picture.warnings if pair.mask else picture.warnings
            found.faults += tuple(as_warnings(pair, pair.image, notes))
            is_measured = picture.facts.dtype != "uint8" or pair.slice is not None
            found.image = with_moments(picture) if is_measured else picture.facts
            found.digest, found.sketch = _digest(picture), sketch_of(picture.pixels)
    if mask is not None:
        with noting(pair.mask):
            labels = Mask(mask)
            found.faults += tuple(as_warnings(pair, pair.mask, mask.warnings))
            found.mask, found.size, found.overlap = labels.summary(), size_of(mask), mask.overlap
            if stamp and labels.nbytes <= request.mask_bytes:
                found.kept = KeptMask(labels, stamp)
            if picture is not None and picture.nodata is not None:
                ranks = labels.relabel(np.arange(len(labels.labels), dtype=np.int32), -1)
                ranks = resize_nearest(ranks, picture.nodata.shape)[~picture.nodata]
                found.measured = tuple(np.unique(ranks[ranks >= 0]).tolist())
    return found


def _matching_slices(request: ScanRequest, mask: DecodedFile | None) -> int:
    """Returns the length of two stacks, or of a lone volume; or 0 if the files are not such."""
    pair = request.pair
    if mask is None:
        may_be_stack = not pair.mask and is_volume(pair.image)
    else:  # The first axis of an array may be bands or slices; a mask's bands make little sense.
        has_bands = mask.pixels.shape[-1] > 1 and pair.mask.lower().endswith(".npy")
        may_be_stack = mask.pages > 1 or has_bands
    if not pair.image or not may_be_stack:
        return 0
    try:
        lengths = {
            decode_file(path, max_pixels=request.max_pixels, page=0).pages for path in pair.id.files
        }
    except BadFileError:
        return 0
    return max(lengths) if len(lengths) == 1 and max(lengths) > 1 else 0


def _digest(picture: CleanImage) -> bytes:
    """Hashes the pixels, alike for a grey image and its copy in three equal channels."""
    pixels = picture.pixels[..., : picture.facts.channels]
    if pixels.shape[-1] == 3 and all(
        (part == part[..., :1]).all() for part in (pixels[::16, ::16], pixels)
    ):
        pixels = pixels[..., :1]
    digest = hashlib.sha1(repr(pixels.shape).encode(), usedforsecurity=False)
    digest.update(np.ascontiguousarray(pixels).data)
    return digest.digest()
