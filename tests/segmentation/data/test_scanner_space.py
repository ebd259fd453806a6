"""Volumes reach training as they lie in the scanner, however they are stored."""

import nibabel
import numpy as np
import pytest
from scipy import ndimage

from tests.segmentation.data.builders import audit, codes, read
from tests.segmentation.datasets import case, write_nifti
from tfrobust import audit_dataset

pytestmark = pytest.mark.usefixtures("in_process")

TURNS = {"mirrored": [[0, -1], [1, 1], [2, 1]], "swapped": [[2, 1], [0, -1], [1, 1]]}


def write(root, *, image=lambda v: v, mask=lambda v: v):
    """Changes the files of the case `1`."""
    for n in range(4):
        for folder, voxels, change in zip(("images", "masks"), case(n), (image, mask), strict=True):
            write_nifti(
                root / f"{folder}/{n}.nii.gz", voxels, **{"change": change} if n == 1 else {}
            )
    return root


def assert_lines_up(report, cases=4):
    samples = [read(report, n) for n in range(len(report.samples))]
    assert (len(samples), {each.mask.shape for each in samples}) == (
        8 * cases,
        {samples[0].mask.shape},
    )
    for each in samples:
        np.testing.assert_array_equal(each.image[..., 0] // 100, each.mask)


@pytest.mark.parametrize("turned", [["mask"], ["image"], ["image", "mask"]], ids=str)
@pytest.mark.parametrize("turn", TURNS)
def test_files_along_other_axes_are_turned(tmp_path, turned, turn):
    report = audit(write(tmp_path, **dict.fromkeys(turned, lambda v: v.as_reoriented(TURNS[turn]))))
    assert not report.errors and "turned" in str(report)
    assert_lines_up(report)


def test_a_mask_that_lies_elsewhere_is_named_once(tmp_path):
    def moved(volume):
        return nibabel.Nifti1Image(
            volume.dataobj, nibabel.affines.from_matvec(volume.affine[:3, :3], (9, 0, 0))
        )

    report = audit_dataset(write(tmp_path, mask=moved))
    assert (codes(report), report.usable) == ({"misaligned": 1}, 24)


def test_a_damaged_volume_is_named_once(tmp_path):
    path = write(tmp_path) / "images/1.nii.gz"
    path.write_bytes(path.read_bytes()[:900])
    report = audit(tmp_path)
    assert (codes(report), report.usable) == ({"truncated": 1}, 24)


def test_labels_that_were_scaled_on_saving_are_whole_numbers(tmp_path):
    def scaled(volume):
        return nibabel.Nifti1Image(volume.get_fdata(), volume.affine, dtype="uint8")

    assert_lines_up(audit(write(tmp_path, mask=scaled)))


def test_a_smoothed_mask_of_one_class_is_thresholded_as_a_whole(tmp_path):
    for n in range(4):
        image, labels = case(n)
        write_nifti(tmp_path / f"images/{n}.nii.gz", image)
        write_nifti(
            tmp_path / f"masks/{n}.nii.gz", ndimage.gaussian_filter(1.0 * (labels > 0), 0.4)
        )
    report = audit(tmp_path)
    assert (report.usable, len(report.classes), set(codes(report)) - {"empty_mask"}) == (
        32,
        2,
        {"lossy_mask"},
    )


def as_itk(path):
    itk = pytest.importorskip("SimpleITK")
    return itk, itk.ReadImage(path)


@pytest.mark.parametrize("extension", ["nrrd", "mha", "mhd"])
def test_nrrd_and_metaimage_line_up_with_nifti(tmp_path, extension):
    for path in list((write(tmp_path) / "images").iterdir()):
        itk, volume = as_itk(path)
        itk.WriteImage(volume, str(path).replace("nii.gz", extension), useCompression=True)
        path.unlink()
    report = audit(tmp_path)
    assert_lines_up(report)
    assert read(report).geometry.millimetres == (2, 1, 1)


def write_series(path):
    """Replaces a NIfTI file by a folder of slices, whose names are not in their order."""
    (itk, volume), folder = as_itk(path), path.with_name(path.name.split(".")[0])
    folder.mkdir()
    writer = itk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    for n in range(volume.GetDepth()):
        tags = {
            "0008|0060": "MR",
            "0020|000e": "1.2.3",
            "0020|0032": "\\".join(map(str, volume.TransformIndexToPhysicalPoint((0, 0, n)))),
            "0020|0037": "\\".join(str(volume.GetDirection()[k]) for k in (0, 3, 6, 1, 4, 7)),
        }
        plane = volume[:, :, n]
        for tag, value in tags.items():
            plane.SetMetaData(tag, value)
        writer.SetFileName(str(folder / f"{3 * n % volume.GetDepth()}.dcm"))
        writer.Execute(plane)
    path.unlink()


def test_a_dicom_series_is_ordered_by_position_and_a_gap_costs_its_case(tmp_path):
    for path in list((write(tmp_path) / "images").iterdir()):
        write_series(path)
    assert_lines_up(audit(tmp_path))
    (tmp_path / "images/2/1.dcm").unlink()
    [fault] = audit(tmp_path).errors
    assert fault.path.endswith("images/2") and "a slice is missing" in fault.message


def test_a_long_series_is_read(tmp_path):
    image, labels = case(0, (16, 20, 250))
    write_series(write_nifti(tmp_path / "images/a.nii.gz", image))
    write_nifti(tmp_path / "masks/a.nii.gz", labels)
    assert audit_dataset(tmp_path).usable == 250


def test_a_case_that_lacks_a_modality_costs_itself(tmp_path):
    for n in range(5):
        image, labels = case(n)
        kinds = {"t2": image + 1, "flair": image, "seg": labels} | ({"t1": image} if n else {})
        for kind, voxels in kinds.items():
            write_nifti(tmp_path / f"Case_{n}/Case_{n}_{kind}.nii.gz", voxels)
    report = audit(tmp_path)
    assert [fault.code for fault in report.errors] == ["channel_mismatch"]
    assert_lines_up(report)
    assert (np.diff(read(report).image) == (0, 1)).all()
