import json
import signal

import pytest

from tfrobust.core.liveness.status import Mode
from tfrobust.core.supervisor import read_restarts, supervise
from tfrobust.core.supervisor.hangs import Silence
from tfrobust.faults import UsageError

OP_ERROR = "class OpError(Exception): pass\n"


def tf_error(kind, message):
    return f"{OP_ERROR}raise type({kind!r}, (OpError,), {{}})({message})"


@pytest.mark.parametrize(
    ("ending", "status", "starts"),
    [
        ("pass", 0, 1),
        ("raise ValueError('a bug')", 1, 1),
        ("sys.excepthook = lambda *_: None; raise ValueError", 1, 1),
        ("sys.exit('a mistake')", 1, 1),
        ("os._exit(2)", 2, 1),
        ("raise KeyboardInterrupt", 130, 1),
        ("watch.final('limit'); os._exit(7)", 7, 1),
        (OP_ERROR + "raise OpError('shapes differ')", 1, 1),
        (tf_error("UnknownError", "'KeyError: 3'"), 1, 1),
        (tf_error("InvalidArgumentError", "'the device was lost on me'"), 1, 1),
        (tf_error("InternalError", "'Failed to launch a kernel'"), 1, 2),
        (tf_error("UnknownError", "'CUDNN_STATUS_EXECUTION_FAILED'"), 1, 2),
        ("os._exit(1)", 1, 2),
        ("subprocess.run([sys.executable, '-c', '']); os._exit(1)", 1, 2),
        ("sys.exit(3)", 3, 2),
        ("die(signal.SIGSEGV)", 139, 2),
        ("die(signal.SIGKILL)", 137, 2),
        ("raise MemoryError", 1, 2),
        (OP_ERROR + "raise OpError('Collective ops is aborted')", 1, 2),
        ("class UnavailableError(Exception): pass\nraise UnavailableError", 1, 2),
    ],
)
def test_which_endings_are_restarted(script, ending, status, starts):
    assert supervise(script(ending), max_restarts=1) == status
    assert script.starts == starts


def test_a_lost_device_is_named_from_the_end_of_a_long_message(script, tmp_path):
    error = tf_error("InternalError", r"'File a.py\n' * 999 + 'CUDA_ERROR_ECC_UNCORRECTABLE\n]]'")
    assert supervise(script(f"start == 1 or sys.exit()\n{error}"), state_dir=tmp_path) == 0
    [restart] = read_restarts(tmp_path)
    assert restart.cause == "lost its device: CUDA_ERROR_ECC_UNCORRECTABLE"


def test_script_keeps_its_path_and_sitecustomize(script, tmp_path, monkeypatch, capfd):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MARK = 5")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    body = "import sitecustomize; print(sitecustomize.MARK, os.environ['PYTHONPATH'])"
    assert supervise(script(body)) == 0
    assert tuple(capfd.readouterr()) == (f"5 {tmp_path / 'site'}\n", "")


def test_new_checkpoints_renew_the_restarts_and_each_is_recorded(script, tmp_path, capfd):
    command = script("watch.saved(min(start, 3) * 10); watch.beat(start * 11); os.abort()")
    assert supervise(command, max_restarts=1, state_dir=tmp_path / "run") == 134
    restarts = read_restarts(tmp_path / "run")
    assert [(each.step, each.saved_step) for each in restarts] == [(11, 10), (22, 20), (33, 30)]
    assert {each.cause for each in restarts} == {"crashed with SIGABRT"}
    lines = capfd.readouterr().err.splitlines()
    assert len(lines) == script.starts == 4
    assert "SIGABRT" in lines[-1] and "giving up" in lines[-1]


def test_steps_that_were_never_saved_are_no_progress(script, capfd):
    assert supervise(script("watch.beat(start); os._exit(9)"), max_restarts=2) == 9
    assert script.starts == 3
    report = capfd.readouterr().err
    assert "in 0.001 s" in report and "in 0.002 s" in report and "checkpoint_dir" in report


