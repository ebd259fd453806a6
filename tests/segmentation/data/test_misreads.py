import numpy as np
import pytest

from tests.segmentation.data.builders import (
    audit,
    codes,
    disc,
    encoded,
    make_set,
    names,
    paletted,
    photo,
    read,
    save,
    sources,
    stripes,
)
from tfrobust.faults import UsageError
from tfrobust.segmentation.data import LabelScheme, discover, read_pair, survey_dataset

pytestmark = pytest.mark.usefixtures("in_process")

BLACK, RED, GREEN = [0, 0, 0], [200, 0, 0], [0, 180, 0]
LARGE = (128, 192)


def tagged(mask, value):
    return encoded(mask, ".tif", extratags=[(42113, "s", 0, str(value), True)])


def as_released(scheme):
    added = ("by_index", "despite_tag", "keys", "aliases", "mask_scale")
    return LabelScheme.from_dict(
        {k: v for k, v in scheme.to_dict().items() if k not in added} | {"version": 1}
    )


def large_set(root, masks):
    for number, mask in enumerate(masks):
        save(root / f"images/{number:02}.png", photo(size=LARGE))
        save(root / f"masks/{number:02}.png", mask)
    return root


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize(
    ("value", "dtype", "is_tagged"),
    [
        (-9999, "i2", False),
        (-100, "i2", False),
        (-1, "i1", False),
        (-9999, "f4", False),
        (-5, "i2", True),
        (15, "u1", True),
        (2, "u1", True),
        (9999, "f4", True),
    ],
)
def test_nodata_is_never_a_class(tmp_path, value, dtype, is_tagged, binary):
    mask = stripes(0, 1, value, dtype=dtype)
    make_set(tmp_path, [tagged(mask, value) if is_tagged else mask] * 3, mask_extension=".tif")
    report = audit(tmp_path, binary=binary)
    assert (sources(report), report.findings) == ([0, 1], [])
    np.testing.assert_array_equal(read(report).mask, stripes(0, 1, 255))


def test_a_tag_holds_for_its_own_file_and_yields_to_a_class_list(tmp_path):
    make_set(tmp_path, [tagged(stripes(0, 1, 2), 0), stripes(0, 1, 2)], mask_extension=".tif")
    report = audit(tmp_path)
    assert [read(report, position).mask[0, 0] for position in (0, 1)] == [255, 0]
    assert "--classes" in str(report)
    save(tmp_path / "class_names.txt", b"ground\nroof\nroad")
    assert read(audit(tmp_path)).mask[0, 0] == 0


def test_a_scheme_of_the_first_release_keeps_a_tagged_value_as_its_class(tmp_path):
    large_set(tmp_path, [disc(1, LARGE)] * 4)
    stray = disc(1, LARGE)
    stray[0, :3] = 97
    save(tmp_path / "masks/00.png", stray)
    save(tmp_path / "masks/01.png", tagged(disc(15, LARGE), 15))
    scheme = as_released(LabelScheme(names=("a", "b", "c"), labels=(0, 1, 15)))
    survey = survey_dataset(discover(tmp_path), scheme=scheme)
    assert not survey.rejected
    assert read_pair(survey.pairs[1].pair, survey.scheme, survey.image_format).mask.max() == 2


def test_indices_that_recur_under_other_colours(tmp_path):
    palettes = [[BLACK, *photo(size=(3, 1))] for _ in range(4)]
    masks = [paletted(stripes(0, 1 + n % 2, 3), palette) for n, palette in enumerate(palettes)]
    report = audit(make_set(tmp_path, masks))
    assert (sources(report), report.findings) == ([0, 1, 2, 3], [])
    assert "the indices are the classes" in str(report)
    np.testing.assert_array_equal(read(report, 1).mask, stripes(0, 2, 3))


def test_palettes_that_list_only_the_colours_in_use(tmp_path):
    masks = [paletted(stripes(0, 1), [BLACK, colour]) for colour in (RED, GREEN) * 3]
    make_set(tmp_path / "set", masks)
    assert sources(audit(tmp_path / "set")) == [BLACK, GREEN, RED]
    assert sources(audit(tmp_path / "set", classes=save(tmp_path / "list.txt", b"a\nb"))) == [0, 1]


@pytest.mark.parametrize("base", [256, 1000])
def test_ids_that_hold_a_class_and_a_count(tmp_path, base):
    masks = [
        stripes(7 * base, *range(26 * base, 26 * base + n), dtype=np.uint16) for n in (2, 3, 5)
    ]
    with pytest.raises(UsageError, match=r"number each object.*--binary"):
        audit(make_set(tmp_path, masks), task="semantic")
    report = audit(tmp_path)
    assert [each.name for each in report.classes] == ["background", "class 7", "class 26"]
    assert (report.usable, report.scheme.id_base) == (3, base)


def test_values_that_only_tell_touching_objects_apart(tmp_path):
    cells = stripes(0, 1, 0, 1, 2, 0, 1, 0, 2, 0, 1, 0, 1, 0, 1, 0)
    assert codes(audit(make_set(tmp_path / "a", [cells] * 3))) == {"object_numbers": 1}
    assert not audit(tmp_path / "a", binary=True).findings
    nested = stripes(0, 1, 1, 2, 1, 1, 0)
    assert not audit(make_set(tmp_path / "b", [nested] * 3)).findings


