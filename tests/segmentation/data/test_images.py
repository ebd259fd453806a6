import errno
import os
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from tests.segmentation.data.builders import (
    audit,
    codes,
    disc,
    encoded,
    make_set,
    photo,
    read,
    read_image,
    save,
    stripes,
)
from tfrobust.faults import FaultError
from tfrobust.segmentation.data import ImageFormat, discover, files, survey_dataset

pytestmark = pytest.mark.usefixtures("in_process")

RGB = ImageFormat(channels=3)


def with_image(root, name, content, *, others=None, **options):
    """Audits four pairs, of which the first has this image."""
    make_set(root)
    for number in range(4) if others else [0]:
        (root / f"images/{number:02}.png").unlink()
        if number:
            pixels = others()
            colours = "rgb" if pixels.shape[2:] in ((3,), (4,)) else "minisblack"
            save(
                root / f"images/{number:02}.tif", pixels, photometric=colours, planarconfig="contig"
            )
    save(root / "images" / name, content, **options)
    return audit(root)


def refusal(path):
    with pytest.raises(FaultError) as caught:
        read_image(path, RGB)
    return caught.value.fault


@pytest.mark.parametrize("extension", [".png", ".jpg", ".tif", ".bmp", ".gif", ".webp", ".npy"])
def test_formats_are_identified_by_content(tmp_path, extension):
    pixels = np.dstack([stripes(0, 200), stripes(90, 90), stripes(30, 30)])
    content = encoded(pixels, extension)
    wrong = "00.jpg" if extension == ".png" else "00.png"
    for name, expected in ((f"00{extension}", {}), ("00", {}), (wrong, {"wrong_extension": 1})):
        report = with_image(tmp_path / name, name, content)
        assert codes(report) == expected
        assert np.abs(read(report).image - pixels.astype(int)).mean() < 4


def test_a_pickled_array_is_not_loaded(tmp_path):
    assert refusal(save(tmp_path / "a.npy", np.array([[{}]]))).code == "not_an_image"


@pytest.mark.parametrize(
    ("mode", "extension"),
    [
        *((mode, ".png") for mode in ("L", "LA", "RGB", "P", "RGBA", "1")),
        *((mode, ".tif") for mode in ("P", "RGBA", "CMYK", "1")),
        ("CMYK", ".jpg"),
        ("1", ".bmp"),
    ],
)
@pytest.mark.parametrize("majority", ["L", "RGB"])
def test_colour_modes_are_converted_to_the_majority(tmp_path, mode, extension, majority):
    image = Image.fromarray(stripes((250, 40, 10), (0, 90, 200), (255, 255, 255))).convert(mode)
    others = (lambda: photo(1)) if majority == "L" else None
    report = with_image(tmp_path, f"00{extension}", image, others=others)
    assert not report.findings
    expected = np.atleast_3d(image.convert("RGB").convert(majority)).astype(int)
    assert np.abs(read(report).image - expected).mean() < (4 if extension == ".jpg" else 0.6)


def test_the_fourth_band_of_a_tiff_is_data(tmp_path):
    pixels = photo(4)
    report = with_image(tmp_path, "00.tif", pixels, others=lambda: photo(4))
    np.testing.assert_array_equal(read(report).image, pixels)


@pytest.mark.parametrize(
    ("bands", "dtype", "top", "options"),
    [
        (1, np.uint16, 65535, {}),
        (1, np.uint16, 4095, {"compression": "lzw"}),
        (3, np.float32, 0.5, {"tile": (16, 16), "photometric": "rgb"}),
        (1, np.int16, -3000, {"byteorder": ">"}),
        (7, np.uint16, 10000, {"planarconfig": "contig"}),
        (7, np.uint16, 10000, {"planarconfig": "separate"}),
    ],
)
def test_tiff_at_full_depth(tmp_path, bands, dtype, top, options):
    def another():
        return photo(bands, dtype=dtype, top=top)

    pixels = another()
    stored = np.moveaxis(pixels, -1, 0) if "separate" in options.values() else pixels
    report = with_image(tmp_path, "00.tif", stored, others=another, **options)
    assert not report.findings
    np.testing.assert_array_equal(read(report).image.squeeze(), pixels)
    assert survey_dataset(discover(tmp_path)).mean == pytest.approx([top / 2] * bands, rel=0.05)


