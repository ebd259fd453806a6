import json
import threading

import pytest

from tfrobust.core.supervisor import crashing_files, supervise

READER = """
from concurrent.futures import ThreadPoolExecutor
def read(name):
    try:
        with watch.reading([name + ".png", name + ".mask"]):
            for path in (name + ".png", name + ".mask"):
                with watch.reading([path]):
                    time.sleep(0.01)
                    exec(open(path).read())
        note(f"read{start}", name)
    except FaultError as error:
        note(f"faults{start}", f"{error.fault.code} {error.fault.path}")
with watch.watching(), ThreadPoolExecutor(3) as pool:
    list(pool.map(read, "abcdef"))
"""


@pytest.fixture
def reader(script, tmp_path):
    """A child that reads six pairs on three threads. Each file holds what reading it does."""
    for name in "abcdef":
        (tmp_path / f"{name}.png").touch()
        (tmp_path / f"{name}.mask").touch()
    return script(READER)


def last(script, name):
    return sorted(script.notes(f"{name}{script.starts}"))


def test_each_crashing_file_is_left_out_and_no_other(script, reader, tmp_path):
    (tmp_path / "b.mask").write_text("die(signal.SIGSEGV)")
    (tmp_path / "c.png").write_text("os.abort()")
    (tmp_path / "f.png").write_text("os._exit(1)")
    assert supervise(reader, max_restarts=2, state_dir=tmp_path / "run") == 0
    assert last(script, "faults") == [f"decoder_crash {n}" for n in ("b.mask", "c.png", "f.png")]
    assert last(script, "read") == ["a", "d", "e"]

    (tmp_path / "c.png").write_text("'repaired'")
    assert supervise(reader, max_restarts=0, state_dir=tmp_path / "run") == 0
    assert last(script, "read") == ["a", "c", "d", "e"]


def test_a_released_record_of_crashes_still_leaves_its_file_out(script, reader, tmp_path):
    status = (tmp_path / "b.png").stat()
    case = {
        "paths": [str(tmp_path / "b.png")],
        "stamps": [[status.st_size, status.st_mtime_ns]],
        "kills": 0,
        "convicted_for": "it crashed with SIGSEGV",
    }
    (tmp_path / "crashes.json").write_text(json.dumps({"version": 1, "cases": [case]}))
    assert supervise(reader, max_restarts=0, state_dir=tmp_path) == 0
    assert last(script, "faults") == ["decoder_crash b.png"]


def test_hanging_file_is_left_out(script, reader, tmp_path):
    (tmp_path / "d.png").write_text("time.sleep(100)")
    assert supervise(reader, max_restarts=1, hang_timeout=0.7) == 0
    assert last(script, "faults") == ["decoder_crash d.png"]
    assert last(script, "read") == list("abcef")


@pytest.mark.parametrize(
    ("behaviour", "starts", "is_left_out"),
    [
        ("start < 2 and os.abort()", 2, False),
        ("start < 4 and die(signal.SIGKILL)", 4, False),
        ("start < 3 and die(signal.SIGSTOP)", 3, False),
        ("die(signal.SIGKILL)", 5, True),
    ],
)
@pytest.mark.sampled(4)
def test_only_repeated_evidence_counts(script, reader, tmp_path, behaviour, starts, is_left_out):
    (tmp_path / "a.png").write_text(behaviour)
    assert supervise(reader, hang_timeout=0.7, state_dir=tmp_path) == 0
    assert script.starts == starts
    assert last(script, "faults") == ["out_of_memory a.png"] * is_left_out
    assert (tmp_path / "crashes.json").exists() == is_left_out


def test_a_file_that_was_short_of_memory_is_tried_again_by_the_next_run(script, reader, tmp_path):
    (tmp_path / "a.png").write_text("start < 5 and die(signal.SIGKILL)")
    assert supervise(reader, state_dir=tmp_path) == 0
    assert last(script, "faults") == ["out_of_memory a.png"]
    assert supervise(reader, state_dir=tmp_path) == 0
    assert (script.starts, last(script, "faults")) == (6, [])


def test_a_hang_of_the_storage_is_not_put_on_the_file(script, reader, tmp_path, monkeypatch):
    is_back = threading.Event()
    monkeypatch.setattr(crashing_files, "touch", lambda path: is_back.wait())
    monkeypatch.setattr(crashing_files, "_SECONDS_TO_ANSWER", 0.1)
    (tmp_path / "a.png").write_text("start < 3 and time.sleep(60)")
    assert supervise(reader, hang_timeout=0.7) == 0
    is_back.set()
    assert (script.starts, last(script, "faults")) == (3, [])


def test_ever_new_suspects_do_not_excuse_a_crash_for_ever(script):
    command = script("watch.begin_read([f'{start}.png']); os.abort()")
    assert supervise(command, max_restarts=1) == 134
    assert script.starts == 4


@pytest.mark.slow
def test_file_that_hangs_one_worker_is_found_though_its_peer_fails_first(script):
    command = script("""
        if index == 1:
            try:
                with watch.watching(), watch.reading(["a.png"]):
                    note(f"peer{start}", "stuck")
                    time.sleep(100)
            except FaultError:
                note(f"peer{start}", "left out")
        while not notes(f"peer{start}"):
            time.sleep(0.01)
        if notes(f"peer{start}") == ["stuck"]:
            raise type("DeadlineExceededError", (Exception,), {})
    """)
    assert supervise(command, workers=2, hang_timeout=1.2) == 0
    assert last(script, "peer") == ["left out"]
