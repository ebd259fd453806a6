import numpy as np
import pytest

from tests.segmentation.data.builders import (
    audit,
    codes,
    disc,
    names,
    photo,
    read,
    save,
    sources,
    stripes,
)
from tfrobust.faults import UsageError
from tfrobust.segmentation.data import discover

pytestmark = pytest.mark.usefixtures("in_process")

LARGE, SMALL = stripes(0, 255, 255, 0), stripes(0, 0, 255, 0)


def write(root, image, masks, stems="abc"):
    for stem in stems:
        save(root / image.format(stem), photo())
        for pattern, mask in masks.items():
            save(root / pattern.format(stem), mask)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.png", "masks/{{}}_{}.png"),
        ("images/{}.png", "masks/{}/{{}}.png"),
        ("images/{}.png", "masks/{{}}/{}.png"),
        ("images/train/{}.png", "masks/train/2. {0}/{{}}_{0}.png"),
        ("{0}/images/{0}.png", "{{}}/masks/{}.png"),
        ("{}.png", "{{}}_mask_{}.png"),
    ],
)
def test_a_mask_for_each_class(tmp_path, image, mask):
    write(tmp_path, image, {mask.format("cup"): SMALL, mask.format("disc"): LARGE})
    (tmp_path / mask.format("cup").format("c")).unlink()
    report = audit(tmp_path)
    assert (names(report), codes(report)) == (["background", "cup", "disc"], {"class_overlap": 1})
    assert "33.3%" in report.findings[0].message
    np.testing.assert_array_equal(read(report).mask, stripes(0, 2, 1, 0))
    np.testing.assert_array_equal(read(report, 2).mask, stripes(0, 2, 2, 0))


@pytest.mark.parametrize("mask", ["masks/{}/{{}}.png", "masks/{{}}_{}.png"])
def test_classes_that_no_image_shows_together(tmp_path, mask):
    write(tmp_path, "images/{}.png", {mask.format("cat"): LARGE}, "abc")
    write(tmp_path, "images/{}.png", {mask.format("dog"): LARGE}, "de")
    write(tmp_path, "images/{}.png", {}, "f")
    report = audit(tmp_path)
    assert [read(report, position).mask.max() for position in range(6)] == [1, 1, 1, 2, 2, 0]


def test_a_class_may_be_named_like_a_kind_of_mask(tmp_path):
    write(tmp_path, "images/{}.png", {"masks/object/{}.png": SMALL, "masks/target/{}.png": LARGE})
    assert names(audit(tmp_path)) == ["background", "object", "target"]


def test_sibling_folders_are_classes_if_the_user_says_so(tmp_path):
    write(tmp_path, "images/{}.png", {"cat/{}.png": SMALL, "dog/{}.png": LARGE})
    with pytest.raises(UsageError, match="If each is a class"):
        discover(tmp_path)
    assert names(audit(images=tmp_path / "images", masks=tmp_path)) == ["background", "cat", "dog"]


def test_instances_alone_are_asked_about(tmp_path):
    write(tmp_path, "images/{}.png", {"instances/{}.png": stripes(0, 1, 2)})
    with pytest.raises(UsageError, match="--binary"):
        audit(tmp_path, task="semantic")
    assert audit(tmp_path).scheme.task == "objects"


def test_batches_of_masks_are_not_classes(tmp_path):
    write(tmp_path, "images/{}.png", {"masks/batch1/{}.png": LARGE}, "abc")
    write(tmp_path, "images/{}.png", {"masks/batch2/{}.png": LARGE}, "def")
    assert sources(audit(tmp_path)) == [0, 255]


@pytest.mark.parametrize(
    ("image", "first", "second"),
    [
        ("images/{}.png", "masks/{}_1.png", "masks/{}_2.png"),
        ("images/{}.png", "masks/{}/0.png", "masks/{}/1.png"),
        ("{0}/images/{0}.png", "{0}/masks/f{0}x.png", "{0}/masks/0{0}y.png"),
        ("{}.png", "{}_mask.png", "{}_mask_1.png"),
    ],
)
def test_a_mask_for_each_object(tmp_path, image, first, second):
    write(tmp_path, image, {first: stripes(255, 0, 0, 0), second: SMALL})
    report = audit(tmp_path)
    assert (report.usable, report.findings) == (3, [])
    np.testing.assert_array_equal(read(report).mask, stripes(1, 0, 1, 0))


def test_the_damaged_one_of_several_masks_is_named(tmp_path):
    write(
        tmp_path, "images/{}.png", {"masks/cat/{}.png": SMALL, "masks/dog/{}.png": stripes(255, 0)}
    )
    bad = [
        save(tmp_path / "masks/dog/a.png", b""),
        save(tmp_path / "masks/dog/b.png", disc(size=(9, 9))),
    ]
    assert [fault.path for fault in audit(tmp_path).errors] == list(map(str, bad))


