import importlib.util

import numpy as np
import pytest

from tests.segmentation.data.builders import (
    audit,
    codes,
    disc,
    make_set,
    photo,
    read,
    read_image,
    save,
)
from tests.segmentation.data.medical import dicom_bytes, exr_bytes
from tfrobust.audit import audit_dataset
from tfrobust.faults import FaultError, UsageError
from tfrobust.segmentation.data import ImageFormat
from tfrobust.segmentation.data.formats import exr

pytestmark = pytest.mark.usefixtures("in_process")
needs_extra = pytest.mark.skipif(
    importlib.util.find_spec("tensorflow_io") is None, reason="needs tensorflow-io"
)

SCAN = photo(1, dtype=np.uint16, top=4095)[None, ..., None]


@pytest.fixture
def without_extra(monkeypatch):
    monkeypatch.setattr(exr, "_tensorflow_io", lambda: None)


def with_images(root, contents, extension):
    for number, content in enumerate(contents):
        save(root / f"images/x{number}{extension}", content)
        save(root / f"masks/x{number}.png", disc())
    return root


@pytest.mark.usefixtures("without_extra")
def test_without_the_extra_one_message_says_how_to_install_it(tmp_path):
    with_images(tmp_path, [exr_bytes(photo(dtype=np.float32))] * 4, "")
    with pytest.raises(UsageError, match=r"pip install .* tensorflow-io=="):
        audit_dataset(tmp_path)
    report = audit_dataset(make_set(tmp_path, 6))
    assert (codes(report), report.usable) == ({"missing_decoder": 1}, 6)
    assert len(report.findings[0].related) == 3


@pytest.mark.parametrize(
    ("pixels", "options", "expected"),
    [
        (SCAN, {}, SCAN),
        (SCAN, {"photometric": b"MONOCHROME1"}, 65535 - SCAN),
        (SCAN, {"implicit": True}, SCAN),
        (SCAN.astype(np.int16) - 2000, {}, SCAN - 2000.0),
        (SCAN, {"rescale": (-1024, 2.5)}, SCAN * 2.5 - 1024),
        (photo(seed=0)[None], {}, photo(seed=0)[None]),
    ],
)
def test_dicom_keeps_its_values(tmp_path, pixels, options, expected):
    report = audit(with_images(tmp_path, [dicom_bytes(pixels, **options)], ".dcm"))
    assert not report.findings
    np.testing.assert_array_equal(read(report).image, expected[0])


def test_dicom_frames_pair_with_a_mask_stack(tmp_path):
    save(tmp_path / "images/a", dicom_bytes(np.concatenate([SCAN, SCAN + 1])))
    save(tmp_path / "masks/a.tif", np.stack([disc()] * 2))
    np.testing.assert_array_equal(read(audit(tmp_path), 1).image, SCAN[0] + 1)


@needs_extra
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_openexr_keeps_its_values_and_drops_alpha(tmp_path, dtype):
    pixels = photo(4, dtype=dtype, top=50)
    report = audit(with_images(tmp_path, [exr_bytes(pixels, "RGBA")], ".exr"))
    np.testing.assert_array_equal(read(report).image, pixels[..., :3])


@pytest.mark.parametrize(
    "content",
    [dicom_bytes(SCAN), pytest.param(exr_bytes(photo(dtype=np.float32)), marks=needs_extra)],
    ids=["dicom", "openexr"],
)
def test_a_file_cut_anywhere_is_an_error(tmp_path, content):
    for length in [*range(133, 400, 7), *range(400, len(content), 211), len(content) - 1]:
        with pytest.raises(FaultError) as caught:
            read_image(save(tmp_path / "a", content[:length]), ImageFormat(channels=3))
        assert caught.value.fault.code == "truncated" or length < 400


def test_worker_processes_decode_them(tmp_path, monkeypatch):
    monkeypatch.undo()
    contents = [dicom_bytes(SCAN), dicom_bytes(SCAN[:, ::-1]), dicom_bytes(SCAN)[:-100]]
    report = audit(with_images(tmp_path, contents, ".dcm"))
    assert (codes(report), report.usable) == ({"truncated": 1}, 2)
