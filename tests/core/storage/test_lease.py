"""Two machines, which share a folder or a URL but no locks, no cache and no clock."""

import contextlib
import fcntl
import json
import os
import socket
import time

import psutil
import pytest

from tests.waiting import eventually
from tfrobust.core.storage import LEASE_NAME, InUse, held_folder, lease, write_bytes
from tfrobust.core.storage.remote import Remote, Unreachable


@pytest.fixture(params=["", "file://"], ids=["mounted", "url"])
def machine(request, tmp_path, monkeypatch):
    """Returns a function that holds `tmp_path / "run"` as the machine of a given name does."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)

    def hold(name):
        monkeypatch.setattr(socket, "gethostname", lambda: name)
        monkeypatch.setenv("TFROBUST_CACHE", str(tmp_path / name))
        return held_folder(f"{request.param}{tmp_path}/run")

    return hold


def leave_a_lease(machine, tmp_path, **changes):
    with machine("first"):
        record = json.loads((tmp_path / "run" / LEASE_NAME).read_bytes())
    (tmp_path / "run" / LEASE_NAME).write_text(json.dumps(record | changes))


def test_a_second_machine_is_refused_whatever_its_clock_says(machine, tmp_path, monkeypatch):
    with machine("first") as first:
        monkeypatch.setattr(time, "time", lambda: 2**32)
        with pytest.raises(InUse, match=f"process {os.getpid()} on first"), machine("second"):
            pass
        first.confirm()
    with machine("second"):
        assert b"second" in (tmp_path / "run" / LEASE_NAME).read_bytes()
    assert not (tmp_path / "run" / LEASE_NAME).exists()


@pytest.mark.parametrize(("name", "waits"), [("first", False), ("second", True)])
def test_a_killed_run_is_waited_for_only_by_another_machine(
    machine, tmp_path, monkeypatch, capsys, name, waits
):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.05)
    leave_a_lease(machine, tmp_path, pid=os.getppid(), started=0)  # Its number has been reused.
    with machine(name) as folder:
        folder.confirm()
    assert ("waiting for up to" in capsys.readouterr().err) == waits


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_run_that_was_paused_leaves_its_successors_work_alone(
    machine, tmp_path, monkeypatch, has_ended
):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.05)
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 1000)
    with contextlib.ExitStack() as successor:
        with pytest.raises(InUse, match=r"taken over by .* on second"), machine("first") as first:
            second = successor.enter_context(machine("second"))
            write_bytes(second.path / "model", b"second")
            if has_ended:
                successor.close()
            first.confirm()
            write_bytes(first.path / "model", b"first")
        second.confirm()
    assert (tmp_path / "run" / "model").read_bytes() == b"second"


def test_a_lease_that_was_deleted_is_written_again(machine, tmp_path):
    with machine("first") as folder:
        (tmp_path / "run" / LEASE_NAME).unlink()
        eventually((tmp_path / "run" / LEASE_NAME).exists)
        folder.confirm()


@pytest.mark.parametrize("machine", ["file://"], indirect=True)
def test_a_run_that_began_during_an_outage_yields_to_work_done_meanwhile(
    machine, tmp_path, monkeypatch
):
    def down(_):
        raise Unreachable("down")

    for name in ("first", "second"):
        with machine(name) as folder:
            write_bytes(folder.path / "model", name.encode())
    with monkeypatch.context() as patch, pytest.raises(InUse, match="Another run has written"):
        patch.setattr(Remote, "files", down)
        with machine("first") as first:
            write_bytes(first.path / "model", b"stale")
            patch.undo()
    assert (tmp_path / "run" / "model").read_bytes() == b"second"


@pytest.mark.parametrize(("place", "is_same"), [("alias://{}/run", True), ("{}/original", False)])
def test_a_live_lease_is_passed_over_only_if_it_was_copied(
    machine, tmp_path, monkeypatch, capsys, place, is_same
):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.05)
    alive = {"pid": os.getppid(), "started": psutil.Process(os.getppid()).create_time()}
    leave_a_lease(machine, tmp_path, folder=place.format(tmp_path), **alive)
    with machine("first"):
        assert ("waiting for up to" in capsys.readouterr().err) == is_same
