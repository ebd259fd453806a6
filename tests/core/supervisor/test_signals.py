import contextlib
import os
import pty
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.waiting import eventually
from tfrobust.core.liveness.status import FOLDER_VARIABLE
from tfrobust.core.supervisor import supervise
from tfrobust.core.supervisor.process_tree import is_alive, is_stopped

SAVER = """
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: note("signals", number))
note("ready", sys.stderr.isatty())
while not notes("signals"):
    time.sleep(0.01)
time.sleep(0.3)
note("saved", index)
"""
SPAWNER = """
for own_session in (False, True):
    note("pids", subprocess.Popen(["sleep", "100"], start_new_session=own_session).pid)
note("pids", os.getpid())
"""


@contextlib.contextmanager
def running(command, *options, stderr=None):
    words = [sys.executable, "-m", "tfrobust", "supervise", *options, "--", *command]
    with subprocess.Popen(words, start_new_session=True, stderr=stderr) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("number", "send"), [(signal.SIGTERM, os.kill), (signal.SIGINT, os.killpg)]
)
def test_signal_reaches_each_worker_once_and_they_save(script, number, send):
    main, terminal = pty.openpty()
    with running(
        script(SAVER.replace('"signals"', 'f"signals{index}"')), "--workers=2", stderr=terminal
    ) as process:
        eventually(lambda: script.notes("ready") == ["True", "True"])
        send(process.pid, number)
        assert process.wait() == 128 + number
    os.close(main)
    os.close(terminal)
    assert script.notes("signals0") == script.notes("signals1") == [str(int(number))]
    assert sorted(script.notes("saved")) == ["0", "1"]
    assert script.starts == 1


def test_python_behind_a_shell_gets_to_save(script):
    with running(["sh", "-c", '"$@"; true', "sh", *script(SAVER)]) as process:
        eventually(lambda: script.notes("ready"))
        process.terminate()
        assert process.wait() == 143
    assert script.notes("saved") == ["0"]


def everyone_of(process):
    """Returns the processes of a job as a scheduler finds them, its detached guardian included."""
    members = psutil.Process(process.pid).children(recursive=True)
    scratch = os.path.dirname(members[0].environ()[FOLDER_VARIABLE])
    listed = psutil.process_iter(["cmdline"])
    [guardian] = [each for each in listed if scratch in (each.info["cmdline"] or ())]
    return [guardian, *members, psutil.Process(process.pid)]


@pytest.mark.parametrize("shell", [[], ["sh", "-c", '"$@"; true', "sh"]], ids=["bare", "shell"])
def test_sigterm_to_every_process_lets_the_worker_save(script, shell):
    with running([*shell, *script(SAVER.replace("0.3", "1"))]) as process:
        eventually(lambda: script.notes("ready"))
        guardian, *others, supervisor = everyone_of(process)
        for each in guardian, *others:
            each.terminate()
        time.sleep(0.3)  # The supervisor sees its child end before its own signal comes.
        assert is_alive(guardian.pid)
        supervisor.terminate()
        assert process.wait() == 143
    assert (script.notes("saved"), script.starts) == (["0"], 1)
    eventually(lambda: not is_alive(guardian.pid))


def test_sigusr1_is_passed_on_once_and_kills_nobody(script):
    command = script("""
        def until(name):
            note("waits for", name)
            while not notes(name):
                time.sleep(0.01)
        until("handler")
        signal.signal(signal.SIGUSR1, lambda *_: note("asked", index))
        until("end")
    """)
    with running(command, "--workers=2") as process:
        eventually(lambda: len(script.notes("waits for")) == 2)
        everyone = everyone_of(process)
        for each in everyone:
            each.send_signal(signal.SIGUSR1)
        time.sleep(0.5)
        (script.folder / "handler").write_text("go")
        eventually(lambda: len(script.notes("waits for")) == 4)
        early = len(script.notes("asked"))
        process.send_signal(signal.SIGUSR1)
        eventually(lambda: len(script.notes("asked")) >= early + 2)
        time.sleep(0.3)
        assert all(is_alive(each.pid) for each in everyone)
        (script.folder / "end").write_text("go")
        assert process.wait() == 0
    assert (sorted(script.notes("asked")[early:]), script.starts) == (["0", "1"], 1)


def test_suspension_is_passed_on_and_more_interrupts_do_not_wait(script):
    with running(script(SAVER.replace("0.3", "1000"))) as process:
        eventually(lambda: script.notes("ready"))
        child = int(script.notes("starts0")[0])
        process.send_signal(signal.SIGTSTP)
        eventually(lambda: is_stopped(child) and is_stopped(process.pid))
        process.send_signal(signal.SIGCONT)
        eventually(lambda: not is_stopped(child))
        eventually(lambda: process.send_signal(signal.SIGINT) or process.poll())
    assert process.returncode in (130, -signal.SIGINT)  # The last one may land as Python exits.
    assert not is_alive(child) and not script.notes("saved")


def test_nothing_outlives_a_killed_supervisor(script):
    with running(script(SPAWNER + "time.sleep(100)")) as process:
        eventually(lambda: len(script.notes("pids")) == 3)
        assert all(is_alive(int(pid)) for pid in script.notes("pids"))
        process.kill()
    eventually(lambda: not any(is_alive(int(pid)) for pid in script.notes("pids")))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans to the supervisor")
def test_nothing_outlives_its_parent_and_other_processes_are_left_alone(script):
    with subprocess.Popen(["sleep", "100"], start_new_session=True) as bystander:
        status = supervise(script(SPAWNER + "os._exit(start == 1)"))
        was_spared = bystander.poll() is None
        bystander.kill()
    assert (status, was_spared) == (0, True)
    assert [is_alive(int(pid)) for pid in script.notes("pids")] == [False] * 6
