import csv
import json

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

from tests.segmentation.data.builders import save
from tests.segmentation.datasets import EAST, NORTH, write_geotiff
from tests.segmentation.predict.builders import GREY, LABELS, predictor_of, threshold
from tfrobust.segmentation.data import LabelScheme
from tfrobust.serving import predict_folder


def predict(image, run=threshold, labels=LABELS, classes=2, **options):
    out, predictor = image.parent / "out", predictor_of(run, classes=classes, tile_size=32)
    assert not predict_folder(
        predictor, image, out, labels=labels, image_format=GREY, **options
    ).faults
    return out


def shapes_in(path):
    shapely = pytest.importorskip("shapely")
    features = json.loads(path.read_text())["features"]
    return [shapely.geometry.shape(each["geometry"]) for each in features]


@pytest.mark.parametrize("smoothness", [0, 1, 3, 12])
def test_polygons_are_valid_and_give_the_mask_again(tmp_path, smoothness):
    rasterio, features = (pytest.importorskip(name) for name in ("rasterio", "rasterio.features"))
    mask = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(90, 120)), smoothness) > 0
    image = write_geotiff(tmp_path / "a.tif", np.uint8(255) * mask)
    out = predict(image, polygons=True, probabilities=True)
    shapes = shapes_in(out / "a.geojson")
    with rasterio.open(image) as source:
        drawn = features.rasterize(shapes, mask.shape, transform=source.transform) > 0
        for name in "a.tif", "a.probabilities.tif":
            with rasterio.open(out / name) as written:
                assert (written.crs, written.transform) == (source.crs, source.transform)
    assert all(each.is_valid for each in shapes)
    assert (drawn & mask).sum() / (drawn | mask).sum() >= 0.98


def test_the_least_area_is_in_the_units_of_the_image(tmp_path):
    pixels = np.zeros((40, 40), np.uint8)
    pixels[2:6, 2:6], pixels[10:20, 10:30] = 255, 255
    on_map = predict(write_geotiff(tmp_path / "a.tif", pixels), polygons=True, min_area=5)
    [shape] = shapes_in(on_map / "a.geojson")
    assert shape.bounds == (EAST + 5, NORTH - 10, EAST + 15, NORTH - 5)
    assert np.count_nonzero(tifffile.imread(on_map / "a.tif")) == 200
    plain = predict(save(tmp_path / "b.png", pixels), polygons=True, min_area=5)
    assert [each.bounds for each in shapes_in(plain / "b.geojson")] == [
        (2, 2, 6, 6),
        (10, 10, 30, 20),
    ]


def test_objects_cross_tiles_whole_and_are_listed(tmp_path):
    pixels = np.zeros((70, 70), np.uint8)
    pixels[20:50, 10:60], pixels[22:48, 12:33], pixels[22:48, 37:58] = 2, 1, 1
    scheme = LabelScheme(names=("background", "=cell"), labels=(0, 1), task="objects")
    image = write_geotiff(tmp_path / "a.tif", pixels)
    out = predict(
        image, lambda x: 9 * np.eye(3, dtype="f")[x[..., 0].astype(int)], scheme, 3, polygons=True
    )
    assert np.bincount(tifffile.imread(out / "a.tif").ravel())[1:].tolist() == [750, 750]
    first, _ = csv.DictReader((out / "objects.csv").read_text().splitlines())
    assert [float(first[key]) for key in ("area", "x", "y")] == [187.5, EAST + 11.25, NORTH - 17.5]
    assert (first["object"], first["class"], len(shapes_in(out / "a.geojson"))) == (
        "1",
        "'=cell",
        2,
    )


def test_each_overlapping_class_gets_a_folder(tmp_path):
    pixels = np.tile(np.arange(200, dtype=np.uint8), (9, 1))
    scheme = LabelScheme(
        names=("background", "low", "../high"), labels=(0, 1, 2), task="multilabel"
    )
    out = predict(
        save(tmp_path / "a.png", pixels),
        lambda x: np.concatenate([120.5 - x, x - 80.5], -1),
        scheme,
    )
    [high] = set(out.glob("*/a.png")) - {out / "low/a.png"}
    np.testing.assert_array_equal(Image.open(out / "low/a.png"), 255 * (pixels <= 120))
    np.testing.assert_array_equal(Image.open(high), 255 * (pixels > 80))


def test_a_hyperstack_keeps_its_axes(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(2, 3, 20, 24), dtype=np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", pixels, imagej=True, metadata={"axes": "TZYX"})
    with tifffile.TiffFile(predict(tmp_path / "a.tif") / "a.tif") as written:
        assert written.series[0].axes == "TZYX"
        np.testing.assert_array_equal(written.asarray(), 200 * (pixels > 127))
