import numpy as np
import pytest

from tests.segmentation.data.builders import audit, codes, photo, read, save
from tests.segmentation.datasets import discs, ring, write_cells, write_geojson
from tfrobust.segmentation.data import LabelScheme
from tfrobust.segmentation.tasks import Labels, objects, task_of

pytestmark = pytest.mark.usefixtures("in_process")

TASK = task_of(LabelScheme(names=("background", "a", "b"), labels=(0, 1, 2), task="objects"))
ROW = discs([(12, 10), (12, 23), (12, 36), (30, 30)], 7.5, (44, 48))


def labels_of(numbers, classes=(0, 1, 1, 1, 1, 1)):
    return Labels(np.array(classes, np.uint8)[numbers], numbers.astype(np.int32))


def learned(truth):
    """Returns the result of a network that gives its target exactly."""
    return TASK.result(TASK.decide(9 * np.eye(4, dtype="f")[TASK.target(truth)]))


def scores(truth, result):
    scorer = TASK.scorer(255)
    scorer.score(truth, result)
    return scorer.to_metrics()["objects"]


@pytest.mark.parametrize("tile", [2048, 20])
def test_objects_that_touch_come_back_apart_with_their_classes(tile, monkeypatch):
    monkeypatch.setattr(objects, "_TILE", tile)
    truth = labels_of(ROW, (0, 1, 2, 1, 2))
    result = learned(truth)
    assert (result.detail.max(), scores(truth, result)["f1"]) == (4, 1)
    assert (result.classes != truth.classes).mean() < 0.005


def test_an_object_that_is_all_border_is_still_found():
    numbers = np.zeros((12, 12), np.uint8)
    numbers[4:7, 2:9] = 1
    np.testing.assert_array_equal(learned(labels_of(numbers)).detail, numbers)


def test_each_kind_of_mistake_is_counted():
    predicted = np.array([0, 1, 1, 0, 2])[ROW]
    predicted[30:, :][ROW[30:] == 4] = 3
    predicted[predicted == 2] = np.where(np.nonzero(predicted == 2)[1] < 30, 2, 5)
    predicted[40:, :4] = 4
    found = scores(labels_of(ROW), labels_of(predicted))
    assert [found[kind] for kind in ("merges", "splits", "missed", "extra")] == [1, 1, 1, 1]
    assert found["count_error"] == 0.25


def test_f1_is_the_mean_over_the_thresholds():
    truth, result = np.zeros((2, 10, 10), np.uint8)
    truth[:], result[:7] = 1, 1
    assert scores(labels_of(truth), labels_of(result))["f1"] == pytest.approx(5 / 9)
    assert scores(labels_of(truth), labels_of(2 * truth, (0, 1, 2)))["f1"] == 0


def test_small_objects_are_dropped_and_the_rest_numbered_from_one():
    numbers = ROW.copy()
    numbers[numbers == 1] = 0
    numbers[0, :3] = 1
    assert np.unique(TASK.drop_small(labels_of(numbers), 10).detail).tolist() == [0, 1, 2, 3]


def count_in(report, position=0):
    return len(np.unique(task_of(report.scheme).truth(read(report, position)).detail)) - 1


def test_numbered_masks_choose_the_task_and_binary_overrides_it(tmp_path):
    report = audit(write_cells(tmp_path))
    assert (report.scheme.task, count_in(report, 7)) == ("objects", 9)
    assert audit(tmp_path, binary=True).scheme.task == "semantic"


@pytest.mark.parametrize("kind", ["values", "files", "shapes"])
def test_every_way_of_telling_objects_apart_is_read(tmp_path, kind):
    for n in range(4):
        save(tmp_path / f"images/s{n}.png", photo(size=ROW.shape))
        if kind == "values":
            save(tmp_path / f"masks/s{n}.png", np.uint8([0, 1, 2, 1, 1])[ROW])
        for k in range(4) if kind == "files" else ():
            save(tmp_path / f"masks/s{n}_{k + 1}.png", np.uint8(255) * (k + 1 == ROW))
        if kind == "shapes":
            boxes = [([ring(9 * k, 2, 9 * k + 9, 12, on_map=False)], {}) for k in range(4)]
            write_geojson(tmp_path / f"masks/s{n}.geojson", boxes, crs=None)
    report = audit(tmp_path, task="objects")
    assert (count_in(report), len(report.classes), codes(report)) == (4, 2, {})
