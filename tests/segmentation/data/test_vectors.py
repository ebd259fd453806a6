import numpy as np
import pytest

from tests.segmentation.data.builders import audit, codes, names, photo, read, save
from tests.segmentation.datasets import EAST, ring, write_buildings, write_geojson, write_geotiff
from tfrobust import UsageError, audit_dataset

pytestmark = pytest.mark.usefixtures("in_process")

SHAPES = [
    ([ring(4, 4, 24, 24), ring(10, 10, 14, 14)], {"class": "house", "owner": "x"}),
    ([ring(30, 2, 40, 8)], {"class": "pool", "owner": "x"}),
]
EXPECTED = np.zeros((32, 48), np.uint8)
EXPECTED[4:24, 4:24], EXPECTED[10:14, 10:14], EXPECTED[2:8, 30:40] = 1, 0, 2


def scenes(root, count=3):
    for n in range(count):
        write_geotiff(root / f"images/s{n}.tif", photo())
    return root


def convert(source, target, crs):
    """Writes the layer again through GDAL, in another system."""
    raw, shapely = pytest.importorskip("pyogrio.raw"), pytest.importorskip("shapely")
    warp = pytest.importorskip("rasterio.warp")
    meta, _, shapes, fields = raw.read(source)
    moved = shapely.transform(
        shapely.from_wkb(shapes), lambda xy: np.transpose(warp.transform(meta["crs"], crs, *xy.T))
    )
    target.parent.mkdir(exist_ok=True)
    raw.write(
        target, shapely.to_wkb(moved), fields, meta["fields"], crs=crs, geometry_type="Polygon"
    )


@pytest.mark.parametrize("crs", ["EPSG:32615", "EPSG:4326", "EPSG:3857"])
@pytest.mark.parametrize("extension", ["geojson", "gpkg", "shp"])
def test_every_format_and_system_gives_the_same_mask(tmp_path, extension, crs):
    source = write_geojson(tmp_path / "source.geojson", SHAPES)
    convert(source, scenes(tmp_path / "data") / f"labels/all.{extension}", crs)
    report = audit(tmp_path / "data")
    assert (names(report), report.usable) == (["background", "house", "pool"], 3)
    np.testing.assert_array_equal(read(report).mask, EXPECTED)


def test_the_label_field_chooses_the_classes(tmp_path):
    write_geojson(scenes(tmp_path) / "labels/all.geojson", SHAPES)
    assert names(audit(tmp_path, label_field="Owner")) == ["background", "x"]
    with pytest.raises(UsageError, match="one of: class, owner"):
        audit_dataset(tmp_path, label_field="kind")


def test_qupaths_shapes_are_in_pixels(tmp_path):
    tumour = {"objectType": "annotation", "classification": {"name": "Tumor"}}
    shapes = [([ring(4, 4, 24, 24, on_map=False)], tumour)]
    shapes.append(([ring(0, 0, 48, 32, on_map=False)], {"objectType": "annotation"}))
    for n in range(3):
        save(tmp_path / f"s{n}.png", photo())
        write_geojson(tmp_path / f"s{n}.geojson", shapes, crs=None)
    assert [(each.name, each.pixels) for each in audit(tmp_path).classes][1:] == [("Tumor", 1200)]


def test_labels_of_other_ground_and_a_damaged_file_cost_their_own_images(tmp_path):
    for n in range(6):
        write_geotiff(tmp_path / f"images/s{n}.tif", photo(), east=EAST + 9000 * (n == 1))
        write_geojson(tmp_path / f"labels/s{n}.geojson", SHAPES if n != 3 else [])
    save(tmp_path / "labels/s2.geojson", (tmp_path / "labels/s2.geojson").read_bytes()[:150])
    report = audit(tmp_path)
    assert sorted((f.path[-10:], f.code) for f in report.errors) == [
        ("s1.geojson", "misaligned"),
        ("s2.geojson", "bad_annotation"),
    ]


@pytest.mark.parametrize(("offset", "expected"), [(0.01, {}), (5, {"misaligned": 1})])
def test_a_mask_is_misaligned_only_if_it_is_off_by_pixels(tmp_path, offset, expected):
    for n in range(4):
        write_geotiff(scenes(tmp_path, 4) / f"masks/s{n}.tif", EXPECTED, EAST + offset * (n == 2))
    assert codes(audit(tmp_path)) == expected


def test_one_scene_is_cut_into_blocks_that_cover_it_once(tmp_path):
    report = audit_dataset(write_buildings(tmp_path))
    assert (report.usable, report.classes[1].pixels) == (9, 64 * 600)
    assert report.splits["val"] > 0 and sum(report.splits.values()) == 9
