"""Real processes that are killed, and the weights that they end with."""

import runpy
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.conftest import REPOSITORY
from tests.core.training.test_resume import At, assert_identical, train
from tests.waiting import eventually
from tfrobust import FaultLog

pytestmark = pytest.mark.slow

SCRIPT = "tests.core.training.killed_script"


def run(*arguments, supervised=False):
    prefix = [sys.executable, "-m", "tfrobust", "supervise", "--"] * supervised
    command = [*prefix, sys.executable, "-m", SCRIPT, *map(str, arguments)]
    return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)


@pytest.fixture(scope="module")
def assert_undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["", str(folder), str(folder / "checkpoints")])
        runpy.run_module(SCRIPT)

    def check(other):
        expected, state = (np.load(each / "state.npz") for each in (folder, other))
        assert state.files == expected.files
        for name in expected:
            np.testing.assert_array_equal(state[name], expected[name])

    return check


def test_sigterm_sigkill_during_a_save_and_a_crashing_decoder(assert_undisturbed, tmp_path):
    arguments = tmp_path, tmp_path / "checkpoints"
    terminated = run(*arguments, "term")
    assert terminated.returncode == -signal.SIGTERM
    assert "interrupted after 2 steps, and saved" in terminated.stderr
    assert run(*arguments, "kill during a save").returncode == -signal.SIGKILL
    assert list((tmp_path / "checkpoints").glob(".partial*"))

    finished = run(*arguments, "crash", supervised=True)

    assert finished.returncode == 0, finished.stderr
    assert "epoch 1, after step 2" in finished.stderr
    crashes = [f.path for f in FaultLog(tmp_path / "faults.jsonl") if f.code == "decoder_crash"]
    assert crashes == [str(tmp_path / "07.png")]
    assert_undisturbed(tmp_path)


def test_a_killed_run_resumes_from_s3_on_a_new_machine(
    assert_undisturbed, s3, tmp_path, monkeypatch
):
    monkeypatch.setenv("TFROBUST_CACHE", str(tmp_path / "cache"))
    arguments = tmp_path, f"{s3.url}/checkpoints"
    assert run(*arguments, "term").returncode == -signal.SIGTERM
    assert run(*arguments, "kill during a save").returncode == -signal.SIGKILL
    shutil.rmtree(tmp_path / "cache")
    finished = run(*arguments)
    assert "epoch 1, after step 2" in finished.stderr
    assert_undisturbed(tmp_path)


def test_a_run_survives_an_outage_of_its_server(s3, tmp_path, monkeypatch, capsys):
    said = []

    def restore():
        eventually(lambda: said.append(capsys.readouterr().err) or "held back" in "".join(said))
        s3.start()

    monkeypatch.setenv("TFROBUST_CACHE", str(tmp_path / "first"))
    reference = train(f"{s3.url}/run", At(2, s3.stop), At(5, restore))
    monkeypatch.setenv("TFROBUST_CACHE", str(tmp_path / "second"))
    counter = At(0)
    assert_identical(train(f"{s3.url}/run", counter), reference)
    assert not counter.fired