@pytest.mark.parametrize(
    ("first", "second", "mask"),
    [
        ("_1stHO", "_2ndHO", LARGE),
        ("", "_eroded", LARGE),
        ("_mask", "_gt", LARGE),
        ("_fine", "_coarse", stripes(0, 1, 2)),
    ],
)
def test_kinds_that_are_no_classes_are_asked_about(tmp_path, first, second, mask):
    write(tmp_path, "images/{}.png", {f"masks/{{}}{end}.png": mask for end in (first, second)})
    with pytest.raises(UsageError, match="--mask-suffix"):
        audit(tmp_path)


def test_cityscapes(tmp_path):
    kinds = {
        "color": photo(),
        "instanceIds": stripes(7, 26001, dtype=np.uint16),
        "labelIds": stripes(7, 26),
    }
    for name, expected in (("labelIds", [7, 26]), ("labelTrainIds", [0, 13])):
        kinds[name] = stripes(*expected)
        masks = {f"gtFine/train/ulm/{{}}_gtFine_{kind}.png": mask for kind, mask in kinds.items()}
        write(tmp_path, "leftImg8bit/train/ulm/{}_leftImg8bit.png", masks)
        report = audit(tmp_path)
        assert (names(report), sources(report), report.findings) == (["road", "car"], expected, [])
        assert f"Chosen: the {name} masks" in str(report)
    assert sources(audit(tmp_path, mask_suffix="_labelIds")) == [7, 26]


@pytest.mark.parametrize(
    "folders",
    [
        ("image_2", "semantic", "instance", "semantic_rgb"),
        ("rgb", "masks", "instance_masks", "masks_color"),
        ("images", "masks/semantic", "masks/instance", "masks/color"),
    ],
)
def test_semantic_masks_come_before_instances_and_colours(tmp_path, folders):
    images, semantic, *others = (name + "/{}.png" for name in folders)
    write(tmp_path, images, {semantic: stripes(0, 1, 2), **dict.fromkeys(others, LARGE)})
    report = audit(tmp_path)
    assert (sources(report), report.findings) == ([0, 1, 2], [])
    assert "--masks" in str(report)


def fundus(root, labels="1st_manual"):
    field = np.maximum(disc(), stripes(0, 255, 255, 255))
    for split, stems in (("training", (21, 22, 23)), ("test", (1, 2))):
        for stem in stems:
            save(root / split / f"images/{stem}_{split}.png", photo())
            save(root / split / f"mask/{stem}_{split}_mask.png", field)
            save(root / split / f"{labels}/{stem}_manual1.png", np.roll(SMALL, 5 * stem, 1))
    return field


@pytest.mark.parametrize("labels", ["1st_manual", "vessels"])
def test_a_field_of_view_is_not_the_labels(tmp_path, labels):
    field = fundus(tmp_path, labels)
    report = audit(tmp_path)
    assert all(labels in pair.mask for pair in report.samples) and report.usable == 5
    assert "--regions mask" in str(report)
    assert all("/mask/" in pair.mask for pair in discover(tmp_path, masks="mask").pairs)
    within = audit(tmp_path, regions="mask")
    np.testing.assert_array_equal(read(within).mask, np.where(field, read(report).mask, 255))


def test_a_bare_name_chooses_in_each_split(tmp_path):
    fundus(tmp_path)
    fundus(tmp_path, "2nd_manual")
    with pytest.raises(UsageError, match="--masks 1st_manual"):
        discover(tmp_path)
    (tmp_path / "test/mask/1_test_mask.png").unlink()
    report = audit(tmp_path, masks="2nd_manual", regions="mask")
    assert (report.splits, codes(report)) == (
        {"train": 2, "val": 1, "test": 1},
        {"missing_mask": 1},
    )
    assert all("2nd_manual" in pair.mask for pair in report.samples)


def test_a_split_that_lies_apart_has_its_own_regions_or_none(tmp_path):
    for root, kinds in (("a", ("masks", "fov")), ("b", ("masks", "fov")), ("c", ("masks",))):
        write(tmp_path / root, "images/{}.png", {kind + "/{}.png": LARGE for kind in kinds}, "x")
    for root, region in (("b", str(tmp_path / "b/fov/x.png")), ("c", None)):
        test = {"test_images": tmp_path / root / "images", "test_masks": tmp_path / root / "masks"}
        dataset_files = discover(tmp_path / "a", regions="fov", **test)
        assert [pair.region for pair in dataset_files.pairs] == [
            str(tmp_path / "a/fov/x.png"),
            region,
        ]


def test_a_released_model_keeps_the_folder_that_it_was_trained_on(tmp_path):
    fundus(tmp_path, "vessels")
