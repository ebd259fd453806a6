import csv
import re

import numpy as np
import pytest

from tests.segmentation.reports.builders import NAMES, run_of, scene
from tfrobust import Fault
from tfrobust.segmentation.reports import plots
from tfrobust.segmentation.reports.findings import findings_of
from tfrobust.segmentation.reports.run_page import run_page
from tfrobust.segmentation.reports.wrong_masks import SUSPECT, Disputes, Norms
from tfrobust.segmentation.scores.samples import samples_table

FAULTS = {
    3: lambda mask: scene(999),
    8: lambda mask: mask[:, ::-1],
    40: lambda mask: np.roll(mask, 7, 1),
    141: lambda mask: np.array([0, 2, 1], np.uint8)[mask],
    150: lambda mask: np.where(mask == 2, 0, mask),
}


def test_each_kind_of_wrong_mask_comes_first_with_its_region():
    def spoil(number, split, parts):
        parts["mask"] = FAULTS.get(number, np.asarray)(parts["mask"])

    review = run_of(spoil, splits=["train"] * 150 + ["val"] * 10).review
    flagged = {row.name: row for row in review.rows[:5]}
    assert review.rows[3].suspicion > SUSPECT > review.rows[5].suspicion
    assert {int(re.search(r"\d+", name)[0]) for name in flagged} == FAULTS.keys()
    assert [row.name for row, _ in review.suspects[:5]] == list(flagged)
    assert flagged["/val/150.png"].dispute_in_words(NAMES) == "labelled Road, looks like Sign"
    [region] = [example.region for row, example in review.suspects if row.name == "/val/150.png"]
    np.testing.assert_array_equal(region, np.roll(scene(150) == 2, 1, 0))


def test_a_small_region_that_is_ruled_out_comes_before_a_large_one_that_is_in_doubt():
    def evidence(side, margin, elsewhere=8.0):
        logits = np.zeros((64, 64, 3), np.float32)
        logits[..., 0] = elsewhere
        logits[:side, :side] = 0, margin, 0
        disputes = Disputes(np.zeros((64, 64), np.uint8), 3)
        disputes.add(slice(0, 64), slice(0, 64), logits)
        return disputes.evidence()

    ruled_out, in_doubt, hard = evidence(8, 9), evidence(30, 2), evidence(8, 9, elsewhere=0.5)
    norms = Norms([ruled_out, in_doubt, hard, *[evidence(4, 2)] * 40], ["val"] * 43, 3)
    first, *others = (norms.judge(each, "val").suspicion for each in (ruled_out, in_doubt, hard))
    assert first > SUSPECT > max(others)


@pytest.mark.parametrize("wrong", [None, 5, 45])
@pytest.mark.parametrize("easy", ["learned by heart", "empty"])
def test_sound_masks_are_not_suspect_beside_easy_ones(easy, wrong):
    def change(number, split, parts):
        mask, is_easy = scene(number).clip(0, 1), number >= 12
        if is_easy and easy == "empty" and number != wrong:
            mask[:] = 0
        parts["seen"], parts["margin"] = np.roll(mask, 0 if is_easy else 1, 0), 9
        parts["mask"] = scene(999).clip(0, 1) if number == wrong else mask

    splits = ["val"] * 12 + ["val" if easy == "empty" else "train"] * 60
    rows = run_of(change, splits=splits).review.rows
    suspects = [int(re.search(r"\d+", row.name)[0]) for row in rows if row.suspicion >= SUSPECT]
    assert suspects == ([] if wrong is None else [wrong])


def test_ignored_pixels_are_not_disputed():
    def unlabelled(number, split, parts):
        parts["mask"][parts["mask"] > 0] = 255 if number == 4 else parts["mask"][parts["mask"] > 0]

    assert run_of(unlabelled).review.rows[0].suspicion < SUSPECT


def test_the_blocks_of_a_large_image_give_what_the_whole_would():
    mask, logits = (
        scene(0).repeat(11, 0).repeat(7, 1),
        np.random.default_rng(0).random((704, 448, 3)),
    )
    whole, parts = Disputes(mask, 3), Disputes(mask, 3)
    whole.add(slice(0, 704), slice(0, 448), logits)
    for rows in slice(0, 1), slice(1, 334), slice(334, 704):
        for columns in slice(0, 101), slice(101, 448):
            parts.add(rows, columns, logits[rows, columns])
    assert whole.region(0, 1).any()
    np.testing.assert_array_equal(whole.region(0, 1), parts.region(0, 1))


def test_a_stray_pixel_does_not_make_a_prediction_the_worst():
    def change(number, split, parts):
        mask = parts["mask"] = (parts["mask"] == 1).astype(np.uint8)
        parts["seen"] = np.roll(mask, 2 * (number == 1), 0)
        parts["seen"][0, 0] = 2 if number == 0 else parts["seen"][0, 0]

    review = run_of(change, splits=["val"] * 4).review
    assert min(review.rows, key=lambda row: row.mean_iou).name == "/val/0.png"
    assert review.worst[0][0].name == "/val/1.png"
    example = review.worst[0][1]
    errors = example.overlays([(0, 0, 0)] * 3)["Errors"]
    np.testing.assert_array_equal(np.ptp(errors, axis=-1) > 0, example.mask != example.predicted)


def test_names_stay_text_in_the_table_and_the_page():
    names = ("=cmd()", '<script>"a,b"\x1b', "-$1$")
    facts = run_of(lambda number, split, parts: parts["mask"].fill(0), names=names)
    rows = list(csv.DictReader(samples_table(facts.review.rows, names).decode().splitlines()))
    assert {row["labelled"] for row in rows} == {"'=cmd()"}
    assert (
        '<script>"a,b"\\x1b'
        in {row["predicted"] for row in rows}
        <= {'<script>"a,b"\\x1b', "'-$1$"}
    )
    page = run_page(facts, findings_of(facts))
    assert "&lt;script&gt;" in page and "<script" not in page and "\x1b" not in page


def test_the_loss_is_drawn_by_step_with_faults_and_restarts(monkeypatch):
    drawn = {}

    def keep(title, curves, marks, steps):
        drawn[title] = curves, marks
        return plots.NotebookFigure((1, 1))

    monkeypatch.setattr(plots, "curves_figure", keep)
    faults = [
        Fault(code="non_finite", stage="step", message="", epoch=1, step=3),
        Fault(code="diverged", severity="warning", stage="step", message="", epoch=2, step=0),
    ]
    run_page(run_of(faults=faults, resumes=[25]), [])
    curves, marks = drawn["Loss"]
    assert curves["training"][0] == pytest.approx(range(1, 61))
    assert marks == {"fault": [14], "restart": [25], "rewind": [21]}
    assert list(drawn["Mean IoU"][0]) == ["training", "validation"]
