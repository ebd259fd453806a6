import pytest

from tfrobust import Fault, FaultLog
from tfrobust.core.storage.excluded import read_excluded
from tfrobust.faults import SampleId
from tfrobust.faults.exclusion import Exclusion


@pytest.mark.parametrize("scheme", ["", "file://"])
@pytest.mark.parametrize("name", ["run", "lr0.01"])
def test_a_run_folder_stands_for_its_log(tmp_path, monkeypatch, scheme, name):
    monkeypatch.setenv("TFROBUST_CACHE", str(tmp_path / "cache"))
    fault = Fault(code="corrupt", stage="decode", path="a.png", message="bad")
    FaultLog(tmp_path / name / "faults.jsonl", echo=False).record(fault)
    assert [each.path for each in read_excluded(f"{scheme}{tmp_path}/{name}").errors] == ["a.png"]


def test_a_relative_path_means_the_folder_that_each_run_is_in(tmp_path, monkeypatch):
    for name in "first", "second":
        (folder := tmp_path / name).mkdir()
        monkeypatch.chdir(folder)
        assert Exclusion(places=[(str(folder / "a.png"), None)]).covers(SampleId("a.png"))
