import dataclasses
import json
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfrobust.faults import Fault, FaultLog, UsageError, as_fault_log, printable


def fault(path, code="truncated"):
    return Fault(code=code, stage="decode", path=path, message="cut\n short")


# `st.text()` would first take many seconds to list what UTF-8 can hold.
CODES = st.integers(0, 255) | st.integers(256, 0xD7FF) | st.integers(0xE000, 0x10FFFF)


@given(st.lists(CODES.map(chr)).map("".join), st.binary(min_size=1))
def test_any_text_and_file_name_survive_storage_and_print_as_one_line(message, name):
    original = Fault(code="corrupt", stage="read", path=name, related=(name,), message=message)
    assert Fault.from_dict(json.loads(json.dumps(original.to_dict()))) == original
    assert str(original).isprintable() and printable(message).isprintable()


def test_file_is_recorded_once_across_threads_and_runs(tmp_path, capsys):
    path = tmp_path / "new" / "faults.jsonl"
    log = as_fault_log(path)
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(log.record, [fault(f"{n % 5}.png") for n in range(40)])) == 5
    assert not FaultLog(path).record(fault("0.png"))
    assert list(FaultLog(path)) == list(log)
    assert [json.loads(line)["version"] for line in path.read_text().splitlines()] == [1] * 5
    assert capsys.readouterr().err.count("skipped: truncated: 0.png: cut short") == 1


def test_failed_steps_are_told_apart():
    log = FaultLog(echo=False)
    for step in (0, 1, 1):
        log.record(Fault(code="non_finite", stage="step", message="NaN", epoch=0, step=step))
    assert [str(each) for each in log] == [f"non_finite: epoch 1, step {n}: NaN" for n in (1, 2)]


def test_log_cut_at_any_byte_can_be_continued(tmp_path):
    path = tmp_path / "faults.jsonl"
    FaultLog(path, echo=False).record(fault("a.png"))
    line = path.read_bytes()
    for length in range(len(line)):
        path.write_bytes(line + line[:length])
        FaultLog(path, echo=False).record(fault("b.png"))
        assert [each.path for each in FaultLog(path)] == ["a.png", "b.png"]


def test_refused_write_is_made_up_for(tmp_path, capsys):
    path = tmp_path / "faults.jsonl"
    log = FaultLog(path, echo=False)
    path.unlink()
    path.mkdir()
    log.record(fault("a.png"))
    assert "kept in memory" in capsys.readouterr().err
    path.rmdir()
    log.record(fault("b.png"))
    assert len(FaultLog(path)) == 2


@pytest.mark.parametrize("room", [0, 0.5, 1.5, 2])
def test_a_full_disk_leaves_whole_lines_and_the_rest_follow_unasked(tmp_path, monkeypatch, room):
    monkeypatch.setattr("tfrobust.faults.log._SECONDS_BETWEEN_TRIES", 0.01)
    monkeypatch.setattr("tfrobust.faults.log.say", (said := []).append)
    path, usual = tmp_path / "faults.jsonl", resource.getrlimit(resource.RLIMIT_FSIZE)
    faults = [dataclasses.replace(fault(f"{n}.png"), time=1.0) for n in range(3)]
    lines = [json.dumps(each.to_dict()) + "\n" for each in faults]
    log = FaultLog(path, echo=False)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(room * len(lines[0])), usual[1]))
    try:
        for each in faults:
            log.record(each)
        with log._lock:
            retrier, meanwhile = log._retrier, path.read_text()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    retrier.join(60)
    assert meanwhile == "".join(lines[: int(room)]) and len(said) == 1
    assert path.read_text() == "".join(lines)


@pytest.mark.parametrize(
    ("content", "cause"), [('{"version": 2}\n', "newer"), ("notes\n", "other"), ("notes", "other")]
)
def test_other_files_are_refused_and_left_alone(tmp_path, content, cause):
    (tmp_path / "log").write_text(content)
    with pytest.raises(UsageError, match=cause):
        FaultLog(tmp_path / "log")
    assert (tmp_path / "log").read_text() == content


def test_a_withdrawn_fault_leaves_the_file_and_the_other_lines_stay_as_they_were(tmp_path):
    path, link = tmp_path / "faults.jsonl", tmp_path / "link.jsonl"
    link.symlink_to(path)
    log = FaultLog(link, echo=False)
    log.record(fault("a.png"))
    first = path.read_bytes()
    log.record(fault("b.png"))
    FaultLog(path, echo=False).record(fault("of another run.png"))
    log.withdraw(fault("b.png"))
    log.withdraw(fault("never recorded.png"))
    assert [each.path for each in log] == ["a.png"]
    assert [each.path for each in FaultLog(path)] == ["a.png", "of another run.png"]
    assert path.read_bytes().startswith(first) and len(list(tmp_path.iterdir())) == 2
    assert log.record(fault("b.png"))
