"""What a worker process finds out about one pair, before the scheme is known."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterator, Mapping

import numpy as np

from tfrobust.faults import Fault
from tfrobust.segmentation.data.alignment import aligned, decode_image, decode_mask, size_of
from tfrobust.segmentation.data.errors import BadFileError, in_file
from tfrobust.segmentation.data.files import file_stamp
from tfrobust.segmentation.data.formats import decode_file
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile, geometry_of
from tfrobust.segmentation.data.formats.registry import is_volume
from tfrobust.segmentation.data.geometry import Size
from tfrobust.segmentation.data.images.conversion import (
    CleanImage,
    ImageFacts,
    clean_image,
    with_moments,
)
from tfrobust.segmentation.data.images.near_duplicates import sketch_of
from tfrobust.segmentation.data.images.resizing import is_scaled, resize_nearest
from tfrobust.segmentation.data.labels.masks import Mask, MaskSummary
from tfrobust.segmentation.data.labels.shapes import hidden_pixels, touching_objects
from tfrobust.segmentation.data.pairs import Pair
from tfrobust.segmentation.data.reader import (
    KeptMask,
    as_warnings,
    clean_unlabelled_image,
    fault_of,
)
from tfrobust.segmentation.data.survey.volumes import VolumeMatch, match_volumes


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
        hidden: For each class, its pixels that lie under a shape of another class.
        objects: How many objects were drawn, and how many of them touch one of their own class.
        volume: How the two lie, where the image is a medical volume.
        spacing: The millimetres between the slices, rows and columns of a stack, if known.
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
    hidden: Mapping[str, int] | None = None
    objects: tuple[int, int] = (0, 0)
    volume: VolumeMatch | None = None
    spacing: tuple[float, ...] = ()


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

    is_one_file = pair.annotation is None and pair.region is None and pair.block is None
    stamp = file_stamp(pair.mask) if request.mask_bytes and is_one_file else ()
    is_drawn_last = pair.annotation is not None and pair.annotation.needs_image
    image = mask = picture = None
    if pair.mask and not is_drawn_last:
        with noting(pair.mask):
            mask = decode_mask(pair, request.max_pixels)
    if pair.slice is None and not found.faults and (whole := _as_stack(request, mask)):
        return whole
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
            found.spacing = () if pair.slice is None else geometry_of(image).millimetres or ()
            found.digest, found.sketch = _digest(picture), sketch_of(picture.pixels)
    if mask is not None:
        with noting(pair.mask):
            labels = Mask(mask)
            found.faults += tuple(as_warnings(pair, pair.mask, mask.warnings))
            found.mask, found.size = labels.summary(), size_of(mask)
            found.hidden, found.objects = hidden_pixels(mask) or None, touching_objects(mask)
            if stamp and labels.nbytes <= request.mask_bytes:
                found.kept = KeptMask(labels, stamp)
            if picture is not None and picture.nodata is not None:
                ranks = labels.relabel(np.arange(len(labels.labels), dtype=np.int32), -1)
                ranks = resize_nearest(ranks, picture.nodata.shape)[~picture.nodata]
                found.measured = tuple(np.unique(ranks[ranks >= 0]).tolist())
    return found


def _as_stack(request: ScanRequest, mask: DecodedFile | None) -> PairScan | None:
    """Returns what is found of two stacks as wholes, or `None` if they are to be read as images."""
    pair = request.pair
    if not (pair.image and is_volume(pair.image)) or (pair.mask and mask is None):
        return PairScan(slices=slices) if (slices := _matching_slices(request, mask)) else None
    try:
        image = geometry_of(decode_image(pair, request.max_pixels))
        labels = geometry_of(mask) if mask else None
        match = match_volumes(image, labels)
        shape = labels.turned(match.turn).shape if labels else image.shape
        if not image.is_stack or len(shape) < 3 or shape[0] != image.shape[0]:
            return None
        if not is_scaled((shape[1], shape[2]), image.size, max(image.size) / max(shape[1:])):
            sizes = ("x".join(map(str, (*each[1:], each[0]))) for each in (shape, image.shape))
            with in_file(pair.mask):
                message = "the mask has {} voxels, and its volume {}".format(*sizes)
                raise BadFileError("size_mismatch", message, "check")
    except BadFileError as bad_file:
        return PairScan(faults=(fault_of(pair, pair.image, bad_file),))
    return PairScan(slices=shape[0], volume=match) if shape[0] > 1 or match.turn else None


def _matching_slices(request: ScanRequest, mask: DecodedFile | None) -> int:
    """Returns the length of two stacks, or 0 if the files are not such."""
    pair = request.pair
    if mask is None or not pair.image:
        return 0
    # The first axis of an array may be bands or slices.
    has_bands = mask.pixels.shape[-1] > 1 or bool(mask.legend and not pair.annotation)
    if mask.pages == 1 and not (has_bands and pair.mask.lower().endswith(".npy")):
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
