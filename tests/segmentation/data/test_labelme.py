import base64
import json

import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests.segmentation.data.builders import (
    HEIGHT,
    WIDTH,
    audit,
    codes,
    encoded,
    make_set,
    names,
    photo,
    read,
    save,
    sources,
)
from tfrobust.faults import UsageError
from tfrobust.segmentation.data import discover

pytestmark = pytest.mark.usefixtures("in_process")

TRIANGLE = [[4.5, 4.2], [30.7, 6], [10, 25.5]]


def shape(label="cat", points=TRIANGLE, kind="polygon", **more):
    return {"label": label, "points": points, "shape_type": kind, **more}


def write(root, name, shapes, image="{}.png", **changes):
    if image:
        save(root / image.format(name), photo())
    document = {
        "shapes": shapes,
        "imagePath": f"{name}.png",
        "imageHeight": HEIGHT,
        "imageWidth": WIDTH,
    }
    save(root / f"{name}.json", json.dumps(document | changes).encode())


def drawn(method, points):
    image = Image.new("L", (WIDTH, HEIGHT))
    getattr(ImageDraw.Draw(image), method)([tuple(each) for each in points], fill=1, outline=1)
    return np.asarray(image)


def test_each_kind_of_shape(tmp_path):
    patch = base64.b64encode(encoded(np.ones((3, 4), bool), ".png")).decode()
    cases = [
        (shape(), drawn("polygon", TRIANGLE)),
        (shape(points=[[20, 9], [-3, 2]], kind="rectangle"), drawn("rectangle", [(0, 2), (20, 9)])),
        (shape(points=[[20, 16], [23, 20]], kind="circle"), drawn("ellipse", [(15, 11), (25, 21)])),
        (
            shape(points=[[5, 6], [8, 8]], kind="mask", mask=patch),
            drawn("rectangle", [(5, 6), (8, 8)]),
        ),
    ]
    thin = [shape("dot", [[1, 1]], "point"), shape("wire", TRIANGLE, "linestrip")]
    for number, (each, _) in enumerate(cases):
        write(tmp_path, number, [each, *thin])
    report = audit(tmp_path)
    assert (sources(report), codes(report)) == (["background", "cat"], {"no_area": 1})
    for position, (_, expected) in enumerate(cases):
        np.testing.assert_array_equal(read(report, position).mask, expected)


def test_where_the_image_may_be(tmp_path):
    pixels = photo()
    embedded = base64.b64encode(encoded(pixels, ".png")).decode()
    write(tmp_path, "a", [shape()], None, imageData=embedded)
    write(tmp_path, "b", [shape()], "pictures/x.png", imagePath="C:\\Users\\me\\pictures\\x.png")
    write(tmp_path, "c", [shape("__ignore__")], imagePath="old name.png", imageHeight=None)
    write(tmp_path, "d", [shape()], None)
    report = audit(tmp_path)
    assert (report.usable, codes(report)) == (3, {"missing_image": 1, "empty_mask": 1})
    np.testing.assert_array_equal(read(report).image, pixels)
    np.testing.assert_array_equal(read(report, 1).mask, 255 * drawn("polygon", TRIANGLE))


def test_bad_files_cost_their_own_images(tmp_path):
    write(tmp_path, "a", [shape(), shape(points=TRIANGLE[:2])])
    write(tmp_path, "b", [shape(points=[[1, 2], ["x", 3], [4, 5]])])
    write(tmp_path, "c", [shape()], imageWidth=99)
    write(tmp_path, "d", [])
    save(tmp_path / "d.json", b'{"shapes": [')
    write(tmp_path, "e", [shape()])
    save(tmp_path / "settings.json", b"{}")
    report = audit(tmp_path)
    assert (report.usable, codes(report)) == (1, {"bad_annotation": 4})
    for fault, place in zip(
        report.errors, ("shape 2 (cat)", "shape 1", "99x32", "line 1"), strict=True
    ):
        assert fault.path.endswith(".json") and place in fault.message


def test_rectangles_alone_are_detection_labels(tmp_path):
    write(tmp_path, "a", [shape(points=TRIANGLE[:2], kind="rectangle")])
    with pytest.raises(UsageError, match="detection labels"):
        discover(tmp_path)


def test_mask_files_come_before_labelme_files(tmp_path):
    write(make_set(tmp_path, 1) / "images", "00", [shape()])
    assert sources(audit(tmp_path)) == [0, 255]


def test_real_files_agree_with_labelmes_own_masks(shared_data):
    ours, theirs = audit(shared_data / "labelme"), audit(shared_data / "voc")
    table = np.array([0, *map(names(theirs).index, names(ours)[1:])]).take(range(256), mode="clip")
    for position in range(3):
        mask, expected = read(ours, position).mask, read(theirs, position).mask
        assert ((table[mask] == expected) & (mask != 255))[expected != 255].mean() > 0.99
