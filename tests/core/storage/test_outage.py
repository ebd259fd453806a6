"""Storage that goes away is waited for, and files that are gone are not."""

import errno
import shutil
import threading
import time
from pathlib import Path

import pytest

from tests.outages import back_once_missed
from tfrobust.core.storage import outage
from tfrobust.core.storage.outage import Outages
from tfrobust.faults import Accountant, FaultPolicy, TooManyFaults


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / "data" / kind / f"{n}.png" for n in range(32) for kind in ("a", "masks")]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"pixels")
    return list(map(str, paths))


def watching(files, seconds=600):
    accountant = Accountant(FaultPolicy(outage_seconds=seconds))
    outages = Outages(accountant)
    outages.watch(files)
    return outages, accountant


@pytest.mark.parametrize("folder", ["data", "data/masks"])
def test_a_folder_that_vanishes_is_waited_for_once(files, tmp_path, monkeypatch, capsys, folder):
    outages, accountant = watching(files)
    back_once_missed(monkeypatch, (tmp_path / folder).rename(tmp_path / "away"), tmp_path / folder)
    results = []
    readers = [
        threading.Thread(target=lambda p=p: results.append(outages.read(Path(p).read_bytes)))
        for p in files[1:8:2]
    ]
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join()
    assert results == [b"pixels"] * 4
    assert [(f.code, f.severity, f.path) for f in accountant.faults] == [
        ("outage", "warning", None)
    ]
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize("count", [1, 3, 40])
def test_files_that_are_deleted_cost_no_wait(files, count):
    outages, accountant = watching(files)
    for path in files[:count]:
        Path(path).unlink()
    with pytest.raises(FileNotFoundError):
        outages.read(Path(files[0]).read_bytes)
    assert accountant.faults == []


def test_past_the_limit_the_storage_is_blamed_and_no_file(files, tmp_path):
    outages, _ = watching(files, seconds=0.1)
    shutil.rmtree(tmp_path / "data")
    with pytest.raises(TooManyFaults, match=r"storage .* away for 0.1 s \(outage_seconds") as stop:
        outages.read(Path(files[0]).read_bytes)
    assert [(fault.code, fault.path) for fault in stop.value.faults] == [("outage", None)]


def test_reads_that_were_good_are_tried_again_where_no_file_is_known():
    outages, accountant = watching([])
    failures = []

    def read(number):
        if number == 9 or (failures and failures.pop()):
            raise OSError(errno.EIO, "planted")
        return number

    assert outages.read(lambda: read(0), remember=True) == 0
    with pytest.raises(OSError, match="planted"):
        outages.read(lambda: read(9))
    assert accountant.faults == []
    failures += [True] * 4
    assert (outages.read(lambda: read(1)), failures) == (1, [])
    assert [fault.code for fault in accountant.faults] == ["outage"]


def test_a_wait_can_be_ended(files, tmp_path, monkeypatch):
    outages, _ = watching(files)
    shutil.rmtree(tmp_path / "data")
    monkeypatch.setattr(outage.watch, "beat", outages.close)
    with pytest.raises(InterruptedError):
        outages.read(Path(files[0]).read_bytes)


@pytest.mark.parametrize(("number", "calls"), [(errno.EIO, 2), (errno.ENOENT, 1)])
def test_an_error_that_may_pass_is_tried_once_more(files, number, calls):
    outages, accountant = watching(files)
    tried = []

    def read():
        tried.append(1)
        raise OSError(number, "planted")

    with pytest.raises(OSError, match="planted"):
        outages.read(read)
    assert (len(tried), accountant.faults) == (calls, [])


def test_storage_that_never_answers_keeps_the_limit_and_the_heartbeat(monkeypatch):
    is_there, beats, asked = threading.Event(), [], []
    monkeypatch.setattr(outage, "_SECONDS_TO_ANSWER", 0.2)
    monkeypatch.setattr(outage.watch, "beat", lambda: beats.append(1))
    accountant = Accountant(FaultPolicy(outage_seconds=0.2))
    outages = Outages(accountant, lambda url: (asked.append(url), is_there.wait()))
    is_there.set()
    outages.watch([f"mock://{n}" for n in range(40)])
    is_there.clear()
    with pytest.raises(TooManyFaults, match=r"mock://0, .* \(it gives no answer"):
        outages.wait(time.monotonic())
    looks = len(asked)
    with pytest.raises(TooManyFaults):  # A read that failed meanwhile does not look again.
        outages.wait(0)
    assert beats and len(asked) == looks
    is_there.set()


def test_slow_storage_that_answers_is_not_away():
    outages = Outages(Accountant(), lambda url: time.sleep(0.06))
    outages.watch(["mock://a", "mock://b"])
    assert not outages.wait(time.monotonic())


def test_a_read_that_is_insisted_on_is_waited_for_and_then_stops_the_run():
    accountant, failures = Accountant(FaultPolicy(outage_seconds=0.3)), [errno.EACCES]

    def read():
        if failures:
            raise OSError(failures.pop(), "planted")
        return b"weights"

    assert Outages(accountant).insist(read) == b"weights"
    assert [(fault.code, fault.severity) for fault in accountant.faults] == [("outage", "warning")]
    failures += [errno.EIO] * 100
    with pytest.raises(TooManyFaults, match=r"(?s)holds the checkpoints .*planted"):
        Outages(accountant, holding="the checkpoints").insist(read)
