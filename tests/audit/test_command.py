import dataclasses
import json
import os
import re
import shutil
from pathlib import Path

import fsspec
import pytest

from tests.segmentation.data.builders import disc, make_set, save, stripes
from tfrobust.audit import audit_dataset
from tfrobust.cli.main import main
from tfrobust.core.storage import local_copy
from tfrobust.faults import Fault
from tfrobust.faults.remedies import REMEDIES
from tfrobust.segmentation.data import discover, exclusions_of

REPOSITORY = Path(__file__).parents[2]
SAMPLE = REPOSITORY / "samples/nuclei"


@pytest.fixture
def run(capsys):
    def audit(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["audit", *map(str, arguments)])
        return stop.value.code, *capsys.readouterr()

    return audit


def test_the_sample_has_the_errors_that_its_readme_lists(run, tmp_path):
    status, out, err = run(SAMPLE, "--json", tmp_path / "new/a.json", "--jobs", 2)
    listed = re.findall(r"\| `(.+?)` \|.+\| `(.+?)` \|", (SAMPLE / "README.md").read_text())
    stored = json.loads((tmp_path / "new/a.json").read_text())
    assert (status, err, len(listed)) == (1, "", 6)
    assert {(os.path.relpath(f["path"], SAMPLE), f["code"]) for f in stored["findings"]} == {
        *listed
    }
    assert all(path in out and code in out for path, code in listed)
    assert [stored[key] for key in ("version", "pairs", "usable", "ignore_label")] == [
        1,
        48,
        42,
        None,
    ]
    assert [each["source"] for each in stored["classes"]] == [0, 255]
    assert sum(each["pixels"] for each in stored["classes"]) == 42 * 256 * 256


def test_warnings_alone_give_status_0(run, tmp_path):
    make_set(tmp_path, [stripes(0), stripes(0, 3, 7)])
    status, out, _ = run("--images", tmp_path / "images", "--masks", tmp_path / "masks", "--binary")
    assert status == 0
    assert "empty_mask" in out and "2 classes" in out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "No data"),
        (["absent"], "does not exist"),
        ([SAMPLE, "--jobs", 0], "--jobs"),
        ([SAMPLE, "--max-pixels", 0], "--max-pixels"),
        ([SAMPLE, "--classes", "absent"], "class list"),
        ([SAMPLE, "--json", SAMPLE], "is a folder"),
    ],
)
def test_a_mistake_gives_status_2_and_one_line(run, arguments, cause):
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_names_stay_text_in_the_terminal_and_the_page(run, tmp_path):
    name = "<script>alert(1)<b>[red]\x1b[2J{{7}}" + os.fsdecode(b"\xff")
    root = make_set(tmp_path / "<i>data", [disc(), disc(), disc(), disc(size=(9, 9))])
    shutil.copy(root / "images/00.png", root / f"images/{name}.png")
    save(root / "class_names.txt", b'<u>back\n"><svg onload=x>')
    _, out, _ = run(root, "--html", tmp_path / "a.html", "--json", tmp_path / "a.json")
    page = (tmp_path / "a.html").read_text("utf-8")
    assert "[red]\\x1b[2J" in out and "\x1b" not in out
    assert "&lt;script&gt;alert(1)" in page
    assert not re.search(r"<(script|b|i|u)>|<svg onload", page)
    findings = json.loads((tmp_path / "a.json").read_text())["findings"]
    assert all(os.path.exists(each["path"]) for each in findings)
    links = re.findall(r'(?:src|href)="(.{0,10})', page)
    assert all(link.startswith(("data:image", "#")) for link in links)
    assert page[page.index('id="size_mismatch"') :].count("<img") == 2


def test_ten_thousand_findings_fit_on_one_screen(tmp_path):
    report = audit_dataset(make_set(tmp_path, [stripes(*range(48))] * 2))
    names = list(REMEDIES)[:8]
    findings = [
        Fault(code=names[n % 8], stage="decode", path=f"{n}.png", message="bad")
        for n in range(10_000)
    ]
    text = str(dataclasses.replace(report, findings=findings))
    assert len(text.splitlines()) <= 50
    assert all(f"{name} (1,250): {REMEDIES[name]}" in text for name in names)


def test_a_remote_folder_is_named_by_url_and_can_be_excluded(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    local, url = make_set(tmp_path / "data", [b"", disc(), disc()]), f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put(str(local), url, recursive=True)
    stored = audit_dataset(url).to_dict()
    assert [each["path"] for each in stored["findings"]] == [f"{url}/masks/00.png"]
    exclusions = exclusions_of(save(tmp_path / "a.json", json.dumps(stored).encode()), None)
    dataset_files = discover(local_copy(url))
    assert [exclusions.covers(pair, dataset_files.root) for pair in dataset_files.pairs] == [
        True,
        False,
        False,
    ]


def test_the_manual_lists_every_fault_code():
    listed = re.findall(
        r"^\| `(\w+)` \| (?:error|warning)",
        (REPOSITORY / "docs/reference/faults.md").read_text(),
        re.M,
    )
    assert sorted(listed) == sorted(REMEDIES)
