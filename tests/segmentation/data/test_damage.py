"""Valid files of each format, cut and corrupted at random."""

import contextlib
import gzip
import io

import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.segmentation.data.builders import disc, encoded, paletted, photo, read_image, save
from tests.segmentation.data.medical import dicom_bytes
from tfrobust.faults import FaultError
from tfrobust.segmentation.data import (
    ImageFormat,
    LabelScheme,
    Pair,
    ReadLimits,
    read_pair,
)
from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.formats import decode_stream
from tfrobust.segmentation.data.formats.stacks import View
from tfrobust.segmentation.data.survey.pair_scan import ScanRequest, inspect

PIXELS = photo(seed=1)
VOLUME = nibabel.Nifti1Image(PIXELS[..., :1], np.eye(4)).to_bytes()
FILES = {
    **{end: encoded(PIXELS, end) for end in (".png", ".jpg", ".bmp", ".gif", ".webp", ".npy")},
    "palette.png": encoded(paletted(disc(1), [[0, 0, 0], [9, 9, 200]]), ".png"),
    "progressive.jpg": encoded(PIXELS, ".jpg", progressive=True),
    ".tif": encoded(PIXELS, ".tif"),
    "tiled.tif": encoded(PIXELS[..., 0] / 7, ".tif", tile=(16, 16), compression="zlib"),
    "stack.tif": encoded(np.stack([disc()] * 2), ".tif"),
    ".dcm": dicom_bytes(PIXELS[None]),
    ".nii": VOLUME,
    ".nii.gz": gzip.compress(VOLUME, mtime=0),
}
RGB = ImageFormat(channels=3, dtype="uint8")
SCHEME = LabelScheme(names=("a", "b"), labels=(0, 255))
LIMITS = ReadLimits(max_pixels=1_000_000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("damage")
    save(root / "good.png", disc())
    return root


@pytest.mark.parametrize("name", FILES)
@settings(max_examples=80)
@given(data=st.data())
@pytest.mark.sampled(3)
def test_damage_gives_pixels_or_a_finding(folder, name, data):
    content = bytearray(FILES[name])
    place = st.integers(0, min(300, len(content) - 1)) | st.integers(0, len(content) - 1)
    for start, patch in data.draw(st.lists(st.tuples(place, st.binary(min_size=1, max_size=4)))):
        content[start : start + len(patch)] = patch
    length = data.draw(st.none() | place)
    bad, good = str(save(folder / f"bad{name}", bytes(content[:length]))), str(folder / "good.png")
    for pair in (Pair("", bad, good), Pair("", good, bad)):
        found = inspect(ScanRequest(pair, LIMITS.max_pixels))
        assert found.faults or found.slices or (found.image and found.mask)
        with contextlib.suppress(FaultError):
            sample = read_pair(pair, SCHEME, RGB, LIMITS)
            assert sample.image.shape == (32, 48, 3)
            assert set(np.unique(sample.mask)) <= {0, 1, 255}


@pytest.mark.parametrize("name", [".png", "palette.png", ".jpg", "progressive.jpg"])
def test_every_cut_png_or_jpeg_is_a_finding(folder, name):
    content = FILES[name]
    for length in range(1, len(content), 1 + len(content) // 700):
        with pytest.raises(FaultError) as caught:
            read_image(save(folder / "cut", content[:length]), RGB)
        assert caught.value.fault.code == "truncated"


@pytest.mark.parametrize("name", [".jpg", "progressive.jpg"])
def test_every_cut_jpeg_with_an_end_marker_is_a_finding(folder, name):
    content = FILES[name]
    for length in range(2, len(content) - 4):
        with pytest.raises(FaultError):
            read_image(save(folder / "cut", content[:length] + b"\xff\xd9"), RGB)


@pytest.mark.parametrize("name", [".jpg", "progressive.jpg"])
def test_a_check_finds_the_damage_that_decoding_finds(name):
    def verdict(content, view):
        try:
            return decode_stream(io.BytesIO(content), LIMITS.max_pixels, None, view=view).warnings
        except BadFileError as bad_file:
            return bad_file.code, bad_file.message

    sound, verdicts = FILES[name], []
    for place in range(0, len(sound), 3):
        for patch in b"", b"\xff\xd0" + sound[place + 2 :], bytes(9) + sound[place + 9 :]:
            verdicts.append(verdict(sound[:place] + patch, View(only_checks=True)))
            assert verdicts[-1] == verdict(sound[:place] + patch, View())
    assert {each[:1] for each in verdicts} >= {(), ("truncated",), ("corrupt",)}


def test_a_cut_bmp_is_a_finding_even_if_the_script_lets_pillow_pass_it(folder, monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    assert read_image(save(folder / "whole.bmp", PIXELS[:, :45]), RGB).image.shape == (32, 45, 3)
    with pytest.raises(FaultError) as caught:
        read_image(save(folder / "cut", FILES[".bmp"][:-4]), RGB)
    assert caught.value.fault.code == "truncated"


@pytest.mark.parametrize("name", [".gif", ".webp"])
def test_a_header_that_claims_a_huge_picture_is_too_large(folder, name):
    content = bytearray(encoded(PIXELS, name, lossless=True))
    start, size = (6, b"\xff" * 4) if name == ".gif" else (21, b"\xff\xff\xff\x0f")
    content[start : start + 4] = size
    with pytest.raises(FaultError) as caught:
        read_image(save(folder / "huge", bytes(content)), RGB, LIMITS)
    assert caught.value.fault.code == "too_large"