@pytest.mark.parametrize(
    ("dtype", "top"),
    [(np.uint8, 255), (np.uint16, 65535), (np.int16, -1), (np.float32, 0)],
)
def test_a_tiff_that_shows_zero_as_white_is_inverted(tmp_path, dtype, top):
    stored, tags = photo(1, dtype=dtype, top=200) + 1, [(42113, "s", 0, "0", True)]
    stored[0] = 0
    path = save(tmp_path / "a.tif", stored, photometric="miniswhite", extratags=tags)
    found = read_image(path, ImageFormat(channels=1))
    np.testing.assert_array_equal(found.image[1:, :, 0], top - stored[1:].astype(float))
    np.testing.assert_array_equal(found.nodata, stored == 0)


def test_a_tiff_that_does_not_say_what_zero_is_keeps_its_values(tmp_path):
    stored = photo(1)
    content = encoded(stored, ".tif").replace(b"\x06\x01\x03\0", b"\x07\x01\x03\0", 1)
    with tifffile.TiffFile(save(tmp_path / "a.tif", content)) as tiff:
        assert 262 not in tiff.pages.first.tags
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif", RGB).image[..., 0], stored)


@pytest.mark.parametrize("labels", [(0, 255), (0, 1, 2)])
def test_a_mask_that_shows_zero_as_white_keeps_its_labels(tmp_path, labels):
    """ImageJ saves its masks so."""
    stored = photo(1)
    save(tmp_path / "images/a.tif", stored, photometric="miniswhite")
    save(tmp_path / "masks/a.tif", stripes(*labels), photometric="miniswhite")
    sample = read(audit(tmp_path))
    np.testing.assert_array_equal(sample.mask, stripes(*range(len(labels))))
    with Image.open(tmp_path / "images/a.tif") as shown:
        np.testing.assert_array_equal(sample.image[..., 0], shown)


def test_sixteen_bit_colour_png_keeps_its_depth(tmp_path):
    pixels = photo(dtype=np.uint16, top=65535)
    path = save(tmp_path / "a.png", imagecodecs.png_encode(pixels))
    np.testing.assert_array_equal(read_image(path, RGB).image, pixels)


def test_an_array_may_have_its_bands_first(tmp_path):
    pixels = photo()
    report = with_image(tmp_path, "00.npy", np.moveaxis(pixels, -1, 0))
    np.testing.assert_array_equal(read(report).image, pixels)


def test_mixed_depths_are_scaled_with_a_warning(tmp_path):
    pixels = photo(1)
    report = with_image(tmp_path / "a", "00.png", pixels * np.uint16(257), others=lambda: photo(1))
    assert codes(report) == {"mixed_depth": 1}
    np.testing.assert_array_equal(read(report).image[..., 0], pixels)
    report = with_image(
        tmp_path / "b", "00.png", pixels, others=lambda: photo(1, dtype=np.uint16, top=4095)
    )
    np.testing.assert_allclose(read(report).image[..., 0], pixels / 255 * 4095, atol=0.51)
    report = with_image(tmp_path / "c", "00.tif", photo(1, dtype=np.int16, top=-900))
    assert codes(report) == {"depth_mismatch": 1}


