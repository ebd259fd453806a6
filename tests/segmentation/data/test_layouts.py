import os
import unicodedata

import pytest

from tests.segmentation.data.builders import (
    audit,
    codes,
    disc,
    encoded,
    hold_out,
    make_set,
    photo,
    save,
)
from tfrobust.faults import UsageError
from tfrobust.segmentation.data import Pair, discover, list_images, survey_dataset

pytestmark = pytest.mark.usefixtures("in_process")


def touch(root, *names):
    for name in names:
        save(root / name, b"")


def lay_out(root, image, mask, stems=("a", "b", "c")):
    """Makes empty files from two patterns, and returns the pairs that should be found."""
    pairs = {(image.format(stem), mask.format(stem)) for stem in stems}
    touch(root, *(name for pair in pairs for name in pair))
    return pairs


def found(root, dataset_files=None):
    dataset_files = dataset_files or discover(root)
    assert not dataset_files.faults
    return {
        (os.path.relpath(p.image, root), os.path.relpath(p.mask, root)) for p in dataset_files.pairs
    }


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("images", "masks"),
        ("img", "labels"),
        ("image", "label"),
        ("images", "annotations"),
        ("JPEGImages", "SegmentationClass"),
        ("IMAGES", "Masks"),
        ("jpegimages", "segmentationclass"),
        ("Original", "Ground Truth"),
        ("imagesTr", "labelsTr"),
        ("img_dir", "ann_dir"),
        ("PNGImages", "PedMasks"),
        ("scans", "masks"),
        ("images", "outlines"),
        ("segmentation/images", "segmentation/masks"),
        ("Crack Segmentation Dataset/data/images", "Crack Segmentation Dataset/data/masks"),
        ("data", "data/masks"),
        ("segmentation_images", "segmentation_masks"),
        ("original_images", "label_images_semantic"),
    ],
)
def test_folder_names(tmp_path, images, masks):
    expected = lay_out(tmp_path, images + "/{}.jpg", masks + "/{}.png")
    assert found(tmp_path) == expected


@pytest.mark.parametrize("validation", ["val", "valid", "validation", "Val"])
@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("{}/images", "{}/masks"),
        ("images/{}", "masks/{}"),
        ("{}", "{}annot"),
        ("{}", "{}_labels"),
        ("{}_images", "{}_masks"),
        ("images/{}_images", "masks/{}_masks"),
        ("segmentation/{}", "segmentation/{}annot"),
        ("leftImg8bit/{}/city", "gtFine/{}/city"),
    ],
)
def test_splits_are_kept(tmp_path, images, masks, validation):
    expected = {}
    for folder, split in (("train", "train"), (validation, "val"), ("test", "test")):
        pairs = lay_out(
            tmp_path, images.format(folder) + "/{}.jpg", masks.format(folder) + "/{}.png"
        )
        expected |= {str(tmp_path / image): split for image, _ in pairs}
    dataset_files = discover(tmp_path)
    assert not dataset_files.faults
    assert {pair.image: pair.split for pair in dataset_files.pairs} == expected


@pytest.mark.parametrize(
    ("images", "masks"), [("{}/images", "{}/masks"), ("images/{}", "masks/{}")]
)
def test_a_test_split_without_masks_is_passed_over(tmp_path, images, masks):
    expected = lay_out(
        tmp_path, images.format("train") + "/{}.png", masks.format("train") + "/{}.png"
    )
    touch(tmp_path, images.format("test") + "/x.png", "figure.png")
    assert found(tmp_path) == expected
    assert "test" in discover(tmp_path).lines[-1]


def test_groups_and_nested_folders_pair_by_relative_path(tmp_path):
    expected = set()
    for group in ("Tile 1/{}", "Tile 2/{}", "Tile 2/{}/deep/er", "Tile 2/{}/other"):
        images, masks = group.format("images"), group.format("masks")
        expected |= lay_out(tmp_path, images + "/{}.jpg", masks + "/{}.png")
    assert found(tmp_path) == expected
    assert len({pair.name for pair in discover(tmp_path).pairs}) == 12


@pytest.mark.parametrize(
    ("image", "mask", "rule"),
    [
        ("{}.png", "{}-mask.png", "NAME-mask"),
        ("{}.png", "{}_L.png", "NAME_L"),
        ("{}_sat.jpg", "{}_mask.png", "NAME_sat"),
        ("img_{}.png", "mask_{}.png", "mask"),
        ("{}.jpg", "{}.png", "same name"),
        ("case{}/image.png", "case{}/mask.png", "mask"),
        ("case{0}/scan_{0}.tif", "case{0}/scan_{0}_mask.tif", "NAME_mask"),
        ("images/{}_training.tif", "1st_manual/{}_manual1.gif", "NAME_manual1"),
        ("images/{}.JPG", "masks/{}.PNG", "same name"),
        ("images/{}.jpg", "masks/{}.jpg.png", "NAME.jpg"),
        ("images/{}.png", "masks/gt{}.png", "gtNAME"),
        ("images/{}_0000.png", "labels/{}.png", "NAME_0000"),
        ("images/{}_leftImg8bit.png", "masks/{}_gtFine_labelIds.png", "NAME_gtFine_labelIds"),
    ],
)
def test_the_naming_rule_is_inferred_and_printed(tmp_path, image, mask, rule):
    expected = lay_out(tmp_path, image, mask, ["1", "10", "11", "21", "2"])
    assert found(tmp_path) == expected
    assert rule in discover(tmp_path).lines[1]


