import sys
import textwrap

import pytest

from tfrobust.core.supervisor import restart_loop

PRELUDE = """
import json, os, signal, subprocess, sys, threading, time
os.chdir(os.path.dirname(__file__))
import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
config = json.loads(os.environ.get("TF_CONFIG", "{}"))
index = config.get("task", {}).get("index", 0)
def note(name, text):
    with open(name, "a") as file:
        file.write(f"{text}\\n")
def notes(name):
    return open(name).read().splitlines() if os.path.exists(name) else []
def die(number):
    os.kill(os.getpid(), number)
note(f"starts{index}", os.getpid())
start = len(notes(f"starts{index}"))
"""


class Script:
    """Writes a child, in which `start` counts its starts from 1 and `note` leaves lines for us."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, body):
        body = textwrap.dedent(body)
        names = "from tfrobust.faults import FaultError\nfrom tfrobust.core.liveness import watch\n"
        imports = names if "watch." in body else ""
        (self.folder / "child.py").write_text(PRELUDE + imports + body)
        return [sys.executable, str(self.folder / "child.py")]

    def notes(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    @property
    def starts(self):
        return len(self.notes("starts0"))


@pytest.fixture
def script(tmp_path, monkeypatch, request):
    monkeypatch.setattr(restart_loop, "_FIRST_DELAY", 0.001)
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    monkeypatch.delenv("TF_CONFIG", raising=False)
    return Script(tmp_path)
