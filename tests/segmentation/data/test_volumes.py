import io
import json

import nibabel
import numpy as np
import pydicom
import pytest
from imagecodecs import jpegls_encode
from PIL import Image

from tests.segmentation.data.builders import audit, encoded, names, photo, read, save, stripes
from tests.segmentation.data.medical import dicom_bytes
from tfrobust.segmentation.data import SplitOptions, discover, spill, survey_dataset
from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.formats import decode_file, nifti, pillow, stacks, tiff
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile

pytestmark = pytest.mark.usefixtures("in_process")

AFFINE = np.diag([0.5, 0.5, 3, 1])
LABELS = np.dstack([stripes(0), stripes(0, 1), stripes(0, 1, 2), stripes(0, 2)])


def scan(top=1000):
    return photo(4, dtype=np.float32, top=top)


def volume(path, voxels, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels, affine), path)
    return path


def write(root, scans, channel="_0000"):
    for number, voxels in enumerate(scans):
        volume(root / f"imagesTr/case_{number}{channel}.nii.gz", voxels)
        volume(root / f"labelsTr/case_{number}.nii.gz", LABELS)
    return root


@pytest.mark.parametrize(
    "labels", [{"background": 0, "a": 1, "b": 2}, {"0": "background", "1": "a", "2": "b"}]
)
def test_slices_lie_along_the_last_axis_and_stay_together(tmp_path, labels):
    scans = [scan() for _ in range(5)]
    save(write(tmp_path, scans) / "dataset.json", json.dumps({"labels": labels}).encode())
    volume(tmp_path / "imagesTs/other_0000.nii.gz", scan())
    report = audit(tmp_path)
    assert (report.usable, names(report), report.findings) == (20, ["background", "a", "b"], [])
    np.testing.assert_array_equal(read(report, 2).image[..., 0], scans[0][..., 2])
    np.testing.assert_array_equal(read(report, 2).mask, LABELS[..., 2])
    for options in (SplitOptions(), SplitOptions(fold="2/3")):
        pairs = [
            each.pair for each in survey_dataset(discover(tmp_path), split_options=options).pairs
        ]
        assert (
            len({(pair.image, pair.split) for pair in pairs})
            == 5
            > len({p.split for p in pairs})
            == 2
        )


def test_channels_in_files_or_on_a_fourth_axis(tmp_path):
    first, second = scan(), scan()
    write(write(tmp_path / "a", [first] * 3), [second] * 2, "_0001")
    write(tmp_path / "b", [np.stack([first, second], axis=-1)], "")
    for root in "ab":
        report = audit(tmp_path / root)
        np.testing.assert_array_equal(
            read(report, 1).image, np.dstack([first[..., 1], second[..., 1]])
        )
        assert [fault.code for fault in report.errors] == ["channel_mismatch"] * (root == "a")


def test_intensities_that_differ_widely_are_scaled_for_each_volume(tmp_path):
    voxels = scan(100) * np.float32([1, 2, 3, 4])
    report = audit(write(tmp_path, [voxels, voxels * 1000, (voxels / 2).astype(np.uint8)]))
    assert report.image_format.per_volume and not report.errors
    for first in (0, 4, 8):
        slices = np.dstack([read(report, first + index).image for index in range(4)])
        np.testing.assert_allclose(slices, (voxels - voxels.mean()) / voxels.std(), atol=0.03)


def test_damaged_and_unfit_volumes(tmp_path):
    write(tmp_path, [scan() for _ in range(7)])
    images = sorted((tmp_path / "imagesTr").iterdir())
    images[0].write_bytes(images[0].read_bytes()[:9000])
    images[1].write_bytes(images[1].read_bytes()[:-8] + bytes(8))
    volume(images[2], scan()[..., :3])
    volume(images[3], scan() * np.float32([1, np.nan, 1, 1]))
    volume(images[4], scan(), AFFINE * [-1, 1, 1, 1])
    volume(tmp_path / "labelsTr/case_5.nii.gz", 0 * LABELS)
    assert [(fault.code, fault.item) for fault in audit(tmp_path).findings] == [
        *[("truncated", None), ("corrupt", None), ("multi_page", None), ("no_valid_pixels", 1)],
        *[("axes_mismatch", None), ("empty_mask", None)],
    ]