def test_record_of_restarts_passes_over_damage_and_refuses_newer_versions(tmp_path):
    line = {"version": 1, "time": 1.0, "cause": "x", "step": 2, "saved_step": None, "worker": 0}
    (tmp_path / "restarts.jsonl").write_text(json.dumps(line) + '\n{"vers')
    assert [each.step for each in read_restarts(tmp_path)] == [2]
    (tmp_path / "restarts.jsonl").write_text('{"version": 2}')
    with pytest.raises(UsageError, match="newer"):
        read_restarts(tmp_path)


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ("with watch.watching(): time.sleep(100)", "hung"),
        ("die(signal.SIGSTOP)", "was frozen"),
    ],
)
def test_hang_is_restarted(script, tmp_path, trouble, cause):
    command = script(f"if start == 1:\n    {trouble}")
    assert supervise(command, hang_timeout=0.3, state_dir=tmp_path) == 0
    (restart,) = read_restarts(tmp_path)
    assert restart.cause.startswith(cause)


@pytest.mark.parametrize(
    "body", ["time.sleep(1.2)", "with watch.watching(), watch.may_be_slow(): time.sleep(1.2)"]
)
def test_compile_or_plain_script_may_be_silent(script, body):
    assert supervise(script(body), hang_timeout=0.4, max_restarts=0) == 0


def test_bug_in_a_process_that_cannot_exit_ends_the_run(script):
    body = "threading.Thread(target=time.sleep, args=[100]).start(); raise ValueError"
    assert supervise(script(body), hang_timeout=0.3) == 1
    assert script.starts == 1


@pytest.mark.parametrize(
    ("mode", "is_reading", "load", "limit"),
    [
        (Mode.WATCHING, False, 1, 100),
        (Mode.MAY_BE_SLOW, False, 0.01, 1000),
        (Mode.MAY_BE_SLOW, False, 1, 10_000),
        (Mode.MAY_BE_SLOW, True, 0, 100),
        (Mode.MAY_BE_SLOW, True, 1, 1000),
        (Mode.NOT_WATCHING, False, 0, 1000),
        (Mode.NOT_WATCHING, False, 1, None),
        (None, False, 0, None),
    ],
)
def test_how_long_silence_is_allowed(mode, is_reading, load, limit):
    silence = Silence(100, 0)
    hung = []
    for now in range(0, 20_000, 10):
        silence.observe(now, "same", now * load)
        hung += [now - 10] * silence.is_hang(mode, is_reading=is_reading)
    assert min(hung, default=None) == limit


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_cluster_restarts_together_and_blames_the_right_worker(script, tmp_path, number):
    command = script(f"""
        note("configs", json.dumps([start, index, config["cluster"]["worker"]]))
        while start == 1 and len(notes("configs")) < 2:
            time.sleep(0.01)
        if start == 1 and index == 1:
            die({number})
        if start == 1:
            time.sleep(0.5)
            raise type("UnavailableError", (Exception,), {{}})
    """)
    assert supervise(command, workers=2, state_dir=tmp_path) == 0
    configs = sorted(map(json.loads, script.notes("configs")))
    assert [config[:2] for config in configs] == [[1, 0], [1, 1], [2, 0], [2, 1]]
    addresses = configs[0][2]
    assert addresses == configs[1][2] != configs[2][2] and len(set(addresses)) == 2
    assert all(address.startswith("127.0.0.1:") for address in addresses)
    assert [each.worker for each in read_restarts(tmp_path)] == [1]


def test_bug_on_one_worker_is_not_restarted_for_the_peer_it_takes_along(script):
    command = script("""
        if index == 1:
            note("failing", 1)
            raise ValueError
        while not notes("failing"):
            time.sleep(0.01)
        raise type("AbortedError", (Exception,), {})
    """)
    assert supervise(command, workers=2) == 1
    assert script.starts == 1


def test_outside_cluster_is_passed_on(script, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", '{"task": {"index": 3}}')
    assert supervise(script("pass")) == 0
    assert len(script.notes("starts3")) == 1
    with pytest.raises(UsageError, match="TF_CONFIG"):
        supervise(script("pass"), workers=2)
