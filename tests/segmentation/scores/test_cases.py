import numpy as np
import pytest
from scipy import ndimage

from tfrobust.segmentation.scores.cases import CaseScore, score_class, summary_of


def blob(seed, shape):
    return ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 3) > 0.02


@pytest.mark.parametrize("spacing", [(1.0, 1.0, 1.0), (3.0, 0.7, 0.9), (0.5, 2.0)])
@pytest.mark.parametrize("seed", range(3))
def test_the_scores_are_those_of_surface_distance(spacing, seed):
    peer = pytest.importorskip("surface_distance")
    first, second = (blob(2 * seed + n, (24, 40, 32)[-len(spacing) :]) for n in (0, 1))
    distances = peer.compute_surface_distances(first, second, spacing)
    dice, hd95, *_ = score_class(first, second, spacing)
    assert dice == pytest.approx(peer.compute_dice_coefficient(first, second))
    assert hd95 == pytest.approx(peer.compute_robust_hausdorff(distances, 95), rel=0.02)


def test_a_shift_is_measured_in_millimetres():
    box = np.zeros((12, 12, 12), bool)
    box[2:6, 2:10, 2:10] = True
    assert score_class(box, np.roll(box, 2, axis=0), (2.5, 1, 1))[:2] == (0.5, 5)


def test_an_absent_class_is_left_out_unless_it_is_on_one_side():
    empty, full = np.zeros((3, 4), bool), np.ones((3, 4), bool)
    pairs = (empty, empty), (empty, full), (full, full)
    scores = [score_class(*pair, (1, 1))[:2] for pair in pairs]
    assert scores == [(None, None), (0, 5), (1, 0)]
    rows = [CaseScore(str(n), "a", *each, "mm", 0, 0, "val") for n, each in enumerate(scores)]
    summary = summary_of(rows)
    assert (summary["count"], summary["mean_dice"], summary["mean_hd95"]) == (3, 0.5, 2.5)
