import dataclasses
import re

import numpy as np
import pytest

from tests.conftest import REPOSITORY
from tests.segmentation.reports.builders import history, run_of, scene
from tfrobust import Fault
from tfrobust.faults import SampleId
from tfrobust.segmentation.reports import findings


@pytest.fixture(scope="module")
def healthy():
    return run_of()


def found(facts, **changes):
    return {f.code: str(f) for f in findings.findings_of(dataclasses.replace(facts, **changes))}


def bad_files(count, code, **fields):
    return [
        Fault(code=code, stage="read", path=f"{code}{n}", message="", **fields)
        for n in range(count)
    ]


def test_a_healthy_run_has_none(healthy):
    assert found(healthy) == {}


def test_one_class_everywhere():
    said = found(run_of(lambda number, split, parts: parts["seen"].fill(0)))
    assert "predicts Road everywhere" in said["one_class"]
    assert not {"never_predicted", "wrong_masks"} & said.keys()


def test_a_class_that_is_never_predicted():
    def blind(number, split, parts):
        parts["seen"][parts["seen"] == 2] = 0

    said = found(run_of(blind))
    assert list(said) == ["never_predicted"]
    assert "never predicts Sign" in said["never_predicted"] and "1.0%" in said["never_predicted"]


def test_a_rare_class_that_is_found_is_not_one_class_everywhere(healthy):
    matrix = [[10**7, 5, 0], [5, 90, 0], [0, 1, 20]]
    assert found(healthy, metrics={**healthy.metrics, "confusion_matrix": matrix}) == {}


def test_still_rising_by_the_score_or_else_by_the_loss(healthy):
    said = found(healthy, rows=history(0.3, 0.4, 0.5, 0.6, 0.7, 0.8))
    assert re.search("from 0.600 to 0.800 after step 40 of 60.*--minutes", said["still_rising"])
    short = {"rows": history(0.8), "metrics": {**healthy.metrics, "best_epoch": 0}}
    assert "training loss fell" in found(healthy, **short)["still_rising"]
    assert found(healthy, **short, points=[[step, 0.1, 0.01] for step in range(60)]) == {}


def test_drift_by_the_gap_or_by_a_decline(healthy):
    def shifted(number, split, parts):
        parts["seen"] = np.roll(parts["seen"], 3 * (split == "val"), 1)

    assert "on training samples" in found(run_of(shifted))["drifted"]
    assert "After epoch 2" in found(healthy, rows=history(0.7, 0.86, 0.8, 0.7, 0.7))["drifted"]
    assert found(healthy, rows=history(0.7, 0.86, 0.86, 0.86, 0.7)) == {}


def test_a_small_or_uneven_validation_split_gets_an_interval():
    def uneven(number, split, parts):
        parts["seen"] = np.roll(parts["seen"], 9 * (number % 2), 1)

    for facts in run_of(splits=["train"] * 9 + ["val"] * 4), run_of(uneven):
        figures = re.search(
            r"of (\S+) has .* of (\S+) to (\S+)\. ", found(facts)["small_validation"]
        )
        assert float(figures[2]) < float(figures[1]) < float(figures[3])
    assert "It has 1 sample. " in found(run_of(splits=["train", "val"]))["small_validation"]


def test_the_slices_of_a_few_files_are_a_small_validation_split(healthy):
    rows = [
        dataclasses.replace(row, id=SampleId(f"{number % 3}.nii", number))
        for number, row in enumerate(healthy.review.of_split("val"))
    ]
    said = found(healthy, review=dataclasses.replace(healthy.review, rows=rows))
    assert "12 samples in 3 files" in said["small_validation"]


def test_no_validation_split(healthy):
    assert list(found(healthy, metrics={**healthy.metrics, "split": "train"})) == ["no_validation"]


def test_a_class_that_validation_lacks():
    def without_signs(number, split, parts):
        for name in ("mask", "seen") * (split == "val"):
            parts[name][parts[name] == 2] = 0

    said = found(run_of(without_signs))
    assert list(said) == ["unvalidated_class"] and "has no Sign" in said["unvalidated_class"]


@pytest.mark.parametrize(("copy", "codes"), [(35, ["near_duplicates"]), (9, [])])
def test_near_duplicates_count_across_the_split_only(copy, codes):
    def copied(number, split, parts):
        if number in (3, copy):
            parts["image"] = (scene(0)[..., None] * 100 + parts["image"] // 50).astype(np.uint8)

    said = found(run_of(copied))
    assert list(said) == codes
    assert all("val/35.png is like train/3.png" in text for text in said.values())


def test_a_wrong_mask():
    def swapped(number, split, parts):
        parts["mask"][parts["mask"] == 1] = 0 if number == 7 else 1

    said = found(run_of(swapped))
    assert list(said) == ["wrong_masks"]
    assert re.search("^1 mask .* train/7.png.* labelled Road, looks like Car", said["wrong_masks"])


def test_many_dropped_samples_with_their_cause(healthy):
    said = found(healthy, faults=[*bad_files(2, "corrupt"), *bad_files(6, "lfs_pointer")])
    assert re.search("8 of 50 .* 6 lfs_pointer and 2 corrupt.*git lfs pull", said["many_dropped"])
    few = [*bad_files(1, "corrupt"), *bad_files(9, "excluded")]
    assert found(healthy, faults=few + bad_files(9, "nodata", severity="warning")) == {}


def test_many_undone_steps(healthy):
    rows = history(0.86, 0.86, 0.86, skipped=2)
    said = found(healthy, rows=rows, faults=[Fault(code="out_of_memory", stage="step", message="")])
    assert re.search("6 of 30 steps.*smaller batch", said["many_skipped"])


def test_the_manual_lists_every_finding():
    source = (REPOSITORY / "tfrobust/segmentation/reports/findings.py").read_text()
    manual = (REPOSITORY / "docs/guides/results.md").read_text().partition("## Scores")[0]
    codes = [*re.findall(r'Finding\(\s*"(\w+)"', source), "try_multilabel", "try_objects"]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"(?m)^\| (`.+?) \|", manual)))
    assert sorted(listed) == sorted(codes)