@pytest.mark.parametrize("holders", [1, 5])
@pytest.mark.parametrize(("value", "stray"), [(1, 97), (255, 128), (RED, GREEN)])
def test_stray_pixels_are_ignored(tmp_path, value, stray, holders):
    masks = [disc(value, LARGE) for _ in range(12)]
    for mask in masks[:holders]:
        mask[0, :16] = stray
    report = audit(large_set(tmp_path, masks))
    assert (len(report.classes), codes(report)) == (2, {"stray_pixels": holders})
    assert (read(report).mask == 255).sum() == 16


def test_more_pixels_than_that_cost_the_pair(tmp_path):
    masks = [disc(1, LARGE) for _ in range(9)]
    masks[0][0, :17] = 97
    assert codes(audit(large_set(tmp_path, masks))) == {"label_out_of_range": 1}


def test_a_class_of_tiny_objects_is_no_stray(tmp_path):
    mask = np.zeros(LARGE, np.uint8)
    mask[5, 5:8] = 255
    report = audit(large_set(tmp_path, [mask] * 3))
    assert (sources(report), report.findings) == ([0, 255], [])


@pytest.mark.parametrize("step", [2, 0.5])
def test_masks_at_another_scale(tmp_path, step):
    mask = stripes(0, 1, 2)
    scaled = mask[::2, ::2] if step == 2 else mask.repeat(2, 0).repeat(2, 1)
    report = audit(make_set(tmp_path, [scaled] * 4 + [mask, mask[::2]]))
    assert (report.usable, codes(report)) == (5, {"mask_scale": 1, "size_mismatch": 1})
    np.testing.assert_array_equal(read(report).mask, mask)
    assert [each.pixels for each in report.classes] == [5 * 512] * 3
    assert {(each.height, each.width) for each in survey_dataset(discover(tmp_path)).pairs} == {
        mask.shape
    }


@pytest.mark.parametrize("masks", [[disc()[::2, ::2], disc(), disc()], [disc()[1:, 1:]] * 3])
def test_a_few_small_masks_and_cropped_ones_are_errors(tmp_path, masks):
    assert set(codes(audit(make_set(tmp_path, masks)))) == {"size_mismatch"}


@pytest.mark.parametrize("given", ["#00b400", "0,180,0", (0, 180, 0)])
@pytest.mark.parametrize(
    "mask", [stripes(BLACK, RED, GREEN), paletted(stripes(0, 1, 2), [BLACK, RED, GREEN])]
)
def test_a_colour_is_ignored(tmp_path, given, mask):
    report = audit(make_set(tmp_path, [mask] * 2), ignore_label=given)
    np.testing.assert_array_equal(read(report).mask, stripes(0, 1, 255))


@pytest.mark.parametrize("given", ["grey", "#00b400"])
def test_a_label_to_ignore_that_cannot_be_meant(tmp_path, given):
    with pytest.raises(UsageError, match=given):
        audit(make_set(tmp_path), ignore_label=given)


def test_cvats_label_map(tmp_path):
    text = b"# label:color_rgb:parts:actions\nbackground:0,0,0::\nroof, old:200,0,0:a,b:\n"
    save(make_set(tmp_path, [disc(RED)] * 2) / "labelmap.txt", text)
    assert names(audit(tmp_path)) == ["background", "roof, old"]


def test_roboflows_list_in_each_split(tmp_path):
    for split in ("train", "valid"):
        save(tmp_path / split / "a_jpg.rf.1f.jpg", photo())
        save(tmp_path / split / "a_jpg.rf.1f_mask.png", disc(1))
        path = save(
            tmp_path / split / "_classes.csv", b"Pixel Value, Class\n0, background\n1, leaf"
        )
    assert names(audit(tmp_path)) == ["background", "leaf"]
    path.write_text("Pixel Value, Class\n0, background\n1, stem")
    with pytest.raises(UsageError, match="disagree"):
        audit(tmp_path)


def test_a_class_list_past_the_limit(tmp_path):
    save(make_set(tmp_path) / "class_names.txt", "".join(f"c{n}\n" for n in range(4097)).encode())
    with pytest.raises(UsageError, match="the limit is 4,096"):
        audit(tmp_path)


@pytest.mark.parametrize(
    ("change", "is_outlier"),
    [
        (lambda image: image * 255, True),
        (lambda image: np.where(image < 0.001, -9999, image), True),
        (lambda image: image / 500, False),
        (lambda image: image * 6, False),
    ],
)
def test_an_image_whose_values_are_far_outside_the_rest(tmp_path, change, is_outlier):
    for number in range(6):
        image = photo(dtype=np.float32, top=1)
        save(tmp_path / f"images/{number}.npy", image if number else change(image))
        save(tmp_path / f"masks/{number}.png", disc())
    found = [(fault.code, fault.path[-5:]) for fault in audit(tmp_path).findings]
    assert found == [("outlier", "0.npy")] * is_outlier
