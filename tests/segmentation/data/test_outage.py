import threading

import pytest

from tests.segmentation.data.builders import make_set
from tfrobust.faults import TooManyFaults
from tfrobust.segmentation.data import ReadLimits, discover, survey_dataset

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def root(tmp_path):
    (make_set(tmp_path / "set", 8) / "masks/07.png").write_bytes(b"")
    return tmp_path / "set"


def away_after(count, root, seconds):
    """Returns a progress function under which the folder is gone for a while, once."""
    away, gone = root.with_name("away"), []

    def progress(done, _total):
        if done == count and not gone:
            gone.append(root.rename(away))
            if seconds:
                threading.Timer(seconds, away.rename, [root]).start()

    return progress


@pytest.mark.parametrize("count", [3, 8], ids=["among the pairs", "before the statistics"])
def test_the_survey_waits_and_blames_no_file(root, count):
    dataset_files = discover(root)
    expected = survey_dataset(dataset_files)
    survey = survey_dataset(dataset_files, progress=away_after(count, root, 0.5))
    assert sorted(fault.code for fault in survey.faults) == ["empty", "outage"]
    assert (survey.pairs, survey.mean, survey.rejected) == (
        expected.pairs,
        expected.mean,
        expected.rejected,
    )


def test_an_outage_that_lasts_stops_the_survey(root):
    with pytest.raises(TooManyFaults, match="No file is to blame"):
        survey_dataset(
            discover(root),
            limits=ReadLimits(outage_seconds=0.1),
            progress=away_after(3, root, None),
        )


def test_a_file_that_is_deleted_is_named(root):
    dataset_files = discover(root)
    survey = survey_dataset(
        dataset_files, progress=lambda *_: (root / "masks/05.png").unlink(missing_ok=True)
    )
    assert sorted(fault.code for fault in survey.faults) == ["empty", "unreadable"]
