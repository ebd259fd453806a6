import collections

import pytest

from tests.segmentation.data.builders import hold_out, save
from tfrobust.faults import UsageError
from tfrobust.segmentation.data import Pair, SplitOptions, discover
from tfrobust.segmentation.data.splits.holdout import divide

pytestmark = pytest.mark.usefixtures("in_process")


def write(root, stems, lists, image="images/{}.png", mask="masks/{}.png"):
    for stem in stems:
        save(root / image.format(stem), b"")
        save(root / mask.format(stem), b"")
    for name, text in lists.items():
        save(root / name, text if isinstance(text, bytes) else text.encode())
    return root


def sides(dataset_files):
    return [pair.split for pair in dataset_files.pairs]


@pytest.mark.parametrize(
    "lists",
    [
        {"splits/train.txt": "001\n002", "splits/val.txt": "003", "splits/test.txt": "a b"},
        {"trainval.txt": "001\n002\n003", "valid.txt": "003", "test.txt": "a b.png"},
        {
            "train.txt": "# id class\n001 3 1\n\n002 004 # odd",
            "val.txt": "003,1",
            "test.txt": "a b\t7",
        },
        {"train.txt": "name\r\n1\r\n2\r\n".encode("utf-16"), "val.txt": "3.0", "test.txt": '"A B"'},
        {
            "train.txt": "/home/me/images/001.png /home/me/masks/001.png\nC:\\set\\images\\002.png",
            "val.txt": "./images/003.png",
            "test.txt": "masks/a b.png",
        },
        {
            "ImageSets/Main/train.txt": "004",
            "ImageSets/Segmentation/train.txt": "001\n002",
            "ImageSets/Segmentation/trainval.txt": "001\n002\n003",
            "ImageSets/Segmentation/val.txt": "003",
            "ImageSets/Segmentation/test.txt": "a b\nunlabelled",
        },
    ],
)
def test_lists_are_used_and_the_unlisted_are_counted(tmp_path, lists):
    write(tmp_path, ["001", "002", "003", "004", "a b"], lists | {"images/unlabelled.png": ""})
    dataset_files = discover(tmp_path)
    assert (sides(dataset_files), dataset_files.faults) == (["train", "train", "val", "test"], ())
    assert "--splits none" in dataset_files.lines[-2] and dataset_files.lines[-1].endswith(
        "2 images"
    )
    assert sides(discover(images=tmp_path / "images", masks=tmp_path / "masks")) == sides(
        dataset_files
    )
    assert sides(discover(tmp_path, splits="none")) == ["train"] * 5


def test_a_list_may_name_the_part_that_image_and_mask_share(tmp_path):
    write(
        tmp_path, "123", {"train.txt": "1\n2", "val.txt": "3"}, "imgs/{}_img.jpg", "gts/{}_gt.png"
    )
    assert sides(discover(tmp_path)) == ["train", "train", "val"]


@pytest.mark.parametrize("row", ["{name},{split}", "{split},{name}"])
def test_the_split_column_of_a_table_is_not_taken_for_the_name_of_a_folder(tmp_path, row):
    stems = ["train/a", "train/b", "train/c", "val/d", "val/e"]
    table = "\n".join(row.format(name=n, split=n.split("/")[0]) for n in ("train/b", "val/d"))
    write(tmp_path / "set", stems, {"../table.csv": table})
    found = discover(tmp_path / "set", splits=str(tmp_path / "table.csv"))
    assert [pair.image[-5:] for pair in found.pairs] == ["b.png", "d.png"]
    assert found.lines[-1].endswith("3 images")


def test_repeated_names_are_told_apart_by_their_folders(tmp_path):
    lists = {"train.txt": "Tile 1/a", "val.txt": "Tile 2/images/a.png"}
    write(tmp_path, ["Tile 1", "Tile 2"], lists, "{}/images/a.png", "{}/masks/a.png")
    assert sides(discover(tmp_path)) == ["train", "val"]


