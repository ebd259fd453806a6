import contextlib
import errno
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from tests.waiting import eventually
from tfrobust.core.storage import (
    PARTIAL_PREFIX,
    StorageError,
    is_remote,
    local_copy,
    original_path,
    output_file,
    working_folder,
    working_path,
    write_bytes,
)
from tfrobust.core.storage.mirror import Mirror
from tfrobust.core.storage.remote import Remote, Unreachable


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_is_remote():
    assert is_remote("s3://bucket/a") and is_remote(Path("s3://bucket/a"))
    assert not any(map(is_remote, ["runs/a", "/s3://a", "C://runs", "s3:runs", ""]))


def test_copy_fetches_only_changes_and_stays_inside_its_folder(s3):
    for key in ("a [1]*.png", "sub/b", "gone/c", "marker/", "../escape"):
        s3.put(f"data/{key}", b"" if key.endswith("/") else b"1")
    s3.put("data2/other", b"1")
    copy = local_copy(f"{s3.url}/data/")
    assert contents(copy) == {"a [1]*.png": b"1", "sub/b": b"1", "gone/c": b"1"}
    assert not (copy.parent / "escape").exists()
    untouched = (copy / "a [1]*.png").stat().st_ino

    s3.put("data/sub/b", b"2")
    s3.delete("data/gone/c")
    assert local_copy(f"{s3.url}/data") == copy
    assert contents(copy) == {"a [1]*.png": b"1", "sub/b": b"2"}
    assert (copy / "a [1]*.png").stat().st_ino == untouched
    assert not (copy / "gone").exists()
    assert original_path(copy / "sub" / "b") == f"{s3.url}/data/sub/b"


def test_one_file_goes_there_and_back_whole_or_not_at_all(s3):
    url = f"{s3.url}/models/bundle.zip"
    for content in (b"first", b"again"):
        with output_file(url) as scratch:
            scratch.write_bytes(content)
        copy = local_copy(url)
        assert (copy.name, copy.read_bytes(), original_path(copy)) == ("bundle.zip", content, url)
    with pytest.raises(KeyError), output_file(url) as scratch:
        scratch.write_bytes(b"half")
        raise KeyError
    assert s3.contents() == {"models/bundle.zip": b"again"}


def test_mistakes_are_explained(s3):
    with pytest.raises(StorageError, match="no file at or under"):
        local_copy(f"{s3.url}/typo")
    with pytest.raises(StorageError, match="Check the URL"), working_folder(f"{s3.url}-typo/run"):
        pass
    with pytest.raises(StorageError, match="Protocol not known"):
        local_copy("nonsense://a")
    with working_folder(f"{s3.url}/run"):
        second = working_folder(f"{s3.url}/run/")
        with pytest.raises(StorageError, match="in use by another run"), second:
            pass


def test_missing_back_end_names_its_package(s3):
    script = (
        "import sys, tfrobust.core.storage as s; sys.modules['s3fs'] = None"
        "; s.local_copy(sys.argv[1])"
    )
    run = subprocess.run([sys.executable, "-c", script, s3.url], capture_output=True, text=True)
    assert "pip install s3fs" in run.stderr


def test_new_machine_resumes_from_the_remote_run(s3, tmp_path):
    url = f"{s3.url}/run"
    with working_folder(url) as work:
        assert work.path == working_path(url)
        (work.path / f"{PARTIAL_PREFIX}x").write_bytes(b"half")
        with working_folder(work / "checkpoints") as inner:
            write_bytes(inner.path / "1", b"one")
            inner.sync()
            eventually(lambda: s3.contents().keys() == {"run/.lease", "run/checkpoints/1"})
            write_bytes(inner.path / "2", b"two")
            (inner.path / "1").unlink()
    assert s3.contents() == {"run/checkpoints/2": b"two"}
    for lost in (work.path, tmp_path / "cache"):
        shutil.rmtree(lost)
        with working_folder(url) as work:
            assert contents(work.path) == {"checkpoints/2": b"two"}
        assert s3.contents() == {"run/checkpoints/2": b"two"}


@pytest.mark.slow
def test_outage_is_retried_and_loses_nothing(s3, capsys):
    url = f"{s3.url}/run"
    with working_folder(url) as work:
        s3.stop()
        write_bytes(work.path / "1", b"one")
        work.sync()
        eventually(lambda: "will be retried" in capsys.readouterr().err)
        s3.start()
        eventually(lambda: s3.contents().get("run/1") == b"one")
    local_copy(url)

    s3.stop()
    assert contents(local_copy(url)) == {"1": b"one"}
    assert "may be out of date" in capsys.readouterr().err
    with pytest.raises(StorageError, match="Check the connection"):
        local_copy(f"{s3.url}/never-fetched")
    with pytest.raises(StorageError, match="kept at") as raised, output_file(f"{url}.zip") as file:
        file.write_bytes(b"dear")
    assert Path(str(raised.value).split("kept at ")[1][:-1]).read_bytes() == b"dear"
    with pytest.raises(StorageError) as raised, working_folder(url, flush_seconds=0) as work:
        write_bytes(work.path / "1", b"newer")
    assert f"The files are in {work.path}" in str(raised.value)
    eventually(lambda: all(each.name != "tfrobust-upload" for each in threading.enumerate()))

    s3.start()
    with working_folder(url) as work:
        assert contents(work.path) == {"1": b"newer"}
    assert s3.contents() == {"run/1": b"newer"}


