import types

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfrobust import LearnerConfig
from tfrobust.core.training.distribute.cluster import Cluster
from tfrobust.segmentation.learner.callbacks import run_clock as clocks
from tfrobust.segmentation.learner.callbacks import schedule
from tfrobust.segmentation.learner.callbacks.best_model import BestModel
from tfrobust.segmentation.learner.callbacks.progress_bar import ProgressBar


@pytest.fixture
def clock(monkeypatch):
    now = types.SimpleNamespace(seconds=0.0)
    stand_in = types.SimpleNamespace(monotonic=lambda: now.seconds, time=lambda: now.seconds)
    monkeypatch.setattr(clocks, "time", stand_in)
    return now


def run(config, clock, *, steps, state=None, began=None):
    """Returns the rate of each step, in epochs of ten steps of a second each."""
    run_clock = clocks.RunClock(config, Cluster(tf.distribute.get_strategy()), 10, began)
    hooks, rates = (run_clock, schedule.Schedule(config, run_clock, 1.0, None)), []
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.stop_training = False
    for hook in hooks:
        hook.set_model(model)
    run_clock.on_train_begin()
    if state:
        run_clock.set_state(state)
    while len(rates) < steps and not model.stop_training:
        epoch, step = divmod(len(rates), 10)
        run_clock.on_epoch_begin(epoch)
        for hook in hooks:
            hook.on_train_batch_begin(step)
        rates.append(float(model.optimizer.learning_rate))
        clock.seconds += 1
        run_clock.on_train_batch_end(step)
    return rates, run_clock


@pytest.mark.parametrize("length", [{"epochs": 6}, {"minutes": 1}, {"steps": 60}])
def test_the_rate_warms_up_and_decays_until_the_run_ends(clock, length):
    rates, _ = run(LearnerConfig(warmup=0.1, **length), clock, steps=60)
    peak = int(np.argmax(rates))
    assert peak in (6, 7)
    assert max(rates[0], rates[-1]) < 0.03
    assert rates[peak:] == sorted(rates[peak:], reverse=True)


def test_a_schedule_by_epoch_is_level_within_each(clock):
    rates, _ = run(LearnerConfig(epochs=3, warmup=0, schedule_by="epoch"), clock, steps=30)
    assert rates == np.repeat(sorted(set(rates), reverse=True), 10).tolist()


def test_the_time_spent_outlasts_a_restart_and_the_pause_does_not_count(clock):
    config = LearnerConfig(minutes=1)
    state = run(config, clock, steps=45)[1].get_state()
    clock.seconds += 1000
    assert len(run(config, clock, steps=99, state=state)[0]) == 15


@pytest.mark.parametrize(("minutes", "start_up", "steps"), [(1, 30, 60), (2, 30, 90), (2, 200, 31)])
def test_from_two_minutes_up_the_start_counts_but_leaves_time_to_train(
    clock, minutes, start_up, steps
):
    clock.seconds = 1 + start_up
    assert len(run(LearnerConfig(minutes=minutes), clock, steps=999, began=1)[0]) == steps


def timed(minutes, clock, make, seconds_of, steps):
    """Runs steps of a first epoch past a run's clock and one more callback."""
    cluster = Cluster(tf.distribute.get_strategy())
    run_clock = clocks.RunClock(LearnerConfig(minutes=minutes), cluster, 10**6, began=1e-9)
    counts = types.SimpleNamespace(samples=0)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.stop_training, model.history = False, types.SimpleNamespace(counts=[counts])
    hooks = run_clock, make(run_clock)
    for hook in hooks:
        hook.set_model(model)
    run_clock.on_train_begin()
    while counts.samples < steps and not model.stop_training:
        run_clock.on_train_batch_begin(counts.samples)
        clock.seconds += seconds_of(counts.samples)
        counts.samples += 1
        for hook in hooks:
            hook.on_train_batch_end(counts.samples - 1, {})
    return run_clock


def test_the_estimate_of_the_steps_leaves_out_compiling_and_validation(clock, capsys):
    timed(2, clock, ProgressBar, lambda step: {0: 10, 5: 20}.get(step, 0.25), 100)
    assert capsys.readouterr().err.count("A step takes 0.25 s, so about 360 will fit") == 1


@pytest.mark.parametrize(("validated", "end"), [(90, 90), (0, 120)])
def test_a_budget_that_ends_in_the_first_epoch_keeps_time_to_validate(clock, validated, end):
    pairs = {"val": [types.SimpleNamespace(height=8, width=8)] * validated, "test": []}
    parts = dict.fromkeys(("model", "network", "scoring", "every", "folder"))
    parts |= {"data": types.SimpleNamespace(pairs=pairs.get), "pixels": 64}
    run_clock = timed(2, clock, lambda own: BestModel(clock=own, **parts), lambda _: 1, 1000)
    assert run_clock.seconds == pytest.approx(end, abs=1)
