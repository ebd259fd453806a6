import os

import pytest

from tfrobust.core.supervisor import supervise
from tfrobust.core.supervisor.cluster import gpu_variables


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """A stand-in for `nvidia-smi`, which reports two GPUs."""
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-aa; echo GPU-bb\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")


def test_each_worker_gets_its_own_gpu_at_every_start(script, driver):
    command = script("""
        note(f"gpus{index}", os.environ["CUDA_VISIBLE_DEVICES"])
        while len(notes("gpus0")) < start or len(notes("gpus1")) < start:
            time.sleep(0.01)
        os._exit(9 if start == 1 else 0)
    """)
    assert supervise(command, workers=2) == 0
    assert (script.notes("gpus0"), script.notes("gpus1")) == (["GPU-aa"] * 2, ["GPU-bb"] * 2)


@pytest.mark.parametrize(
    ("visible", "workers", "shares"),
    [
        ("3, 5", 2, ["3", "5"]),
        ("0,1,2,3,4", 2, ["0,1", "2,3"]),
        ("MIG-a,MIG-b,-1,2,3", 2, ["MIG-a", "MIG-b"]),
        ("0,1", 1, [None]),
        ("", 2, [None, None]),
        ("-1", 2, [None, None]),
    ],
)
def test_only_the_visible_gpus_are_divided(driver, monkeypatch, visible, workers, shares):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [each.get("CUDA_VISIBLE_DEVICES") for each in gpu_variables(workers)] == shares


def test_too_few_gpus_are_shared_and_that_is_said(driver, capsys):
    variables = gpu_variables(3)
    assert [each["CUDA_VISIBLE_DEVICES"] for each in variables] == ["GPU-aa", "GPU-bb", "GPU-aa"]
    assert all(each["TF_FORCE_GPU_ALLOW_GROWTH"] == "true" for each in variables)
    assert "3 workers share 2 GPUs" in capsys.readouterr().err
