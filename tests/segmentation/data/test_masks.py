import numpy as np
import pytest
from PIL import Image, ImageFilter

from tests.segmentation.data.builders import (
    HEIGHT,
    WIDTH,
    audit,
    codes,
    disc,
    encoded,
    make_set,
    paletted,
    photo,
    read,
    save,
    sources,
    stripes,
)
from tfrobust.faults import UsageError

pytestmark = pytest.mark.usefixtures("in_process")

BLACK, RED, GREEN, BLUE = [0, 0, 0], [200, 0, 0], [0, 180, 0], [10, 20, 250]
WHITE = [255, 255, 255]
VALUES = stripes(0, 1, 2)
ZERO, OPAQUE = stripes(0), stripes(255)


def patched(mask, label):
    mask = mask.copy()
    mask[2:7, 2:8] = label
    return mask


def smoothed(mask, radius=1):
    return np.asarray(Image.fromarray(mask).filter(ImageFilter.GaussianBlur(radius)))


@pytest.mark.parametrize(
    ("mask", "extension", "expected"),
    [
        (VALUES, ".png", [0, 1, 2]),
        (stripes(0, 300, 60000, dtype=np.uint16), ".png", [0, 300, 60000]),
        (stripes(0, 128, 200), ".png", [0, 128, 200]),
        (stripes(0, 128, 255), ".png", [0, 128, 255]),
        (stripes(1, 2, 3), ".png", [1, 2, 3]),
        (np.dstack([VALUES] * 3), ".png", [0, 1, 2]),
        (np.dstack([ZERO, VALUES, ZERO]), ".png", [0, 1, 2]),
        (np.dstack([VALUES, ZERO, ZERO, OPAQUE]), ".png", [0, 1, 2]),
        (np.dstack([VALUES, OPAQUE]), ".png", [0, 1, 2]),
        (np.dstack([ZERO, ZERO, ZERO, VALUES]), ".png", [0, 1, 2]),
        (VALUES.astype(np.float32), ".tif", [0, 1, 2]),
        (VALUES.astype(np.int64), ".npy", [0, 1, 2]),
        (VALUES, ".bmp", [0, 1, 2]),
        (stripes(0, 128, 200), ".gif", [0, 1, 2]),
    ],
)
def test_values_are_classes_and_never_rescaled(tmp_path, mask, extension, expected):
    report = audit(make_set(tmp_path, [mask] * 3, mask_extension=extension))
    assert (sources(report), report.ignore_label, report.findings) == (expected, None, [])
    np.testing.assert_array_equal(read(report).mask, VALUES)


@pytest.mark.parametrize("classes", [5, 40, 150])
def test_noise_is_not_taken_for_blending(tmp_path, classes):
    report = audit(make_set(tmp_path, [photo(1, top=classes) for _ in range(4)]))
    assert (sources(report), report.findings) == (list(range(classes)), [])