PNG = encoded(photo(), ".png")
JPEG = encoded(photo(size=(96, 96)), ".jpg", quality=90)


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (b"", "empty"),
        (bytes(5000), "not_an_image"),
        (b"<!DOCTYPE html><html>", "not_an_image"),
        (b"BMW is a make of car, and this is a note about it", "not_an_image"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "lfs_pointer"),
        (PNG[:500], "truncated"),
        (PNG[:500] + bytes([PNG[500] ^ 1]) + PNG[501:], "corrupt"),
        (JPEG[:2000], "truncated"),
        (JPEG[:2000] + b"\xff\xd9", "truncated"),
        (JPEG[:2000] + bytes(1024) + JPEG[3024:], "corrupt"),
        (JPEG[:-2002] + bytes(2000) + JPEG[-2:], "corrupt"),
        *((encoded(photo(), end)[:900], "truncated") for end in (".tif", ".bmp", ".gif", ".npy")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_files_are_errors(tmp_path, content, code):
    report = with_image(tmp_path, "00.png", content)
    assert (codes(report), report.usable) == ({code: 1}, 3)


def test_holes_in_real_jpeg_files_are_errors(tmp_path, shared_data):
    random = np.random.default_rng(0)
    for path in sorted((shared_data / "camvid/val").iterdir()):
        data = path.read_bytes()
        start, size = random.integers(1000, len(data) - 5000), random.choice([512, 4096])
        holed = data[:start] + bytes(size) + data[start + size :]
        assert refusal(save(tmp_path / "a.jpg", holed)).code == "corrupt"


@pytest.mark.parametrize("padding", [bytes(20), bytes(3000), b"\x55" * 40])
def test_jpeg_padding_is_a_warning(tmp_path, padding):
    padded = read_image(save(tmp_path / "a.jpg", JPEG[:-2] + padding + JPEG[-2:]), RGB)
    assert [fault.code for fault in padded.warnings] == ["jpeg_padding"]
    np.testing.assert_array_equal(
        padded.image, read_image(save(tmp_path / "b.jpg", JPEG), RGB).image
    )


@pytest.mark.parametrize(
    "content",
    [
        JPEG + b"a video, or a maker's notes" + bytes(500),
        JPEG[:20] + b"\0\0\0" + JPEG[20:],
        encoded(photo(), ".jpg", progressive=True),
        encoded(np.pad(photo(1), ((0, 800), (0, 800))), ".jpg", optimize=True),
    ],
    ids=["trailer", "gap in the header", "progressive", "run of zeros"],
)
def test_harmless_jpeg_oddities(tmp_path, content):
    assert not read_image(save(tmp_path / "a.jpg", content), RGB).warnings


@pytest.mark.parametrize("extension", [".jpg", ".png", ".webp"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_orientation_is_applied(tmp_path, orientation, extension):
    exif = Image.Exif()
    exif[274] = orientation
    path = save(tmp_path / f"a{extension}", photo(), exif=exif)
    result = read_image(path, RGB)
    with Image.open(path) as image:
        np.testing.assert_allclose(result.image, ImageOps.exif_transpose(image), atol=2)
    assert [fault.code for fault in result.warnings] == ["exif_orientation"]


@pytest.mark.parametrize(("size", "applied"), [((48, 32), True), ((32, 48), False)])
def test_exif_orientation_yields_to_the_mask(tmp_path, size, applied):
    exif, pixels = Image.Exif(), photo(size=size)
    exif[274] = 6
    report = with_image(tmp_path, "00.png", pixels, exif=exif)
    assert codes(report) == {"exif_orientation": 1}
    np.testing.assert_array_equal(read(report).image, np.rot90(pixels, -1 if applied else 0))


@pytest.mark.parametrize("value", [np.nan, np.inf, -9999, -3.4e38])
def test_nodata_is_filled_and_ignored(tmp_path, value):
    def another():
        return photo(1, dtype=np.float32, top=1)

    pixels, tags = another(), [(42113, "s", 0, "-9999", True)]
    pixels[:10] = value
    report = with_image(tmp_path, "00.tif", pixels, others=another, extratags=tags)
    assert codes(report) == {"nodata": 1}
    sample = read(report)
    assert 0 <= sample.image.min() <= sample.image.max() <= 1
    assert (sample.mask[:10] == 255).all() and (sample.mask[10:] < 2).all()
    survey = survey_dataset(discover(tmp_path), validation=False)
    assert (*survey.mean, *survey.std) == pytest.approx((0.5, 12**-0.5), abs=0.01)
    save(tmp_path / "images/00.tif", np.full_like(pixels, value), extratags=tags)
    assert codes(audit(tmp_path)) == {"no_valid_pixels": 1}


def test_labels_that_lie_on_nodata_alone(tmp_path):
    make_set(tmp_path, [stripes(255, 1), stripes(0, 1, 2, 255), stripes(0, 1, 2)])
    (tmp_path / "images/00.png").unlink()
    save(tmp_path / "images/00.npy", stripes(7, np.nan, dtype=np.float32))
    assert [fault.code for fault in audit(tmp_path).errors] == ["no_valid_pixels"]


@pytest.mark.parametrize("bands", [2, 4, 5])
def test_other_band_counts_are_errors(tmp_path, bands):
    report = with_image(tmp_path, "00.tif", photo(bands), planarconfig="contig")
    assert codes(report) == {"channel_mismatch": 1}


@pytest.mark.parametrize("extension", [".tif", ".npy", ".gif", ".png"])
def test_stacks_become_samples(tmp_path, extension):
    images = np.stack([photo(1) for _ in range(5)])
    masks = np.stack([np.roll(disc(), shift, axis=1) for shift in range(5)])
    for folder, stack in (("images", images), ("masks", masks)):
        first, *rest = map(Image.fromarray, stack)
        if extension in (".gif", ".png"):
            save(tmp_path / folder / f"a{extension}", first, save_all=True, append_images=rest)
        else:
            save(tmp_path / folder / f"a{extension}", stack)
    report = audit(tmp_path)
    assert (report.usable, report.findings) == (5, [])
    np.testing.assert_array_equal(read(report, 3).image[..., 0], images[3])
    np.testing.assert_array_equal(read(report, 3).mask, masks[3] // 255)


@pytest.mark.parametrize("flavour", ["imagej", "ome"])
def test_pages_declared_as_channels_are_bands(tmp_path, flavour):
    pixels = photo(5)
    options = {flavour: True, "metadata": {"axes": "CYX"}}
    report = with_image(
        tmp_path, "00.tif", np.moveaxis(pixels, -1, 0), others=lambda: photo(5), **options
    )
    np.testing.assert_array_equal(read(report).image, pixels)


@pytest.mark.parametrize("extension", [".tif", ".gif", ".webp", ".png"])
def test_other_pages_are_an_error(tmp_path, extension):
    first, second = Image.fromarray(photo()), Image.fromarray(photo())
    report = with_image(tmp_path, f"00{extension}", first, save_all=True, append_images=[second])
    assert codes(report) == {"multi_page": 1}


def test_overviews_and_previews_are_not_pages(tmp_path):
    pixels = photo()
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(pixels, metadata=None)
        tiff.write(pixels[::2, ::2], subfiletype=1, metadata=None)
        tiff.write(pixels[::8, ::8], metadata=None)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif", RGB).image, pixels)
    preview = Image.fromarray(pixels[::2, ::2])
    phone = encoded(pixels, ".mpo", save_all=True, append_images=[preview])
    assert read_image(save(tmp_path / "a.jpg", phone), RGB).image.shape == pixels.shape


def test_the_pixel_limit(tmp_path):
    def claiming(side):
        header = b"IHDR" + struct.pack(">II", side, side) + PNG[24:29]
        return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]

    assert refusal(save(tmp_path / "a.png", claiming(100_000))).code == "too_large"
    assert refusal(save(tmp_path / "a.png", claiming(20_000))).code == "corrupt"
    for extension in (".png", ".jpg", ".tif", ".bmp", ".gif", ".webp", ".npy"):
        save(tmp_path / f"set/a{extension[1:]}{extension}", photo())
    assert codes(audit(tmp_path / "set", max_pixels=32 * 48 - 1)) == {"too_large": 7}
    assert not audit(tmp_path / "set", max_pixels=32 * 48).errors


def test_links_and_pipes_are_unreadable(tmp_path):
    make_set(tmp_path)
    for name in ("00", "01"):
        (tmp_path / f"images/{name}.png").unlink()
    (tmp_path / "images/00.png").symlink_to("nowhere")
    os.mkfifo(tmp_path / "images/01.png")
    assert codes(audit(tmp_path)) == {"unreadable": 2}
    assert refusal(tmp_path / "absent.png").code == "unreadable"


def test_a_passing_io_error_is_retried(tmp_path, monkeypatch):
    failures = [OSError(errno.EIO, "Input/output error")] * 6

    def flaky_open(path, mode):
        if failures:
            raise failures.pop()
        return open(path, mode)

    monkeypatch.setattr(files, "open", flaky_open, raising=False)
    monkeypatch.setattr(files, "_RETRY_DELAYS", (0, 0, 0))
    path = save(tmp_path / "a.png", PNG)
    assert refusal(path).code == "unreadable"
    assert read_image(path, RGB).image.any() and not failures


def test_a_constant_image_is_a_warning(tmp_path):
    report = with_image(tmp_path, "00.png", stripes((9, 8, 7)))
    assert (codes(report), report.usable) == ({"constant_image": 1}, 4)


def test_duplicates_and_leaks_go_by_pixels(tmp_path):
    for split in ("train", "val"):
        make_set(tmp_path / split)
    twice, leaked = photo(), photo()
    for number, pixels in enumerate([twice, twice, leaked]):
        save(tmp_path / f"train/images/{number:02}.png", pixels)
    (tmp_path / "val/images/03.png").unlink()
    save(tmp_path / "val/images/03.bmp", leaked)
    report = audit(tmp_path)
    assert [
        (f.code, report.shorten(f.path), *map(report.shorten, f.related)) for f in report.findings
    ] == [
        ("duplicate", "train/images/01.png", "train/images/00.png"),
        ("split_leak", "val/images/03.bmp", "train/images/02.png"),
    ]
    assert report.usable == 8
