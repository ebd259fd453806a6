"""The reader says where the pixels lie."""

import io

import nibabel
import numpy as np
import pydicom
import pytest

from tests.segmentation.data.builders import disc, photo, save
from tests.segmentation.data.medical import dicom_bytes
from tfrobust.segmentation.data import ImageFormat, LabelScheme, Pair, ReadLimits, read_pair
from tfrobust.segmentation.data.geometry import SCANNER
from tfrobust.segmentation.data.reader import read_unlabelled

GREY = ImageFormat(channels=1)
CORNER = {33550: (10, 20, 0), 33922: (2, 1, 0, 5020, 3980, 0)}
MATRIX = {34264: (10, 0, 0, 5000, 0, -20, 0, 4000, 0, 0, 0, 0, 0, 0, 0, 1)}
UTM = {1024: 1, 3072: 32633}


def read(path, page=None):
    return read_unlabelled(Pair("", str(path), "", slice=page), GREY, ReadLimits())


def geotiff(path, pixels, place, keys, *more):
    directory = [1, 1, 0, len(keys), *(n for key in keys for n in (key, 0, 1, keys[key]))]
    tags = [(code, "d", len(values), values, True) for code, values in place.items()]
    tags += [(34735, "H", len(directory), directory, True), *more]
    return save(path, pixels, extratags=tags)


def test_a_plain_image_has_only_a_shape(tmp_path):
    for name, options in ("a.png", {}), ("a.tif", {"resolution": (300, 300)}):
        geometry = read(save(tmp_path / name, photo(), **options)).geometry
        assert (geometry.shape, geometry.spacing, geometry.affine) == ((32, 48), (1, 1), None)


@pytest.mark.parametrize(
    ("place", "keys", "crs", "centre"),
    [
        (CORNER, UTM, "EPSG:32633", (5035, 3950)),
        (MATRIX, {1024: 2, 2048: 4326}, "EPSG:4326", (5035, 3950)),
        (CORNER, UTM | {1025: 2}, "EPSG:32633", (5030, 3960)),
        (CORNER, {1024: 1, 2048: 4326, 3072: 32767}, None, (5035, 3950)),
    ],
)
def test_a_geotiff_lies_on_its_map(tmp_path, place, keys, crs, centre):
    image = geotiff(tmp_path / "a.tif", photo(1), place, keys)
    pair = Pair("", str(image), str(save(tmp_path / "mask.png", disc())))
    geometry = read_pair(pair, LabelScheme(names=("a", "b"), labels=(0, 255)), GREY).geometry
    assert (geometry.crs, geometry.spacing) == (crs, (20, 10))
    np.testing.assert_allclose(geometry.affine @ [2, 3, 1], [*centre, 1])
    half = geometry.resized((16, 12))
    assert (half.shape, half.spacing) == ((16, 12), (40, 40))
    np.testing.assert_allclose(half.affine @ [-0.5, -0.5, 1], geometry.affine @ [-0.5, -0.5, 1])
    stack = read(geotiff(tmp_path / "b.tif", np.stack([disc()] * 2), place, keys), 0).geometry
    np.testing.assert_allclose(stack.affine @ [1, 2, 3, 1], [*centre, 1, 1])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_turned_pixel_keeps_its_place(tmp_path, orientation):
    pixels = np.zeros((32, 48), np.uint8)
    pixels[2, 3] = 1
    found = read(geotiff(tmp_path / "a.tif", pixels, CORNER, UTM, (274, "H", 1, orientation, True)))
    [(row, column, _)] = np.argwhere(found.image)
    assert found.geometry.shape == found.image.shape[:2]
    np.testing.assert_allclose(found.geometry.affine @ [row, column, 1], [5035, 3950, 1])


def test_damaged_georeferencing_does_not_cost_the_pixels(tmp_path):
    found = read(geotiff(tmp_path / "a.tif", disc(), {34264: (1, 2, 3)}, UTM))
    assert found.geometry.affine is None and found.image.any()


def test_a_volume_lies_in_the_scanner(tmp_path):
    affine = np.array([[0, -0.5, 0, 9], [0.75, 0, 0, -4], [0, 0, 3, 1], [0, 0, 0, 1]])
    nibabel.save(nibabel.Nifti1Image(photo(5), affine), tmp_path / "a.nii.gz")
    geometry = read(tmp_path / "a.nii.gz", 1).geometry
    assert (geometry.shape, geometry.spacing) == ((5, 32, 48), (3, 0.75, 0.5))
    assert (geometry.crs, geometry.unit) == (SCANNER, "mm")
    np.testing.assert_allclose(geometry.affine @ [4, 2, 3, 1], affine @ [2, 3, 4, 1])


def test_microscopes_and_dicom_give_their_spacing(tmp_path):
    pixels = np.stack([disc()] * 2)
    imagej = {"axes": "ZYX", "spacing": 2.5, "unit": "nm"}
    save(tmp_path / "a.tif", pixels, imagej=True, resolution=(4, 2), metadata=imagej)
    ome = {"axes": "ZYX", "PhysicalSizeZ": 2.5, "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.25}
    save(tmp_path / "b.tif", pixels, ome=True, metadata=ome)
    data = pydicom.dcmread(io.BytesIO(dicom_bytes(pixels[..., None])))
    data.PixelSpacing, data.SliceThickness = [0.5, 0.25], 2.5
    data.save_as(tmp_path / "c.dcm")
    for name, unit in ("a.tif", "nm"), ("b.tif", "\N{MICRO SIGN}m"), ("c.dcm", "mm"):
        geometry = read(tmp_path / name, 0).geometry
        assert (geometry.spacing, geometry.unit, geometry.crs) == ((2.5, 0.5, 0.25), unit, None)
