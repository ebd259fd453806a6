"""Two real worker processes, under the supervisor."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.conftest import REPOSITORY
from tests.core.guards.files import write_pairs
from tests.core.training import builders
from tests.isolation import on_loopback
from tfrobust import FaultLog

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    write_pairs(folder)
    supervise = [sys.executable, "-m", "tfrobust", "supervise", "--workers=2", "--hang-timeout=8"]
    script = [sys.executable, "-m", "tests.core.training.cluster_script", folder]
    done = subprocess.run(
        on_loopback(*supervise, "--", *script), cwd=REPOSITORY, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return folder, [json.loads((folder / f"worker-{n}.json").read_text()) for n in (0, 1)]


def test_the_workers_end_equal_after_every_fault(cluster):
    _, (chief, other) = cluster
    assert len(chief) == 7
    assert chief == other


def test_a_killed_and_a_frozen_worker_change_nothing(cluster):
    folder, (chief, _) = cluster
    assert (folder / "SIGKILL").exists() and (folder / "SIGSTOP").exists()
    assert chief["killed"] == chief["undisturbed"]


def test_a_file_that_every_worker_names_is_written_by_the_chief_alone(cluster):
    folder, _ = cluster
    tables = [(folder / f"{name}.csv").read_text() for name in ("all", 0, 1)]
    assert len(set(tables)) == 1 and tables[0].count("\n") == 3
    assert (folder / "best.keras").exists()


def test_shared_data_gives_the_result_of_one_device(cluster):
    _, (chief, _) = cluster
    model = builders.make_model(noisy=False)
    options = {"batch_size": 4, "shuffle": False, "verbose": 0}
    expected = model.fit(
        *builders.arrays(21), validation_data=builders.arrays(7), **options
    ).history
    for ours, theirs in zip(chief["shared"]["weights"], model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    for name, values in expected.items():
        assert chief["shared"]["history"][name] == pytest.approx(values, abs=1e-5)
    scores = {name: expected[f"val_{name}"][0] for name in ("loss", "accuracy")}
    assert chief["evaluation"] == pytest.approx({**scores, "seen": 7, "samples": 7}, abs=1e-5)


def test_every_fault_reaches_the_chiefs_log_and_no_good_sample_is_lost(cluster):
    folder, (chief, _) = cluster
    (lost,) = FaultLog(folder / "bad file.jsonl")
    assert (lost.worker, lost.path) == (1, str(folder / "05.png.lost.png"))
    assert chief["bad file"]["counts"][0]["samples"] == 11

    faults = [(f.worker, f.stage, f.code, f.step) for f in FaultLog(folder / "own data.jsonl")]
    assert faults == [
        (1, stage, code, step)
        for stage in ("step", "validation")
        for code, step in (("step_error", 0), ("non_finite", 2))
    ]
    counts = chief["own data"]["counts"][0]
    assert (counts["steps"], counts["samples"], counts["validation_samples"]) == (7, 42, 42)


def test_bad_rows_are_isolated_once_whichever_worker_is_given_them(cluster):
    folder, (chief, _) = cluster
    found = sorted((f.item, f.code, f.epoch) for f in FaultLog(folder / "poisoned.jsonl"))
    assert found == [(3, "non_finite", 0), (8, "step_error", 0), (17, "step_error", 0)]
    counts = [(c["samples"], c["dropped_samples"]) for c in chief["poisoned"]["counts"]]
    assert counts == [(21, 3)] * 3
