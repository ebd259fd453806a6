"""How a job finds its data. Nothing here trains."""

import json
import shutil

import pytest

from tests.released.test_formats import VERSION_1
from tests.segmentation.data.builders import disc, make_set, photo, save, stripes
from tfrobust import Learner, LearnerConfig, UsageError
from tfrobust.segmentation.learner import folders
from tfrobust.segmentation.learner.data import Data

pytestmark = pytest.mark.usefixtures("in_process")


def data_of(stored=b"", **settings):
    config = LearnerConfig(**settings).with_absolute_paths()
    return Data(config, {}, class_names=None, bundle=None, stored=stored)


def sides(data):
    return {each.pair.name: each.pair.split for each in data.pairs("all")}


def test_the_keys_reach_the_reader_and_the_run_records_the_splits(tmp_path):
    make_set(tmp_path / "set", 6)
    make_set(tmp_path / "more", 2)
    test = {"test_images": tmp_path / "more/images", "test_masks": tmp_path / "more/masks"}
    data = data_of(data=tmp_path / "set", fold="2/3", **test)
    assert [len(data.pairs(split)) for split in ("train", "val", "test")] == [4, 2, 2]
    data = data_of(data=tmp_path / "set", val_fraction=0.7, group_by=r"0(\d)")
    save(tmp_path / "set/used.csv", folders.splits_table(data.loader.survey))
    assert sides(data_of(data=tmp_path / "set", splits="used.csv")) == sides(data)


def test_names_within_the_data_set_stay_names(tmp_path):
    config = LearnerConfig(data=tmp_path).replace(masks="manual", regions="fov", splits="none")
    config = config.with_absolute_paths()
    assert (config.data, config.masks, config.regions, config.splits) == (
        str(tmp_path),
        "manual",
        "fov",
        "none",
    )
    assert [LearnerConfig(ignore_label=each).ignore_label for each in ("7", "1,2,3")] == [
        7,
        "#010203",
    ]
    with pytest.raises(UsageError, match="K/N"):
        LearnerConfig(fold="5")


def test_a_set_with_only_a_validation_split_is_trained_on(tmp_path):
    make_set(tmp_path / "val", 5)
    assert set(sides(data_of(data=tmp_path)).values()) == {"val"}
    assert set(sides(data_of(data=tmp_path, out="run")).values()) == {"train", "val"}


def test_what_is_stored_does_not_depend_on_where_the_data_lies(tmp_path):
    first = data_of(data=make_set(tmp_path / "a", [disc()] * 5 + [b""]))
    shutil.copytree(tmp_path / "a", tmp_path / "copy", copy_function=shutil.copyfile)
    assert data_of(data=(tmp_path / "a").rename(tmp_path / "b")).to_bytes() == first.to_bytes()
    for folder in ("b", "copy"):
        again = data_of(first.to_bytes(), data=tmp_path / folder)
        assert json.loads(again.to_bytes())["survey"] == json.loads(first.to_bytes())["survey"]
        assert all(pair.mask.startswith(str(tmp_path / folder)) for pair in again.rejected)


def test_a_released_run_and_its_bundle_keep_their_splits(tmp_path):
    root = shutil.copytree(VERSION_1 / "data", tmp_path / "data")
    save(root / "train.txt", b"000\n001")
    save(root / "val.txt", b"003")
    stored = (VERSION_1 / "run/data.json").read_bytes()
    before = {row["name"]: row["split"] for row in json.loads(stored)["survey"]["pairs"]}
    resumed = data_of(stored, data=root)
    assert sides(resumed) == sides(data_of(resumed.to_bytes(), data=root)) == before
    for splits, counts in ((None, [7, 1, 0]), (root, [2, 1, 0])):
        learner = Learner.from_bundle(VERSION_1 / "run", LearnerConfig(data=root, splits=splits))
        assert list(learner.statistics()["pairs"].values()) == counts
    assert len(sides(data_of(data=root))) == 3


def test_a_released_model_reads_other_data_by_todays_rules(tmp_path):
    for number in range(4):
        save(tmp_path / f"images/{number:03}.png", photo())
        save(tmp_path / f"masks/{number:03}.png", stripes(0, 1, 2))
    save(tmp_path / "train.txt", b"000\n001")
    save(tmp_path / "val.txt", b"003")
    learner = Learner.from_bundle(VERSION_1 / "run", LearnerConfig(data=tmp_path))
    assert list(learner.statistics()["pairs"].values()) == [2, 1, 0]
