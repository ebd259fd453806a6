import os
import subprocess
import sys

import pytest

from tfrobust.cli import main as entry
from tfrobust.core import supervisor
from tfrobust.core.liveness import watch
from tfrobust.core.storage import StorageError
from tfrobust.faults import TooManyFaults, UsageError

STARTUP_LINES = """\
WARNING: All log messages before absl::InitializeLog() is called are written to STDERR
I0000 00:00:1798190246.354562    7922 port.cc:153] oneDNN custom operations are on.
To enable the following instructions: AVX2 FMA, in other operations, rebuild TensorFlow.
E0000 00:00:1798190002.090205    7781 cuda_platform.cc:57] failed call to cuInit: INTERNAL
=== Source Location Trace: ===\x20
external/xla/xla/stream_executor/cuda/cuda_status.cc:50

2024-07-11 10:00:00.123456: E external/local_xla/cuda_fft.cc:485] Unable to register cuFFT
"""


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.setattr(entry, "quiet_tensorflow", lambda: None)
    monkeypatch.setenv(entry.VERBOSE_VARIABLE, "")

    def run(*words):
        with pytest.raises(SystemExit) as stop:
            entry.main(words)
        return stop.value.code, capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("trian", "Did you mean train?"),
        ("eval", "Did you mean evaluate?"),
        ("zzz", "Choose from audit, train"),
        ("supervise --max-restart 2 -- true", "Did you mean --max-restarts?"),
        ("supervise --verbos -- true", "Did you mean --verbose?"),
        ("supervise python a.py --epochs 3", "Put -- before"),
        ("supervise --workers two -- true", "tfrobust supervise --help"),
        ("supervise --workers 0 -- true", "Give 1 or more"),
        ("supervise --hang-timeout nan -- true", "above 0"),
        ("supervise", "No command"),
        ("supervise -- absent.py", "Put `python` before it"),
    ],
)
def test_mistake_is_one_line_with_a_remedy(run, words, remedy):
    status, message = run(*words.split())
    assert (status, message.count("\n")) == (2, 1)
    assert remedy in message


@pytest.mark.parametrize(
    ("kind", "status"), [(UsageError, 2), (StorageError, 2), (TooManyFaults, 1)]
)
def test_expected_errors_are_final_and_show_a_traceback_on_request(run, monkeypatch, kind, status):
    def fail(*_, **__):
        raise kind("no \x1b[31m")

    finals = []
    monkeypatch.setattr(watch, "final", finals.append)
    monkeypatch.setattr(supervisor, "supervise", fail)
    code, message = run("supervise", "--", "true", "--verbose")
    assert (code, len(finals)) == (status, 1)
    assert message.endswith("no \\x1b[31m\n") and "Traceback" not in message
    assert "Traceback" in run("supervise", "--verbose", "--", "true")[1]


@pytest.mark.parametrize("fails", [False, True])
def test_startup_lines_are_dropped_unless_the_import_fails(tmp_path, fails):
    (tmp_path / "tensorflow").mkdir()
    noise = f"import os; os.write(2, {(STARTUP_LINES + 'real news' + chr(10)).encode()!r})\n"
    (tmp_path / "tensorflow" / "__init__.py").write_text(noise + "raise ImportError" * fails)
    script = "import os, tfrobust.cli.quiet as quiet; quiet.quiet_tensorflow()\n"
    script += "import tensorflow; os.write(2, b'after')"
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert done.stderr.startswith(STARTUP_LINES) if fails else done.stderr == "real news\nafter"