def test_volumes_without_masks_are_checked(tmp_path):
    volume(tmp_path / "a.nii", scan())
    assert audit(tmp_path).findings == []


def counting(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: calls.append(1) or function(*given))
    return calls


def test_a_stack_is_walked_once_until_it_changes(tmp_path, monkeypatch):
    walks, unpackings = (
        counting(monkeypatch, tiff, "_slices"),
        counting(monkeypatch, nifti, "unpack"),
    )
    for length in (6, 7):
        pages = np.stack([photo(1) for _ in range(length)])
        paths = (
            save(tmp_path / "a.tif", pages),
            volume(tmp_path / "a.nii.gz", np.moveaxis(pages, 0, -1)),
        )
        for path in (*paths, save(tmp_path / "a.dcm", dicom_bytes(pages[..., None]))):
            for index in reversed(range(length)):
                decoded = decode_file(str(path), max_pixels=10**6, page=index)
                np.testing.assert_array_equal(decoded.pixels[..., 0], pages[index])
    assert len(walks) == len(unpackings) == 2


@pytest.mark.parametrize("has_room", [True, False])
def test_volumes_that_outgrow_the_memory_are_mapped_from_disk(tmp_path, monkeypatch, has_room):
    monkeypatch.setattr(spill, "_DISK_LEFT_FREE", 0 if has_room else 2**80)
    cache, decoded = stacks.StackCache(memory_bytes=1), []
    voxels = np.arange(120, dtype=np.int16).reshape(1, 3, 2, 20).T

    def unpack(number):
        decoded.append(number)
        return stacks.Stack(DecodedFile(pixels=voxels + 1000 * number))

    paths = [save(tmp_path / name, b"") for name in "abc"]
    for index in range(20):
        for number, path in enumerate(paths):
            stack = cache.get(path, lambda number=number: unpack(number))
            page = stack.page(index, 100).pixels
            np.testing.assert_array_equal(page, voxels[index] + 1000 * number, strict=True)
            assert page.flags.writeable
            is_mapped = has_room and index > 1 and number < 2  # The last stays in memory.
            assert isinstance(stack.whole.pixels.base, np.memmap) == is_mapped
    assert len(decoded) == (5 if has_room else 60)


def test_the_frames_of_a_gif_are_unpacked_once(tmp_path, monkeypatch):
    frames, unpack, calls = [photo(1) for _ in range(4)], pillow._unpack, []
    monkeypatch.setattr(pillow, "_unpack", lambda *given: calls.append(1) or unpack(*given))
    first, *rest = map(Image.fromarray, frames)
    path = save(tmp_path / "a.gif", first, save_all=True, append_images=rest)
    pages = [decode_file(str(path), max_pixels=10**6, page=n).pixels[..., 0] for n in (1, 2, 3)]
    np.testing.assert_array_equal(pages, frames[1:])
    assert len(calls) == 1


def test_a_damaged_frame_does_not_cost_the_others(tmp_path):
    frames = [photo(1) for _ in range(3)]
    data = pydicom.dcmread(io.BytesIO(dicom_bytes(np.stack(frames)[..., None])))
    data.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLSLossless
    data.PixelData = pydicom.encaps.encapsulate([b"junk", *map(jpegls_encode, frames[1:])])
    data.save_as(tmp_path / "a.dcm")
    first, *rest = map(Image.fromarray, frames)
    whole = encoded(first, ".gif", save_all=True, append_images=rest)
    save(tmp_path / "a.gif", whole[:-200])
    for name, damaged in ("a.dcm", 0), ("a.gif", 2):
        with pytest.raises(BadFileError, match="corrupt"):
            decode_file(str(tmp_path / name), max_pixels=10**6, page=damaged)
        good = decode_file(str(tmp_path / name), max_pixels=10**6, page=1)
        np.testing.assert_array_equal(good.pixels[..., 0], frames[1])
