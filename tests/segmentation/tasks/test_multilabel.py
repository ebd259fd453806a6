import numpy as np
import pytest
import tifffile

from tests.segmentation.data.builders import audit, codes, photo, read, save
from tests.segmentation.datasets import write_chest
from tfrobust import UsageError, audit_dataset
from tfrobust.segmentation.data import LabelScheme
from tfrobust.segmentation.tasks import task_of

pytestmark = pytest.mark.usefixtures("in_process")


def planes(report):
    task = task_of(report.scheme)
    return task.as_array(task.truth(read(report)))


def test_a_class_keeps_the_pixels_that_another_lies_over(tmp_path):
    assert "class_overlap" in codes(audit(write_chest(tmp_path)))
    report = audit_dataset(tmp_path, task="multilabel")
    assert (task_of(report.scheme).outputs, codes(report)) == (("clavicle", "lung"), {})
    assert planes(report).sum(axis=(0, 1)).tolist() == [6 * 28, 22 * 14]
    assert [each.pixels for each in report.classes[-2:]] == [10 * 6 * 28, 10 * 22 * 14]


def test_a_band_for_each_class_may_overlap(tmp_path):
    bands = np.zeros((2, 32, 48), np.uint8)
    bands[0, :20], bands[1, 10:25] = 255, 255
    (tmp_path / "masks").mkdir()
    for n in range(4):
        save(tmp_path / f"images/{n}.png", photo())
        tifffile.imwrite(tmp_path / f"masks/{n}.tif", bands, imagej=True, metadata={"axes": "CYX"})
    found = planes(audit_dataset(tmp_path, task="multilabel"))
    np.testing.assert_array_equal(found, np.moveaxis(bands, 0, -1) > 0)


def task_with(count):
    labels = tuple(range(count + 1))
    return task_of(LabelScheme(names=tuple(map(str, labels)), labels=labels, task="multilabel"))


@pytest.mark.parametrize("count", [1, 7, 8, 30])
def test_each_class_is_decided_and_scored_alone(count):
    task, logits = task_with(count), np.random.default_rng(0).normal(size=(9, 9, count))
    truth, result = (task.result(task.decide(logits - bar)) for bar in (0, 0.5))
    np.testing.assert_array_equal(task.as_array(truth), logits > 0)
    scorer = task.scorer(task.scheme.ignore_index)
    scorer.score(truth, result)
    expected = (logits > 0.5).sum(axis=(0, 1)) / (logits > 0).sum(axis=(0, 1))
    assert scorer.to_metrics()["mean_iou"] == pytest.approx(expected.mean())


def test_too_many_classes_are_refused():
    with pytest.raises(UsageError, match="up to 30 classes"):
        task_with(31)