@pytest.fixture
def url(tmp_path, monkeypatch):
    """A remote folder on a back end that has real folders, and is quicker than a server."""
    monkeypatch.setenv("TFROBUST_CACHE", str(tmp_path / "cache"))
    with working_folder(f"file://{tmp_path}/remote") as work:
        write_bytes(work.path / "checkpoints" / "1", b"one")
    return f"file://{tmp_path}/remote"


def test_pruned_file_stays_until_its_successor_has_arrived(url, tmp_path, monkeypatch):
    def refuse(*_):
        raise Unreachable("down")

    mirror = Mirror(url, working_path(url))
    write_bytes(mirror.path / "checkpoints" / "2", b"two")
    (mirror.path / "checkpoints" / "1").unlink()
    with monkeypatch.context() as patch, pytest.raises(Unreachable):
        patch.setattr(Remote, "upload", refuse)
        mirror.push()
    assert contents(tmp_path / "remote") == {"checkpoints/1": b"one"}
    mirror.push()
    assert contents(tmp_path / "remote") == {"checkpoints/2": b"two"}


def test_sync_does_not_wait_for_the_upload(url, tmp_path, monkeypatch):
    began, release, upload = threading.Event(), threading.Event(), Mirror._upload
    with working_folder(url) as work:
        monkeypatch.setattr(
            Mirror, "_upload", lambda *given: (began.set(), release.wait(60), upload(*given))[-1]
        )
        write_bytes(work.path / "late", b"1")
        work.sync()
        assert began.wait(60)
        assert "late" not in contents(tmp_path / "remote")
        release.set()
    assert "late" in contents(tmp_path / "remote")


def test_another_machines_run_wins_whatever_the_clocks_say_and_ours_is_set_aside(url, tmp_path):
    for number, ending in ((8, ""), (9, "-2")):
        write_bytes(working_path(url) / "checkpoints" / "2", b"stale %d" % number)
        write_bytes(theirs := tmp_path / "remote" / "checkpoints" / str(number), b"theirs")
        os.utime(theirs, (1, 1))
        with working_folder(url) as work:
            assert "checkpoints/2" not in contents(work.path)
        aside = contents(work.path.with_name(f"remote.superseded{ending}"))
        assert aside["checkpoints/2"] == b"stale %d" % number
    assert work.path.with_name("remote.superseded").exists()


@pytest.mark.parametrize("side", ["local", "remote"])
def test_a_folder_that_cannot_be_listed_is_not_taken_for_an_empty_one(
    url, tmp_path, monkeypatch, side
):
    def scandir(path):
        if Path(path) == folders[side] / "checkpoints":
            failures.append(path)
            raise OSError(errno.EIO, "Input/output error")
        return real(path)

    real, folders = os.scandir, {"local": working_path(url), "remote": tmp_path / "remote"}
    failures = []
    with monkeypatch.context() as patch, contextlib.suppress(OSError):
        patch.setattr(os, "scandir", scandir)
        with working_folder(url, flush_seconds=0):
            pass
    eventually(lambda: all(each.name != "tfrobust-upload" for each in threading.enumerate()))
    eventually(lambda: not (folders["remote"] / ".lease").exists())
    assert failures
    assert [contents(each) for each in folders.values()] == [{"checkpoints/1": b"one"}] * 2


def test_a_cache_that_is_cleared_during_a_run_deletes_nothing_remote(url, tmp_path):
    with working_folder(url) as work:
        shutil.rmtree(work.path)
        write_bytes(work.path / "history.csv", b"rows")
    assert contents(tmp_path / "remote") == {"checkpoints/1": b"one", "history.csv": b"rows"}


def test_a_back_end_gets_no_option_that_it_does_not_take(url, tmp_path, monkeypatch):
    class Strict(LocalFileSystem):
        """As SFTP's, which hands every option to paramiko, and as FTP's, which caches listings."""

        protocol = "strict"

        def __init__(self):
            super().__init__()

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("strict://"))

        def ls(self, path, detail=False):
            if path not in self.dircache:
                self.dircache[path] = super().ls(path, detail=True)
            return self.dircache[path]

        def invalidate_cache(self, path=None):
            self.dircache.clear()

    fsspec.register_implementation("strict", Strict, clobber=True)
    remote = Remote(url.replace("file:", "strict:"))
    assert remote.files().keys() == {"checkpoints/1"}
    remote.upload("checkpoints/2", b"two")
    assert remote.files().keys() == {"checkpoints/1", "checkpoints/2"}


def test_deleting_the_remote_run_starts_afresh(url, tmp_path):
    shutil.rmtree(tmp_path / "remote")
    with working_folder(url) as work:
        assert contents(work.path) == {}


def test_one_newer_local_file_does_not_hide_what_another_machine_wrote(url, tmp_path):
    theirs = tmp_path / "remote" / "checkpoints" / "1"
    write_bytes(theirs, b"theirs")
    os.utime(theirs, (1, 1))
    write_bytes(working_path(url) / "note", b"ours")
    with working_folder(url) as work:
        assert contents(work.path) == {"checkpoints/1": b"theirs", "note": b"ours"}
    assert contents(tmp_path / "remote") == contents(work.path)
