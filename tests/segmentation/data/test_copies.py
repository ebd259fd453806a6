"""A hold-out or a fold keeps the copies of a picture on one side."""

import shutil

import numpy as np
import pytest
from PIL import Image

from tests.segmentation.data.builders import hold_out
from tfrobust import audit_dataset
from tfrobust.segmentation.data import Pair, SplitOptions, discover, survey_dataset
from tfrobust.segmentation.data.splits.holdout import divide
from tfrobust.segmentation.data.survey import summary

pytestmark = pytest.mark.usefixtures("in_process")


def write(root, name, seed, suffix=".png"):
    random = np.random.default_rng(seed)
    image = random.integers(0, 255, (8, 8), np.uint8) * (seed is not None)
    for folder, pixels, ending in ("images", image, suffix), ("masks", image // 128, ".png"):
        (root / folder).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(root / folder / f"{name}{ending}")


def sides(root, **options):
    found = survey_dataset(discover(root), split_options=SplitOptions(**options))
    return {each.pair.name.removeprefix("images/"): each.pair.split for each in found.pairs}


def held(names, digests=None, **options):
    pairs = [Pair(name, f"/set/{name}.png", "") for name in names]
    known = {pair: digests[pair.name] for pair in pairs} if digests else {}
    division = divide(pairs, (), SplitOptions(**options), lambda: known)
    return {pair.name for pair in division.usable if pair.split == "val"}


@pytest.mark.parametrize("fold", [None, "2/3"])
def test_copies_in_another_format_follow_their_originals(tmp_path, monkeypatch, fold):
    monkeypatch.setattr(summary, "_SAMPLED_IMAGES", 2)
    for n in range(20):
        write(tmp_path, f"a{n}", n)
    before = sides(tmp_path, fold=fold)
    for n in range(20):
        write(tmp_path, f"copy of {n}", n, ".bmp")
    after = sides(tmp_path, fold=fold)
    assert after == before | {f"copy of {n}": before[f"a{n}"] for n in range(20)}
    assert after != sides(tmp_path, fold=fold, joins_copies=False)
    report = audit_dataset(tmp_path, fold=fold)
    assert report.splits["val"] == list(after.values()).count("val") > 0


def test_blank_images_are_not_copies(tmp_path):
    for n in range(20):
        write(tmp_path, f"a{n}", n)
        write(tmp_path, f"blank{n}", None)
        shutil.copy(tmp_path / f"masks/a{n}.png", tmp_path / f"masks/blank{n}.png")
    assert sides(tmp_path) == sides(tmp_path, joins_copies=False)


def test_roboflows_variants_stay_together_as_they_come_and_go():
    def sources(variants):
        names = [f"s{n}_jpg.rf.{n * 10 + k:032x}" for n in range(50) for k in variants]
        found = [name.split("_")[0] for name in held(names)]
        assert len(found) == len(set(found)) * len(variants)
        return set(found)

    assert sources([0, 1]) == sources([1, 2, 3]) and 4 < len(sources([0, 1])) < 18


def test_variants_without_a_twin_go_by_their_own_names():
    names = [f"s{n}_jpg.rf.{n:032x}" for n in range(50)]
    assert held(names) == held(names, joins_copies=False)


def test_a_copy_joins_two_groups():
    digests = {
        f"p{n}_{k}": bytes([(n + k) // 2 if k else 100 + n]) for n in range(40) for k in (0, 2)
    }
    patients = {int(name[1:-2]) for name in held(digests, digests, group_by=r"(p\d+)_")}
    assert patients and patients == {n ^ 1 for n in patients}


def test_a_set_of_one_picture_is_still_divided():
    names = dict.fromkeys("abcdef", b"same")
    by_name = hold_out([Pair(name, name, "") for name in names])
    assert held(names, names) == {pair.name for pair in by_name if pair.split == "val"}


def test_settled_pairs_stay_and_a_new_copy_follows_them():
    settled = {("long name", None): "val", ("b", None): "train", ("twin of b", None): "val"}
    digests = {"long name": b"1", "a": b"1", "b": b"2", "twin of b": b"2"}
    assert held(digests, digests, settled=settled) == {"long name", "a", "twin of b"}
