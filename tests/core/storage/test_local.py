import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tfrobust.core.storage import (
    LOCK_NAME,
    FolderLock,
    StorageError,
    fingerprint_files,
    local_copy,
    original_path,
    output_file,
    working_folder,
    write_json,
)

HOLDER = """
import os, sys, time
from tfrobust.core.storage import FolderLock
with FolderLock(sys.argv[1]):
    if os.fork() == 0:
        print(os.getpid(), flush=True)
    time.sleep(100)
"""

TERMINATED = """
import signal
from tfrobust.core.storage import termination
termination.ECHO_SECONDS = %s
with termination.unwinding_on_sigterm():
    try:
        signal.raise_signal(signal.SIGTERM)
        print("went on")
    finally:
        signal.raise_signal(signal.SIGTERM)
        print("uploaded", flush=True)
"""


def test_lock_names_its_holder_and_dies_with_it_despite_a_forked_helper(tmp_path):
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], stdout=subprocess.PIPE) as run:
        helper = int(run.stdout.readline())
        try:
            with pytest.raises(StorageError, match=f"process {run.pid} "), FolderLock(tmp_path):
                pass
            run.kill()
            run.wait()
            with FolderLock(tmp_path):
                assert (tmp_path / LOCK_NAME).exists()
        finally:
            run.kill()
            os.kill(helper, signal.SIGKILL)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 5)])
def test_lock_holds_when_its_file_is_damaged(tmp_path, damage):
    with FolderLock(tmp_path):
        damage(tmp_path / LOCK_NAME)
        with pytest.raises(StorageError, match="in use by another run"), FolderLock(tmp_path):
            pass


def test_lock_refuses_a_file(tmp_path):
    (tmp_path / "run").touch()
    with pytest.raises(StorageError, match="a file is in the way"), FolderLock(tmp_path / "run"):
        pass


def test_fingerprint_follows_content_and_not_place_or_time(tmp_path):
    folder = tmp_path / "a"
    folder.mkdir()
    (folder / "big").write_bytes(bytes(20_000))
    (folder / "small").write_bytes(b"x")
    seen = [fingerprint_files(folder.iterdir())]
    copy = shutil.copytree(folder, tmp_path / "b", copy_function=shutil.copy)
    assert fingerprint_files(sorted(copy.iterdir(), reverse=True)) == seen[0]
    for change in (
        lambda: (folder / "big").write_bytes(bytes(19_999) + b"1"),
        lambda: (folder / "big").write_bytes(b"1" + bytes(19_999)),
        lambda: (folder / "big").write_bytes(bytes(20_001)),
        lambda: os.mkfifo(folder / "pipe"),
        lambda: (folder / "dangling").symlink_to("nowhere"),
        lambda: (folder / "small").unlink(),
    ):
        change()
        seen.append(fingerprint_files(folder.iterdir()))
    assert len(set(seen)) == len(seen)


def test_local_paths_are_used_as_they_are(tmp_path):
    assert local_copy(str(tmp_path)) == tmp_path
    assert original_path(tmp_path / "a.png") == str(tmp_path / "a.png")
    with working_folder(tmp_path) as work:
        work.sync()
        assert work.path == tmp_path


def test_failed_write_leaves_the_old_file_alone(tmp_path):
    target = tmp_path / "new" / "model.json"
    write_json(target, [1])
    before = target.read_bytes()
    with pytest.raises(KeyError), output_file(target) as scratch:
        scratch.write_text("half")
        raise KeyError
    assert list(target.parent.iterdir()) == [target]
    assert target.read_bytes() == before


def test_output_file_explains_a_bad_place(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="is a folder"), output_file(tmp_path):
        pass
    with pytest.raises(StorageError, match="in the way"), output_file(tmp_path / "file" / "a"):
        pass


def test_a_full_disk_is_explained_through_a_librarys_own_error(tmp_path):
    with pytest.raises(StorageError, match=r"No space.*Make room"), output_file(tmp_path / "a"):
        raise RuntimeError("cannot flush") from OSError(errno.ENOSPC, "write failed")
    assert not list(tmp_path.iterdir())


def test_on_a_file_system_without_locks_the_lease_holds_the_folder(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with FolderLock(tmp_path), pytest.raises(StorageError, match="in use by"), FolderLock(tmp_path):
        pass


@pytest.mark.parametrize(("echo", "printed"), [(100, "uploaded\n"), (-1, "")])
def test_sigterm_unwinds_the_block_and_only_a_later_one_cuts_that_short(echo, printed):
    run = subprocess.run([sys.executable, "-c", TERMINATED % echo], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (-signal.SIGTERM, printed)
