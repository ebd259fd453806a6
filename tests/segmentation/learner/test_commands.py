import json
import runpy
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.conftest import REPOSITORY
from tests.segmentation.learner.runs import status_of
from tests.waiting import eventually
from tfrobust import load_model

COMMAND = [sys.executable, "-m", "tfrobust"]


def test_export_refuses_the_extension_of_another_format(trained, tmp_path, capsys):
    assert status_of("export", trained.out, "--out", tmp_path / "model.pb") == 2
    assert "cannot write .pb" in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_train_saves_on_sigterm_and_the_same_command_finishes(trained, tmp_path):
    config = trained.out / "config.toml"
    command = [*COMMAND, "train", "--config", config, "--out", tmp_path, "--epochs", "12"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
        eventually(lambda: (tmp_path / "history.csv").exists())
        first.terminate()
        assert "and saved" in first.communicate()[1]
    assert first.returncode == 128 + signal.SIGTERM

    second = subprocess.run(command, capture_output=True, text=True)
    assert second.returncode == 0, second.stderr
    assert "resuming" in second.stderr
    assert all(line.startswith("tfrobust: ") for line in second.stderr.splitlines())
    assert 0 < second.stdout.index("too small to trust") < second.stdout.index("Scores on the val")
    assert load_model(tmp_path).output.shape[-1] == 3


def test_train_refuses_mistakes_in_one_line(trained, tmp_path, capsys):
    for words, message in [
        ([tmp_path / "absent", "--out", tmp_path / "run"], "does not exist"),
        ([tmp_path, "--out", tmp_path / "run"], "no images"),
        ([trained.data], "--out"),
        ([trained.data, "--out", trained.data], "something other than a run"),
        ([trained.data, "--out", trained.out, "--exclude", trained.out / "samples.csv"], "a copy"),
        ([trained.data, "--out", trained.out], "filters was 4 and is 16"),
        ([trained.data, "--out", tmp_path / "run", "--epochs", 1, "--minutes", 1], "one of"),
    ]:
        assert status_of("train", *words) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    assert not list(tmp_path.iterdir())


def test_evaluate_repeats_the_runs_scores_and_names_the_split(trained, tmp_path, capsys):
    assert status_of("evaluate", trained.out, trained.data, "--json", tmp_path / "m.json") == 0
    assert "the val split" in capsys.readouterr().out
    metrics = json.loads((tmp_path / "m.json").read_text())
    assert metrics["confusion_matrix"] == trained.learner.metrics["confusion_matrix"]
    assert status_of("evaluate", trained.out, trained.data, "--split", "all") == 0
    assert "14 samples, 2 dropped" in capsys.readouterr().out
    assert status_of("evaluate", trained.out, trained.data, "--split", "test") == 2


def test_evaluate_finds_the_runs_own_data_and_repeats_its_samples(trained, tmp_path, capsys):
    assert status_of("evaluate", trained.out, "--samples", tmp_path / "all.csv") == 0
    assert "the val split" in capsys.readouterr().out
    assert (tmp_path / "all.csv").read_text() == (trained.out / "samples.csv").read_text()
    assert status_of("evaluate", REPOSITORY / "tests/released/version_1/run") == 2
    assert "/example/data, which is not there now" in capsys.readouterr().err


def test_predict_through_onnx_goes_past_a_bad_image_without_tensorflow(trained, tmp_path):
    script = (
        "import sys; sys.modules['tensorflow'] = None; from tfrobust.cli.main import main; main()"
    )
    words = ["predict", trained.out, trained.data / "images", "--out", tmp_path, "--runtime=onnx"]
    result = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)
    assert (result.returncode, "Wrote 15 masks" in result.stdout) == (1, True), result.stderr
    expected = trained.learner.predict(trained.data / "images/000.png")
    np.testing.assert_array_equal(Image.open(tmp_path / "000.png"), expected)


def test_export_writes_the_class_names(trained, tmp_path):
    assert status_of("export", trained.out, "--out", tmp_path / "m.onnx") == 0
    stored = {each.key: each.value for each in onnx.load(tmp_path / "m.onnx").metadata_props}
    assert json.loads(stored["class_names"]) == trained.learner.class_names


@pytest.mark.slow
def test_the_custom_model_script_runs(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(trained.data), f"--out={tmp_path}", "--epochs=1"])
    runpy.run_path(str(REPOSITORY / "pipelines/custom_model.py"), run_name="__main__")
    assert "Mean IoU" in capsys.readouterr().out
    assert load_model(tmp_path).name == "scaled_dilated"