def test_what_is_wrong_with_lists_is_named(tmp_path):
    write(tmp_path, "abc", {"train.txt": "a\nb\nc\ngone", "test.txt": "c"})
    dataset_files = discover(tmp_path)
    assert sides(dataset_files) == ["train", "train", "test"]
    assert [(fault.code, fault.item) for fault in dataset_files.faults] == [
        ("split_leak", None),
        ("unknown_name", 4),
    ]
    write(tmp_path, "", {"fold2/train.txt": "a"})
    with pytest.raises(UsageError, match="--splits DIR"):
        discover(tmp_path)
    assert sides(discover(tmp_path, splits="fold2")) == ["train"]


@pytest.mark.parametrize(
    "table",
    [
        "name,split\n1,train\n2,Validation\n3,test",
        "Split;File\ntrain;1.png\nval;2.png\ntest;3.png",
        "1 train\n2 val\n3 test",
        ",image,split\n0,1.png,train\n1,2.png,val\n2,3.png,test",
    ],
)
def test_a_table(tmp_path, table):
    write(tmp_path, "123", {"table.csv": table})
    assert sides(discover(tmp_path, splits=tmp_path / "table.csv")) == ["train", "val", "test"]


@pytest.mark.parametrize(
    ("table", "cause"),
    [("1,train\n2,dev", "line 2"), ("x,train", "No name"), ("1\n2", "no column")],
)
def test_a_table_that_cannot_be_used(tmp_path, table, cause):
    with pytest.raises(UsageError, match=cause):
        discover(write(tmp_path, "12", {"t.csv": table}), splits="t.csv")


def test_a_column_of_row_numbers_is_not_the_names(tmp_path):
    write(tmp_path, "123", {"t.csv": "row,id,split\n1,3,train\n2,1,val\n3,2,test"})
    assert sides(discover(tmp_path, splits="t.csv")) == ["val", "test", "train"]


def test_given_test_folders(tmp_path):
    write(
        write(tmp_path, "ab", {}, "set/images/{}.png", "set/masks/{}.png"),
        "a",
        {},
        "x/{}.png",
        "y/{}.png",
    )
    dataset_files = discover(
        tmp_path / "set", test_images=tmp_path / "x", test_masks=tmp_path / "y"
    )
    assert sides(dataset_files) == ["train", "train", "test"]


PAIRS = [Pair(f"p{n // 4}_{n % 4}", f"/set/p{n // 4}_{n % 4}.png", "") for n in range(400)]


def held(pairs=PAIRS, unusable=(), **options):
    return {
        p.name for p in divide(pairs, unusable, SplitOptions(**options)).usable if p.split == "val"
    }


def test_a_greater_share_holds_the_members_of_a_lesser():
    fifth = {pair.name for pair in hold_out(PAIRS) if pair.split == "val"}
    assert held(val_fraction=0.1) < fifth == held(val_fraction=0.2) < held(val_fraction=0.5)
    assert 170 < len(held(val_fraction=0.5)) < 230


@pytest.mark.parametrize("fold", [None, "2/4"])
def test_a_group_stays_on_one_side(fold):
    patients = collections.Counter(
        name.split("_")[0] for name in held(group_by=r"(p\d+)_", fold=fold)
    )
    assert set(patients.values()) == {4} and 10 < len(patients) < 30


def test_folds_share_out_every_pair_whichever_are_found_bad():
    folds = [held(PAIRS[:7], fold=f"{k}/3") for k in (1, 2, 3)]
    assert sorted(map(len, folds)) == [2, 2, 3] and len(set().union(*folds)) == 7
    assert held(PAIRS[2:7], PAIRS[:2], fold="2/3") == folds[1] - {"p0_0", "p0_1"}


def test_a_group_across_the_datas_own_splits_is_a_leak():
    pairs = [*PAIRS[:7], Pair("p1_9", "/set/p1_9.png", "", "val")]
    (fault,) = divide(pairs, (), SplitOptions(group_by=r"(p\d+)")).faults
    assert (fault.code, fault.message) == ("split_leak", "its group, p1, is in train and val")


@pytest.mark.parametrize(
    "options",
    [
        *({"fold": fold} for fold in ("0/5", "6/5", "1/1", "two", "1/999")),
        *({"group_by": pattern} for pattern in ("(", "p", "(zzz)", "(p)")),
        {"val_fraction": 1},
        {"val_fraction": 0.1, "fold": "1/2"},
    ],
)
def test_a_mistake_names_its_flag(options):
    with pytest.raises(UsageError, match="--" + next(iter(options)).replace("_", "-")):
        held(**options)
