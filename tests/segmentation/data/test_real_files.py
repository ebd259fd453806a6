import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.segmentation.data.builders import codes, read_image, sources
from tfrobust.audit import audit_dataset
from tfrobust.faults import FaultError
from tfrobust.segmentation.data import ImageFormat
from tfrobust.segmentation.data.formats import decode_file
from tfrobust.segmentation.data.images.conversion import clean_image

DUBAI = [[60, 16, 152], [110, 193, 228], [132, 41, 246], [155] * 3, [226, 169, 41], [254, 221, 58]]
SHAPES = ["circle", "octagon", "polygon", "rectangle"]
LESIONS = ["Microaneurysms", "Haemorrhages", "Hard Exudates", "Soft Exudates", "Optic Disc"]


@pytest.mark.parametrize(
    ("name", "pairs", "classes", "ignored", "warnings"),
    [
        ("camvid", 468, list(range(11)), 11, {"near_duplicate": 148}),  # Frames of a video.
        ("dubai", 18, DUBAI, None, {}),
        ("voc", 3, list(range(21)), 255, {}),
        ("kvasir", 5, [0, 255], None, {"lossy_mask": 5}),
        ("nuclei", 48, [0, 255], None, {}),
        ("bbbc039", 12, [0, 1, 2, 3], None, {"empty_mask": 1, "object_numbers": 1}),
        ("palettes", 5, [0, 1, 2, 3], None, {}),
        ("objects", 6, [0, 255], None, {}),
        ("cityscapes", 1, [0, 1, 2, 4, 5, 7, 8, 10, 11, 13], 255, {}),
        ("yolo", 47, ["background", 0], None, {}),
        ("labelme_shapes", 1, ["background", *SHAPES], None, {"no_area": 1}),
        ("idrid", 3, ["background", *LESIONS], None, {"class_overlap": 1}),
        ("hippocampus", 7425, [0, 1, 2], None, {"near_duplicate": 3}),
    ],
)
def test_real_data_sets(shared_data, name, pairs, classes, ignored, warnings):
    report = audit_dataset(shared_data / name)
    assert (report.pairs, report.usable, codes(report)) == (pairs, pairs, warnings)
    assert (sources(report), report.ignore_label) == (classes, ignored)


@pytest.mark.filterwarnings("ignore:Palette images with Transparency")
def test_pngsuite(shared_data):
    files = sorted((shared_data / "formats/pngsuite").glob("*.png"))
    broken = [path for path in files if path.name.startswith("x")]
    assert (len(files), len(broken)) == (175, 14)
    for path in files:
        if path in broken:
            with pytest.raises(FaultError):
                read_image(path, ImageFormat(channels=3))
            continue
        pixels = read_image(path, ImageFormat(channels=3)).image
        assert pixels.dtype == (np.uint16 if path.stem.endswith("16") else np.uint8)
        with Image.open(path) as image:
            if image.mode == "I;16":
                np.testing.assert_array_equal(pixels[..., 0], image, path.name)
            elif "exif" not in path.name:
                high_bytes = pixels >> 8 if pixels.dtype == np.uint16 else pixels
                np.testing.assert_array_equal(high_bytes, image.convert("RGB"), path.name)


def test_tiff_files(shared_data):
    files = sorted((shared_data / "formats/tiff").glob("*.tif"))
    assert len(files) == 23
    for path in files:
        decoded = decode_file(str(path), max_pixels=10**6)
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            expected = page.asarray()
        if page.axes == "SYX":
            expected = np.moveaxis(expected, 0, -1)
        expected = expected * np.uint8(255) if expected.dtype == bool else expected
        assert clean_image(decoded).pixels.dtype == expected.dtype
        np.testing.assert_array_equal(decoded.pixels.squeeze(), expected, path.name)


def test_a_photo_in_each_orientation_comes_out_upright(shared_data):
    first, *others = (
        read_image(path, ImageFormat(channels=3)).image[::8, ::8].astype(int)
        for path in sorted((shared_data / "formats/exif").glob("*.jpg"))
    )
    assert len(others) == 8
    assert all(np.abs(first - other).mean() < 5 for other in others)
