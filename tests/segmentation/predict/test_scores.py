import json

import numpy as np
import pytest

from tfrobust import UsageError
from tfrobust.serving import ConfusionMatrix


def test_scores_by_hand():
    matrix = ConfusionMatrix(["a", "b", "only predicted", "absent"], ignore_index=255)
    assert matrix.add(np.uint8([[0, 0, 255]]), np.uint8([[0, 0, 3]])) == 1
    matrix.add(np.uint8([[0, 1, 1]]), np.uint8([[1, 1, 2]]))
    metrics = json.loads(json.dumps(matrix.to_metrics(dropped=3), allow_nan=False))
    assert metrics == {
        "version": 1,
        "mean_iou": pytest.approx((2 / 3 + 1 / 3 + 0) / 3),
        "pixel_accuracy": 3 / 5,
        "samples": 2,
        "dropped": 3,
        "confusion_matrix": [[2, 1, 0, 0], [0, 1, 1, 0], [0] * 4, [0] * 4],
        "classes": [
            {"name": "a", "iou": 2 / 3, "precision": 1, "recall": 2 / 3, "f1": 0.8},
            {"name": "b", "iou": 1 / 3, "precision": 0.5, "recall": 0.5, "f1": 0.5},
            {"name": "only predicted", "iou": 0, "precision": 0, "recall": 0, "f1": 0},
            {"name": "absent", "iou": None, "precision": None, "recall": None, "f1": None},
        ],
    }


def test_many_classes_do_not_overflow_a_byte():
    matrix = ConfusionMatrix([str(number) for number in range(200)])
    matrix.add(np.uint8([[199]]), np.uint8([[198]]))
    assert matrix.counts[199, 198] == 1


def test_nothing_counted_has_no_score():
    metrics = ConfusionMatrix("ab").to_metrics()
    assert metrics["mean_iou"] is metrics["pixel_accuracy"] is None


@pytest.mark.parametrize(("mask", "message"), [([[7]], "label 7"), ([[0, 0]], "shape")])
def test_a_sample_that_does_not_fit_is_refused_whole(mask, message):
    matrix = ConfusionMatrix("ab")
    with pytest.raises(UsageError, match=message):
        matrix.add(np.array(mask), np.array([[0]]))
    assert not matrix.counts.any() and not matrix.samples
