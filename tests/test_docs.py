"""The manual's examples run, and its links lead somewhere.

The examples of a page run in order, in one folder. A `python` block is whole, and a `py` block is
a part of the reader's script, whose `model` and `dataset` are supplied here. Commands run as they
are written, but that training is cut down to one epoch of a tiny model.
"""

import csv
import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import REPOSITORY
from tests.segmentation.datasets import write_buildings, write_chest, write_volumes
from tfrobust import LearnerConfig
from tfrobust.cli.main import main

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]
FIRST_COMMAND = "tfrobust train samples/nuclei --out runs/nuclei --minutes 2"
TINY = "filters = 2\ndepth = 1\ncrops_per_image = 1\nepochs = 1\n"
OWN_DATA = {"chest": write_chest, "buildings": write_buildings, "Task04_Hippocampus": write_volumes}
SETTING_UP = ("pip", "make", "export")
# These need a bucket, a TPU or the reader's own data, so only their options are checked.
ELSEWHERE = re.compile(r"s3://|DATA\b")


def examples_of(page):
    return re.findall(r"^```(python|py|sh|toml)\n(.*?)^```", page.read_text(), re.M | re.S)


class Terminal:
    """Runs commands in this process. A run that was already trained is copied."""

    def __init__(self, folder):
        self.tiny = folder / "tiny.toml"
        self.tiny.write_text(TINY)
        self.runs = {}

    def run(self, line):
        program, *words = shlex.split(line, comments=True) or ["true"]
        if program in SETTING_UP:
            return
        if program != "tfrobust":
            subprocess.run(line, shell=True, check=True)
        elif ELSEWHERE.search(line):
            assert self.status_of([*words, "--help"]) == 0, line
        elif words[0] == "supervise":
            Path("my_script.py").write_text("open('started', 'a').close()")
            words = [sys.executable if word == "python" else word for word in words]
            subprocess.run([sys.executable, "-m", "tfrobust", *words], check=True)
            Path("started").unlink()
        elif words[0] == "train":
            self.train(words)
        else:  # The sample has damaged files, which is status 1 for these two.
            reads_all = any(re.fullmatch("samples/nuclei(/images)?", word) for word in words)
            assert self.status_of(words) == (words[0] in ("audit", "predict") and reads_all), line

    def train(self, words):
        options = dict(zip(words[2::2], words[3::2], strict=True))
        out = Path(options.pop("--out")).absolute()
        kept = [f"{key}={value}" for key, value in options.items() if key != "--minutes"]
        earlier = self.runs.setdefault((words[1], *kept), out)
        if out.exists():
            return
        if earlier != out:
            shutil.copytree(earlier, out)
        else:
            kept = [word.replace("all/5", "all/2") for word in kept]
            kept += [] if "--dims" in options else ["--crop-size=32"]
            assert self.status_of([*words[:2], *kept, f"--out={out}", f"--config={self.tiny}"]) == 0

    def status_of(self, words):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ending:
            patch.setattr("tfrobust.core.liveness.watch.supervised", lambda: True)
            patch.setattr(signal, "signal", lambda *_: signal.SIG_DFL)
            main(words)
        return ending.value.code


@pytest.fixture(scope="module")
def terminal(tmp_path_factory):
    return Terminal(tmp_path_factory.mktemp("terminal"))


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """The first third of the sample, with some of its damaged files."""
    folder = tmp_path_factory.mktemp("manual") / "samples"
    rest = shutil.ignore_patterns("nuclei_1[6-9].png", "nuclei_[2-4]?.png")
    return shutil.copytree(REPOSITORY / "samples", folder, ignore=rest)


def readers_script():
    import keras
    import tensorflow as tf

    from tfrobust import fit_robust

    def build_and_compile():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    dataset = tf.data.Dataset.from_tensors(([[0.0], [1.0]], [0.0, 1.0]))
    names = {"keras": keras, "tf": tf, "fit_robust": fit_robust, "dataset": dataset}
    return names | {"build_and_compile": build_and_compile, "model": build_and_compile()}


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(examples_of, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, terminal, samples, tmp_path, monkeypatch):
    (tmp_path / "samples").symlink_to(samples)
    monkeypatch.chdir(tmp_path)
    for name, write in OWN_DATA.items():
        if f"train {name} " in page.read_text():
            write(tmp_path / name)
    if "runs/nuclei" in page.read_text():
        terminal.run(FIRST_COMMAND)
    names = {}
    for kind, text in examples_of(page):
        if kind == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                terminal.run(line)
        elif kind == "toml":
            Path("example.toml").write_text(text)
            assert LearnerConfig.from_toml("example.toml").model_fields_set
        else:
            exec(compile(text, page.name, "exec"), names if kind == "python" else readers_script())
    if page.name == "results.md":
        assert_the_listed_samples_were_left_out()
    if page.name == "train.md":
        assert {path.parent.name for path in Path("predicted").rglob("*.png")} == {"images"}
        assert Path("predicted/images/nuclei_01.overlay.png").exists()


def assert_the_listed_samples_were_left_out():
    def images(path):
        return {Path(row["image"]).name for row in csv.DictReader(path.read_text().splitlines())}

    listed, run = images(Path("leave-out.csv")), Path("runs/cleaned")
    faults = map(json.loads, (run / "faults.jsonl").read_text().splitlines())
    assert {Path(each["path"]).name for each in faults if each["code"] == "excluded"} == listed
    assert (len(listed), images(run / "samples.csv")) == (2, images(Path("all.csv")) - listed)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
