"""The hashes of the images' pixels, by which exact copies are known."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tfrobust.segmentation.data.pairs import Pair
from tfrobust.segmentation.data.survey.pair_scan import PairReport, ScanRequest
from tfrobust.segmentation.data.survey.pair_scanner import PairScanner


def digests_of(
    verdicts: Sequence[PairReport], inspector: PairScanner, max_pixels: int
) -> dict[Pair, bytes]:
    """Returns the hash of each image, and decodes those that the scan has passed over.

    Blank images are alike without being copies, so they get none. Nor does an image that fails
    here: training will name it.
    """
    found = {each.pair: each.found for each in verdicts}
    unread = [pair for pair, inspection in found.items() if inspection.image is None]
    alone = (dataclasses.replace(pair, mask="", region=None, annotation=None) for pair in unread)
    if requests := [ScanRequest(image, max_pixels) for image in alone]:
        found.update(zip(unread, (v.found for v in inspector.verdicts(requests)), strict=True))
    return {
        pair: each.digest
        for pair, each in found.items()
        if each.image is not None
        and not any(fault.code == "constant_image" for fault in each.faults)
        and (pair.slice is None or each.image.std)
    }
