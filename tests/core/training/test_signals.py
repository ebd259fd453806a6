"""What a run does when it is signalled."""

import os
import signal
import threading

import pytest

from tests.core.training import builders
from tests.core.training.test_resume import At
from tfrobust import fit_robust


class Terminated(Exception):
    pass


@pytest.fixture
def sigterm_raises():
    def leave(*_):
        raise Terminated

    before = signal.signal(signal.SIGTERM, leave)
    yield
    signal.signal(signal.SIGTERM, before)


def send(*numbers):
    return lambda: [signal.raise_signal(number) for number in numbers]


def train(folder, *callbacks, data=None, **options):
    model, batches = builders.dense(), data or (builders.rows(4, n) for n in range(99))
    options = {"steps_per_epoch": 6, "checkpoint_dir": folder, "verbose": 0, **options}
    fit_robust(model, batches, callbacks=callbacks, **options)
    return model


def steps_left(folder, **options):
    counter = At(99)
    train(folder, counter, **options)
    return 99 - counter.left


def test_sigterm_that_comes_twice_is_one_request(tmp_path, sigterm_raises):
    with pytest.raises(Terminated):
        train(tmp_path, At(1, send(signal.SIGTERM, signal.SIGTERM), "on_train_batch_end"))
    assert steps_left(tmp_path) == 4


def test_sigusr1_saves_and_goes_on_unless_the_script_handles_it(tmp_path, capsys):
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)  # `tfrobust train` leaves it ignored.
    seen, calls = [], []
    look = At(2, lambda: seen.append(len(list(tmp_path.glob("*/checkpoint-*")))))
    train(tmp_path / "a", At(1, send(signal.SIGUSR1)), look)
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    assert seen == [1] and "saved after 2 steps" in capsys.readouterr().err
    signal.signal(signal.SIGUSR1, lambda *_: calls.append(1))
    try:
        train(tmp_path / "b", At(1, send(signal.SIGUSR1)))
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    assert calls == [1] and "saved after" not in capsys.readouterr().err


@pytest.mark.parametrize(("stuck", "left"), [("data", 3), ("validation_data", 0)])
@pytest.mark.slow
def test_a_run_that_is_stuck_in_its_loader_answers_ctrl_c(tmp_path, stuck, left):
    release = threading.Event()

    def batches(sticks):
        for number in range(99):
            if sticks and number == 3:
                threading.Timer(2, os.kill, [os.getpid(), signal.SIGINT]).start()
                release.wait(60)
            yield builders.rows(4, number)

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, validation_steps=5, **{stuck: batches(sticks=True)})
    release.set()
    assert steps_left(tmp_path, validation_steps=5, **{stuck: batches(sticks=False)}) == left