def test_a_large_set_gets_its_rule(tmp_path):
    expected = lay_out(tmp_path, "images/scan_{}.jpg", "masks/{}_gt.png", range(3100))
    assert found(tmp_path) == expected


@pytest.mark.parametrize(
    ("images", "masks"), [("a b c", "d e f"), ("x_1 x_2", "x_3 x_4"), ("a_1 b_1", "a_2 b_2")]
)
def test_files_are_never_paired_by_position(tmp_path, images, masks):
    touch(tmp_path, *(f"images/{stem}.png" for stem in images.split()))
    touch(tmp_path, *(f"masks/{stem}.png" for stem in masks.split()))
    dataset_files = discover(tmp_path)
    assert not dataset_files.pairs
    assert {fault.code for fault in dataset_files.faults} == {"missing_mask", "missing_image"}


@pytest.mark.parametrize("suffix", ["", "_mask"])
@pytest.mark.parametrize(
    "stems", [["1", "10", "11", "1.5", "1.5.2", "a.rf.0f3"], ["a", "a_1", "a_2", "b", "b_1"]]
)
def test_dots_and_stems_that_begin_others(tmp_path, stems, suffix):
    expected = lay_out(tmp_path, "images/{}.jpg", "masks/{}" + suffix + ".png", stems)
    assert found(tmp_path) == expected


def test_two_mask_folders_are_both_named(tmp_path):
    lay_out(tmp_path, "images/{}.png", "masks/{}.png")
    expected = lay_out(tmp_path, "images/{}.png", "labels/{}.png")
    with pytest.raises(UsageError, match=r"labels and .*masks could each.*--masks"):
        discover(tmp_path)
    chosen = discover(images=tmp_path / "images", masks=tmp_path / "labels")
    assert (
        found(tmp_path, chosen) == found(tmp_path, discover(tmp_path, masks="labels")) == expected
    )


def test_the_other_folders_of_voc_are_not_the_labels(tmp_path):
    for folder in ("SegmentationObject", "SegmentationClassVisualization", "SegmentationClass"):
        expected = lay_out(tmp_path, "JPEGImages/{}.jpg", folder + "/{}.png")
    touch(tmp_path, "Annotations/a.xml")
    assert found(tmp_path) == expected


def test_mask_suffix_chooses_one_kind(tmp_path):
    lay_out(tmp_path, "images/{}.png", "masks/{}_cat.png")
    expected = lay_out(tmp_path, "images/{}.png", "masks/{}_dog.png")
    assert found(tmp_path, discover(tmp_path, mask_suffix="_dog")) == expected


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("images/a.json", b'{"regions": []}', "JSON"),
        ("annotations/coco.json", b'{"annotations": [{"segmentation": []}]}', "JSON"),
        ("labels/a.h5", b"", "HDF5"),
        ("labels/b.txt", b"0 0.1 0.2 0.3 0.4 0.5 0.6", "text files"),
    ],
)
def test_unsupported_labels_are_named(tmp_path, name, content, named):
    touch(tmp_path, "images/a.png")
    save(tmp_path / name, content)
    with pytest.raises(UsageError, match=f"{named}.* not supported"):
        discover(tmp_path)


def test_only_images_are_checked_and_not_trained_on(tmp_path):
    save(tmp_path / "images/a.png", photo())
    save(tmp_path / "images/b.png", b"")
    report = audit(tmp_path)
    assert codes(report) == {"empty": 1}
    assert "no masks were found" in str(report)
    with pytest.raises(UsageError, match="No masks were found"):
        survey_dataset(discover(tmp_path))


def test_clutter_and_sidecars_are_passed_over(tmp_path):
    expected = lay_out(tmp_path, "images/{}.png", "masks/{}.png")
    touch(tmp_path, ".DS_Store", "images/._a.png", "images/Thumbs.db", "__MACOSX/images/a.png")
    touch(tmp_path, "masks/.ipynb_checkpoints/a-checkpoint.png", "images/notes.txt", "masks/README")
    touch(tmp_path, "masks/a.png.aux.xml", "masks/a.yaml", "masks/b.json", "labels/a.txt")
    save(tmp_path / "images/a.tif.ovr", encoded(photo(), ".tif"))
    assert found(tmp_path) == expected


