import subprocess
import sys

import pytest

from tests.segmentation.data.builders import make_set, save
from tests.segmentation.data.hazards import crash, inspect_or_crash, need_all_memory, obey
from tfrobust.audit import audit_dataset
from tfrobust.audit.page import audit_page
from tfrobust.faults import UsageError
from tfrobust.segmentation.data import Crash, map_isolated


def test_a_crash_or_a_hang_costs_only_its_item(tmp_path):
    crashes_once = tmp_path / "marker"
    items = [*range(10), "crash", crashes_once, *range(10), "hang", *range(10)]
    results = dict(map_isolated(obey, items, timeout=1, jobs=2))
    assert "crashes" in results.pop(10).reason
    assert results.pop(22) == Crash("decoding takes longer than 1 s (--decode-timeout)")
    assert crashes_once.exists()
    assert results == {i: item for i, item in enumerate(items) if i not in (10, 22)}


def test_a_bug_is_not_a_fault():
    with pytest.raises(RuntimeError, match="KeyError: 'bug'"):
        list(map_isolated(obey, [1, "bug"], timeout=60))


def test_the_audit_names_the_file_that_crashes_and_goes_on(tmp_path, monkeypatch):
    make_set(tmp_path)
    bad = [save(tmp_path / name, b"crash") for name in ("images/01.png", "masks/02.png")]
    monkeypatch.setattr("tfrobust.segmentation.data.survey.pair_scanner.inspect", inspect_or_crash)
    report = audit_dataset(tmp_path)
    assert [(f.code, f.path) for f in report.findings] == [("decoder_crash", str(p)) for p in bad]
    assert report.usable == 2
    assert "images/01.png" in audit_page(report)


def test_an_item_that_is_killed_beside_other_workers_gets_the_whole_machine():
    results = list(map_isolated(need_all_memory, range(16), timeout=60, jobs=2))
    assert dict(results) == {number: number for number in range(16)}
    assert results[-1] == (0, 0)


def test_a_kill_is_no_crash_of_the_decoder(tmp_path, monkeypatch):
    bad = save(make_set(tmp_path) / "images/01.png", b"kill")
    monkeypatch.setattr("tfrobust.segmentation.data.survey.pair_scanner.inspect", inspect_or_crash)
    findings = audit_dataset(tmp_path).findings
    assert [(fault.code, fault.path) for fault in findings] == [("out_of_memory", str(bad))]


def test_a_decoder_that_crashes_on_a_sound_file_too_blames_no_file(tmp_path, monkeypatch):
    save(make_set(tmp_path) / "images/01.png", b"crash")
    monkeypatch.setattr("tfrobust.segmentation.data.survey.pair_scanner.inspect", inspect_or_crash)
    monkeypatch.setattr("tfrobust.segmentation.data.survey.pair_scanner.check_decoder", crash)
    with pytest.raises(UsageError, match="PNG decoder stops on a sound file too"):
        audit_dataset(tmp_path)


def test_a_script_needs_no_main_guard_and_loads_no_tensorflow(tmp_path):
    make_set(tmp_path / "data")
    (tmp_path / "script.py").write_text(
        "import sys, tfrobust\n"
        "print(tfrobust.audit_dataset('data').usable, 'tensorflow' in sys.modules)\n"
    )
    command = [sys.executable, "script.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("4 False\n", "")
