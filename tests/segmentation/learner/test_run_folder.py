import errno
import os
from pathlib import Path

import pytest

from tfrobust import LearnerConfig, UsageError
from tfrobust.core.storage import StorageError
from tfrobust.segmentation.learner import run_folder


@pytest.fixture
def started(tmp_path):
    config = LearnerConfig(data="a", out=tmp_path, epochs=5)
    with run_folder.opened(config):
        (tmp_path / "faults.jsonl").write_text("")
    return config


@pytest.fixture
def saved(started, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/1").touch()
    return started


@pytest.mark.parametrize("name", ["notes.txt", "config.toml", "model.keras"])
def test_a_folder_that_holds_something_else_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("mine")
    config = LearnerConfig(out=tmp_path)
    with pytest.raises(UsageError, match=name), run_folder.opened(config):
        pass
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"batch_size": 2}, "batch_size was 8 and is 2"),
        ({"epochs": 4}, "epochs was 5 and is 4"),
        ({"minutes": 9}, "minutes was not set and is 9"),
        ({"data": "b"}, 'data was "a" and is "b"'),
    ],
)
def test_a_changed_configuration_is_refused_with_the_difference(
    saved, tmp_path, changes, difference
):
    with pytest.raises(UsageError, match=difference):
        run_folder.check(tmp_path, saved.replace(**changes))


def test_a_longer_run_and_a_higher_limit_are_accepted(saved, tmp_path):
    with run_folder.opened(saved.replace(epochs=6, max_fault_fraction=0.5)):
        assert LearnerConfig.from_toml(tmp_path / "config.toml").epochs == 6
        assert (tmp_path / "faults.jsonl").exists()


def test_a_start_that_saved_nothing_may_be_corrected(started, tmp_path):
    with run_folder.opened(started.replace(ignore_label=99)):
        assert not (tmp_path / "faults.jsonl").exists()


def test_two_runs_cannot_share_a_folder(started):
    second = run_folder.opened(started)
    with run_folder.opened(started), pytest.raises(StorageError, match="in use"), second:
        pass


@pytest.mark.parametrize("call", ["listdir", "read_bytes"])
def test_a_run_that_cannot_be_read_for_a_while_is_not_cleared(saved, tmp_path, monkeypatch, call):
    def flaky(path):
        if Path(path).name in ("checkpoints", "data.json") and failures:
            raise OSError(failures.pop(), "Permission denied")
        return real(path)

    (tmp_path / "data.json").write_text("the survey")
    owner = os if call == "listdir" else Path
    real, failures = getattr(owner, call), [errno.EACCES] * 3
    monkeypatch.setattr(owner, call, flaky)
    with run_folder.opened(saved) as folder:
        assert folder.data == b"the survey" and not failures