def test_more_than_255_classes(tmp_path):
    mask = (np.arange(HEIGHT * WIDTH, dtype=np.uint16) // 5).reshape(HEIGHT, WIDTH)
    report = audit(make_set(tmp_path, [mask] * 2))
    assert report.scheme.ignore_index == 65535
    np.testing.assert_array_equal(read(report).mask, mask)


@pytest.mark.parametrize(
    "masks",
    [[disc()] * 3, [disc() > 0] * 3, [disc() > 0, disc(), disc()], [disc() > 0, disc(1), disc(1)]],
)
def test_zero_and_255_or_one_bit_are_two_classes(tmp_path, masks):
    report = audit(make_set(tmp_path, masks))
    assert (len(report.classes), report.ignore_label, report.findings) == (2, None, [])
    np.testing.assert_array_equal(read(report).mask, disc(1))


@pytest.mark.parametrize("holders", [1, 12])
@pytest.mark.parametrize("values", [(0, 1), (0, 1, 2, 3), (1, 2)])
def test_255_is_ignored_beside_small_values(tmp_path, values, holders):
    masks = [stripes(*values, 255)] * holders + [stripes(*values)] * (12 - holders)
    report = audit(make_set(tmp_path, masks))
    assert (sources(report), report.ignore_label, report.findings) == (list(values), 255, [])
    assert (read(report).mask[:, -1] == 255).all()


def test_ignore_label_overrides(tmp_path):
    report = audit(make_set(tmp_path, [stripes(0, 1, 2)] * 3), ignore_label=0)
    assert (sources(report), report.ignore_label) == ([1, 2], 0)
    np.testing.assert_array_equal(read(report).mask, stripes(255, 0, 1))


def test_numbered_objects_are_no_classes(tmp_path):
    make_set(tmp_path, [stripes(*range(count + 1)) for count in (3, 9, 14, 23, 6)])
    with pytest.raises(UsageError, match="--binary"):
        audit(tmp_path, task="semantic")
    assert (audit(tmp_path).scheme.task, audit(tmp_path).scheme.numbered) == ("objects", True)
    report = audit(tmp_path, binary=True)
    assert (len(report.classes), report.usable) == (2, 5)
    np.testing.assert_array_equal(read(report).mask, stripes(0, 1, 1, 1))


def test_a_shared_palette_gives_indices(tmp_path):
    palette = photo(size=(256, 1))
    masks = [paletted(stripes(0, *labels, 255), palette) for labels in ((9, 15), (15, 18), (9,))]
    report = audit(make_set(tmp_path, masks))
    assert (sources(report), report.ignore_label, report.findings) == ([0, 9, 15, 18], 255, [])


def test_a_few_odd_files_are_read_through_the_shared_palette(tmp_path):
    odd = [stripes(BLACK, RED, GREEN), paletted(stripes(2, 0, 1), [RED, GREEN, BLACK]), VALUES]
    report = audit(make_set(tmp_path, odd + [paletted(VALUES, [BLACK, RED, GREEN])] * 9))
    assert (sources(report), report.findings) == ([0, 1, 2], [])
    for position in range(4):
        np.testing.assert_array_equal(read(report, position).mask, VALUES)


RGB_MASK = stripes(BLACK, GREEN, RED)
PALETTES = [
    paletted(stripes(0, 1, 2), [BLACK, GREEN, RED]),
    paletted(stripes(2, 0, 1), [GREEN, RED, BLACK]),
    paletted(stripes(1, 2, 0), [RED, BLACK, GREEN]),
]


@pytest.mark.parametrize(
    "masks", [[RGB_MASK] * 3, PALETTES, [RGB_MASK, *PALETTES], [RGB_MASK, PALETTES[0]] * 2]
)
def test_colours_are_classes(tmp_path, masks):
    report = audit(make_set(tmp_path, masks))
    assert (sources(report), report.findings) == ([BLACK, GREEN, RED], [])
    for position in range(len(masks)):
        np.testing.assert_array_equal(read(report, position).mask, VALUES)


def test_black_and_white_masks_belong_to_a_colour_set(tmp_path):
    masks = [stripes(BLACK, WHITE)] * 6 + [stripes(BLACK, WHITE, RED)] * 5 + [ZERO]
    report = audit(make_set(tmp_path, masks))
    assert (sources(report), codes(report)) == ([BLACK, RED, WHITE], {"empty_mask": 1})


@pytest.mark.parametrize("value", [255, 128, WHITE, [255, 0, 0]])
@pytest.mark.parametrize("quality", [60, 75, 95])
def test_two_class_jpeg_is_thresholded(tmp_path, value, quality):
    masks = [encoded(np.roll(disc(value), n, 1), ".jpg", quality=quality) for n in range(4)]
    report = audit(make_set(tmp_path, [*masks, ZERO], mask_extension=".jpg"))
    assert (len(report.classes), codes(report)) == (2, {"lossy_mask": 4, "empty_mask": 1})
    assert (read(report).mask == disc(1)).mean() > 0.99


@pytest.mark.parametrize("exact", [0, 6])
@pytest.mark.parametrize(
    "soft",
    [smoothed(disc()), smoothed(disc(), 2), smoothed(disc(WHITE)), smoothed(stripes(0, 255))],
)
def test_smooth_edges_are_thresholded(tmp_path, soft, exact):
    report = audit(make_set(tmp_path, [soft] * 3 + [disc()] * exact))
    assert (sources(report), codes(report)) == ([0, 255], {"lossy_mask": 3})
    np.testing.assert_array_equal(read(report).mask, np.atleast_3d(soft)[..., 0] >= 128)


@pytest.mark.parametrize("clean", [0, 6])
@pytest.mark.parametrize("extension", [".png", ".jpg"])
@pytest.mark.parametrize("mask", [stripes(BLACK, RED, GREEN, BLUE), stripes(0, 200, 100, 255)])
def test_blended_masks_of_many_classes_are_errors(tmp_path, mask, extension, clean):
    make_set(tmp_path, [mask] * (2 + clean))
    for number in range(2):
        (tmp_path / f"masks/{number:02}.png").unlink()
        skewed = np.stack([np.roll(row, shift // 3, 0) for shift, row in enumerate(mask)])
        save(
            tmp_path / f"masks/{number:02}{extension}",
            skewed if extension == ".jpg" else smoothed(mask),
        )
    report = audit(tmp_path)
    assert (codes(report), report.usable) == ({"blended_mask": 2}, clean)
    assert len(report.classes) <= 4


def test_a_picture_is_never_hundreds_of_classes(tmp_path):
    waves = np.sin(np.indices((HEIGHT, WIDTH)).sum(axis=0) / 9) * 50 + 50
    report = audit(make_set(tmp_path, [waves.astype(np.uint8) + photo(1, top=9) for _ in range(3)]))
    assert (codes(report), report.classes) == ({"blended_mask": 3}, [])


def test_a_grey_file_among_black_and_white_palette_files(tmp_path):
    report = audit(make_set(tmp_path, [disc()] + [paletted(disc(1), [BLACK, WHITE])] * 3))
    np.testing.assert_array_equal(read(report).mask, disc(1))


@pytest.mark.parametrize("values", [(0, 1), (0, 1, 200), (0, 70, 130, 200)])
def test_a_jpeg_among_masks_of_one_channel_is_refused_alone(tmp_path, values):
    make_set(tmp_path, [np.dstack([stripes(*values), ZERO, ZERO])] * 12)
    save(tmp_path / "images/12.png", photo())
    jpeg = save(tmp_path / "masks/12.jpg", disc(RED))
    report = audit(tmp_path)
    assert (sources(report), codes(report)) == (list(values), {"blended_mask": 1})
    assert report.findings[0].path == str(jpeg)
    np.testing.assert_array_equal(read(report).mask, stripes(*range(len(values))))


def test_small_values_saved_as_jpeg_are_errors(tmp_path):
    report = audit(make_set(tmp_path, [disc(1) + stripes(0, 2)] * 3, mask_extension=".jpg"))
    assert codes(report) == {"blended_mask": 3}


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("usual", "odd", "named"),
    [
        (disc(), patched(disc(), 128), "value 128 (30 pixels)"),
        (disc(), patched(disc(), 7), "value 7 (30 pixels)"),
        (disc(), disc(1), "value 1"),
        (disc(1), disc(), "value 255"),
        (disc(), patched(disc(WHITE), RED), "colour [200, 0, 0] (30 pixels)"),
        (stripes(*range(11)), patched(stripes(*range(11)), 99), "value 99 (30 pixels)"),
        (VALUES, RGB_MASK, "colour"),
        (VALUES, disc(), "value 255"),
        (stripes(0, 128, 200), patched(stripes(0, 128, 200), 77), "value 77"),
        (RGB_MASK, VALUES, "value 1"),
        (RGB_MASK, patched(RGB_MASK, [201, 0, 1]), "colour [201, 0, 1]"),
        (disc(), stripes(*range(20)), "and 16 more"),
    ],
)
def test_odd_files_never_change_how_the_others_are_read(tmp_path, usual, odd, named, count):
    clean = audit(make_set(tmp_path, [usual] * 12))
    report = audit(make_set(tmp_path, [usual] * 12 + [odd] * count))
    assert report.scheme == clean.scheme
    assert codes(report) == {"label_out_of_range": count}
    assert named in report.findings[0].message


def test_a_class_that_fits_but_is_rare(tmp_path):
    usual = stripes(*(value for value in range(12) if value != 7))
    report = audit(make_set(tmp_path, [patched(usual, 7)] + [usual] * 20))
    assert (sources(report), codes(report)) == (list(range(12)), {"rare_label": 1})


def test_many_rare_classes_are_all_classes(tmp_path):
    report = audit(make_set(tmp_path, [disc(value) for value in (3, 20, 41, 7, 20, 12)]))
    assert (sources(report), report.errors) == ([0, 3, 7, 12, 20, 41], [])


@pytest.mark.parametrize(
    ("size", "message"),
    [((48, 32), "32x48, and its image is 48x32; width and height are swapped"), ((9, 9), "9x9")],
)
def test_size_mismatch(tmp_path, size, message):
    (fault,) = audit(make_set(tmp_path, [disc(size=size), disc()])).findings
    assert fault.code == "size_mismatch" and message in fault.message
    assert fault.related == (str(tmp_path / "images/00.png"),)


def test_background_only_and_ignored_only(tmp_path):
    report = audit(make_set(tmp_path, [ZERO] * 6 + [OPAQUE, VALUES, VALUES]))
    assert codes(report) == {"empty_mask": 6, "no_valid_pixels": 1}
    assert sources(report) == [0, 1, 2]


def test_bands_are_classes_only_if_each_is_on_or_off(tmp_path):
    make_set(tmp_path, [np.eye(5, dtype=np.uint8)[VALUES]] * 3, mask_extension=".npy")
    np.testing.assert_array_equal(read(audit(tmp_path)).mask, VALUES)
    make_set(tmp_path, [photo(5)] * 3, mask_extension=".npy")
    with pytest.raises(UsageError, match="for each class"):
        audit(tmp_path)


@pytest.mark.parametrize("on", [1, 255])
def test_four_bands_of_a_tiff_are_four_classes(tmp_path, on):
    masks = [stripes(0, 1, 2, 3), stripes(0, 3), stripes(1, 2)]
    make_set(tmp_path, [np.eye(4, dtype=np.uint8)[m] * on for m in masks], mask_extension=".tif")
    report = audit(tmp_path)
    np.testing.assert_array_equal([read(report, n).mask for n in range(3)], masks)


@pytest.mark.parametrize(
    ("off", "on"),
    [
        ([0, 0, 0, 0], [255, 0, 0, 255]),
        ([0, 0, 0, 0], [0, 0, 0, 255]),
        ([255, 255, 255, 0], [255, 0, 0, 255]),
        ([255, 0, 0, 0], [255, 0, 0, 255]),
        ([0, 0, 0, 255], [0, 255, 0, 255]),
    ],
)
def test_the_opacity_of_a_tiff_is_no_class(tmp_path, off, on):
    make_set(tmp_path, [np.array([off, on], np.uint8)[disc(1)]] * 3, mask_extension=".tif")
    report = audit(tmp_path)
    assert len(report.classes) == 2
    np.testing.assert_array_equal(read(report).mask, disc(1))


@pytest.mark.parametrize(
    ("name", "text", "mask", "expected"),
    [
        ("class_names.txt", "sky\nroad\nvoid\n", VALUES, {"sky": 0, "road": 1}),
        ("class_names.txt", "sky\nroad\ncar\n", stripes(0, 2), {"sky": 0, "road": 1, "car": 2}),
        ("class_names.txt", "back\ncell\n", disc(), {"back": 0, "cell": 255}),
        ("class_names.txt", "__ignore__\nback\ncell\n", disc(1), {"back": 0, "cell": 1}),
        ("classes.csv", "name,value\na,9\nb,0\nIgnore,4", stripes(0, 4, 9), {"b": 0, "a": 9}),
        (
            "class_dict.csv",
            "name,r,g,b\na,200,0,0\nb,0,180,0\nVoid,0,0,0",
            RGB_MASK,
            {"a": RED, "b": GREEN},
        ),
        (
            "class_dict.csv",
            "a,#c80000\nb,#00B400\nvoid,#000000",
            PALETTES[0],
            {"a": RED, "b": GREEN},
        ),
        ("class_dict.csv", "name,r,g,b\na,200,0,0\nb,0,180,0", disc(1), {"a": 0, "b": 1}),
        ("class_dict.csv", "name,r,g,b\na,0,0,0\nb,255,255,255", disc(), {"a": BLACK, "b": WHITE}),
    ],
)
def test_a_class_list_at_the_root(tmp_path, name, text, mask, expected):
    save(make_set(tmp_path, [mask] * 3) / name, text.encode())
    report = audit(tmp_path)
    assert {each.name: each.source for each in report.classes} == expected
    assert not report.findings


def test_declared_classes_win(tmp_path):
    make_set(tmp_path / "set", [patched(VALUES, 3), VALUES, VALUES])
    report = audit(tmp_path / "set", classes=save(tmp_path / "list.txt", b"a\nb\nc"))
    assert codes(report) == {"label_out_of_range": 1}


def test_a_value_that_most_masks_hold_becomes_a_class(tmp_path):
    save(make_set(tmp_path, [stripes(0, 1, 5)] * 5) / "class_names.txt", b"a\nb")
    report = audit(tmp_path)
    assert (sources(report), codes(report)) == ([0, 1, 5], {"undeclared_class": 1})


def test_bare_names_cannot_name_colours(tmp_path):
    names = save(make_set(tmp_path, [RGB_MASK] * 2) / "class_names.txt", b"a\nb\nc")
    assert codes(audit(tmp_path)) == {"undeclared_class": 1}
    with pytest.raises(UsageError, match="r,g,b"):
        audit(tmp_path, classes=names)