def test_odd_names_and_links(tmp_path):
    root = tmp_path / "set [1]"
    for stem in ("a b", "[x]", "(y)*", os.fsdecode(b"\xff\xfe"), "é"):
        save(root / "images" / f"{stem}.png", photo())
        save(tmp_path / "elsewhere" / f"{unicodedata.normalize('NFD', stem)}.png", disc())
    (root / "masks").symlink_to(tmp_path / "elsewhere")
    (root / "images/loop").symlink_to(root)
    (root / "images/up").symlink_to(tmp_path)
    (root / "self").symlink_to(root / "self")
    report = audit(root)
    assert (report.usable, report.findings) == (5, [])


def test_files_without_one_partner(tmp_path):
    make_set(tmp_path)
    touch(tmp_path, "images/lonely.png", "masks/orphan.png", "images/00.jpg")
    report = audit(tmp_path)
    assert {(fault.code, report.shorten(fault.path)) for fault in report.errors} == {
        ("missing_mask", "images/lonely.png"),
        ("missing_image", "masks/orphan.png"),
        ("ambiguous_pair", "images/00.jpg"),
    }
    assert report.usable == 3


def test_given_validation_folders_are_the_validation_split(tmp_path):
    lay_out(tmp_path, "a/images/{}.png", "a/masks/{}.png")
    lay_out(tmp_path, "x/{}.png", "y/{}.png", "de")
    dataset_files = discover(tmp_path / "a", val_images=tmp_path / "x", val_masks=tmp_path / "y")
    assert [pair.split for pair in dataset_files.pairs] == ["train"] * 3 + ["val"] * 2


def held_out(pairs):
    return {(pair.name, pair.slice) for pair in hold_out(pairs) if pair.split == "val"}


def test_a_fifth_is_held_out_and_stays_as_files_come_and_go():
    pairs = [Pair(f"images/{number}", "", "") for number in range(1000)]
    everything = held_out(pairs)
    assert 160 < len(everything) < 240
    assert held_out(pairs[::2]) == {key for key in everything if int(key[0][7:]) % 2 == 0}
    assert all(len(held_out(pairs[start : start + 2])) == 1 for start in range(50))


def test_the_split_is_the_same_however_the_folders_are_named(tmp_path):
    lay_out(tmp_path, "train/images/{}.png", "train/masks/{}.png", range(50))
    named = discover(images=tmp_path / "train/images", masks=tmp_path / "train/masks")
    first, second = (hold_out(dataset_files.pairs) for dataset_files in (discover(tmp_path), named))
    assert [pair.split for pair in first] == [pair.split for pair in second]


def test_a_wrapping_folder_is_not_a_split(tmp_path):
    lay_out(tmp_path, "my_test/images/{}.png", "my_test/masks/{}.png")
    assert {pair.split for pair in discover(tmp_path).pairs} == {"train"}


def test_masks_that_fit_no_image_folder_are_named(tmp_path):
    touch(tmp_path, "train/a.png", "val/b.png", "masks/a.png", "masks/b.png")
    with pytest.raises(UsageError, match=r"which images go with .*masks"):
        discover(tmp_path)


def test_slices_stay_together_unless_there_is_one_stack():
    pairs = [Pair(name, "", "", slice=index) for name in "abc" for index in range(20)]
    chosen = held_out(pairs)
    assert len(chosen) == 20 * len({name for name, _ in chosen}) < 60
    assert 0 < len(held_out(pairs[:20])) < 10


def test_the_held_out_split_has_a_usable_pair(tmp_path):
    make_set(tmp_path, 6)
    for each in survey_dataset(discover(tmp_path)).split("val"):
        save(each.pair.image, b"")
    survey = survey_dataset(discover(tmp_path))
    assert survey.rejected and survey.split("train") and survey.split("val")


def test_images_to_predict_on_keep_distinct_stems(tmp_path):
    touch(tmp_path, "a.jpg", "a.png", "deep/b.1.tif", "notes.txt")
    assert [stem for stem, _ in list_images(tmp_path)] == ["a.jpg", "a.png", "deep/b.1"]
    assert list_images(tmp_path / "a.jpg") == [("a", str(tmp_path / "a.jpg"))]


@pytest.mark.parametrize(("folder", "cause"), [("absent", "does not exist"), (".", "no images")])
def test_a_folder_that_cannot_be_used(tmp_path, folder, cause):
    with pytest.raises(UsageError, match=cause):
        discover(tmp_path / folder)


def test_folders_nested_past_the_limit_are_refused(tmp_path):
    touch(tmp_path, "d/" * 70 + "a.png")
    with pytest.raises(UsageError, match="more than 64 deep"):
        discover(tmp_path)
