from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tfrobust.core.liveness import watch
from tfrobust.core.liveness.journal import Instructions, cleared_paths, reads_in_flight
from tfrobust.core.liveness.status import FOLDER_VARIABLE, Mode, read_statuses
from tfrobust.faults import FaultError


@pytest.fixture
def connect(tmp_path, monkeypatch):
    def connect(*, suspects=(), left_out=(), longest_wait=60):
        Instructions(suspects, left_out, longest_wait).write(tmp_path)
        monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
        monkeypatch.setattr(watch, "_channel", watch._Channel(tmp_path))

    return connect


def in_flight(folder):
    return [read.paths for reads in reads_in_flight(folder).values() for read in reads]


def test_without_a_supervisor_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with watch.watching(), watch.may_be_slow(), watch.reading(["a.png"]):
        watch.end_read(watch.begin_read(["b.png"]))
        watch.beat(1)
        watch.saved(1)
        watch.final("done")
    assert not watch.supervised() and not list(tmp_path.iterdir())


def test_status_follows_the_innermost_block(connect, tmp_path):
    def status():
        (only,) = read_statuses(tmp_path).values()
        return only.mode, only.step, only.saved

    connect()
    assert watch.supervised()
    with watch.watching():
        with watch.may_be_slow():
            assert status() == (Mode.MAY_BE_SLOW, None, None)
        watch.beat(7)
        watch.saved(0)
        watch.beat()
        assert status() == (Mode.WATCHING, 7, 0)
    assert status() == (Mode.NOT_WATCHING, 7, 0)


def test_journal_holds_exactly_the_reads_in_flight(connect, tmp_path):
    connect()
    first = watch.begin_read(["/a long name.png", "/its mask.png"])
    watch.begin_read(["/b\n\udcff"])
    watch.end_read(first)
    watch.begin_read(["/c"])
    watch.end_read(first)
    with pytest.raises(KeyError), watch.reading(["/d"]):
        raise KeyError
    assert in_flight(tmp_path) == [["/b\n\udcff"], ["/c"]]


def test_suspect_is_read_alone_and_then_cleared(connect, tmp_path):
    connect(suspects=["/suspect"])
    earlier = watch.begin_read(["/earlier"])
    with ThreadPoolExecutor(2) as pool:
        trial = pool.submit(watch.begin_read, ["/suspect", "/mask"])
        assert not wait([trial], 0.1).done
        watch.end_read(earlier)
        token = trial.result()
        later = pool.submit(watch.begin_read, ["/later"])
        assert not wait([later], 0.1).done
        with watch.reading(["/mask"]):
            assert in_flight(tmp_path) == [["/suspect", "/mask"], ["/mask"]]
        watch.end_read(token)
    watch.begin_read(["/suspect"])
    assert in_flight(tmp_path) == [["/later"], ["/suspect"]]
    assert "/suspect" in cleared_paths(tmp_path)


def test_read_that_never_ends_blocks_nobody_for_ever(connect, tmp_path):
    connect(suspects=["/suspect"], longest_wait=0.01)
    for path in ("/leaked", "/suspect", "/next"):
        watch.begin_read([path])
    assert len(in_flight(tmp_path)) == 3


def test_left_out_file_is_refused_under_the_name_it_was_given(connect, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    connect(left_out=[([str(tmp_path / "mask.png")], "it crashed with SIGSEGV")])
    with pytest.raises(FaultError) as raised:
        watch.begin_read(["image.png", "mask.png"])
    fault = raised.value.fault
    assert (fault.code, fault.path, fault.related) == ("decoder_crash", "mask.png", ("image.png",))
    assert "SIGSEGV" in fault.message and not in_flight(tmp_path)
