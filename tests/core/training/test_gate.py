"""Under XLA the optimizer's update is gated, and a step that fails still leaves no trace."""

import keras
import numpy as np
import pytest

from tests.core.training.builders import WHOLE_STEPS, assert_same_state, dense, rows, state_of
from tfrobust import fit_robust
from tfrobust.core.training.step import gradient_memory

BASE = keras.optimizers.Optimizer
OPTIMIZERS = {
    name: kind
    for name, kind in vars(keras.optimizers).items()
    if isinstance(kind, type) and issubclass(kind, BASE) and kind is not BASE
    if name not in ("LossScaleOptimizer", "MultiOptimizer")
}
OPTIMIZERS |= {
    "momentum": lambda: keras.optimizers.SGD(momentum=0.9, nesterov=True, weight_decay=0.1),
    "ema": lambda: keras.optimizers.Adam(use_ema=True, amsgrad=True, global_clipnorm=1.0),
    "accumulation": lambda: keras.optimizers.AdamW(gradient_accumulation_steps=2),
    "loss scale": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()),
}
MARKS = {"AdamW": (), "ema": pytest.mark.costly, "accumulation": pytest.mark.costly}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=MARKS.get(n, pytest.mark.slow)) for n in OPTIMIZERS]
)
def test_a_failed_step_changes_no_bit_and_the_others_are_those_of_keras(name):
    (x, y), states = rows(24), []
    model, reference = (dense(optimizer=OPTIMIZERS[name](), jit_compile=True) for _ in "ab")
    options = {"batch_size": 4, "shuffle": False, "verbose": 0}
    reference.fit(np.delete(x, range(12, 16), 0), np.delete(y, range(12, 16)), **options)
    x[13] = np.nan
    spy = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda step, logs: states.append(state_of(model))
    )
    history = fit_robust(model, x, y, policy=WHOLE_STEPS, callbacks=[spy], **options)
    assert [(fault.code, fault.step) for fault in history.faults] == [("non_finite", 3)]
    np.testing.assert_equal(states[3], states[4])
    assert_same_state(model, reference, tolerance=1e-4)


@pytest.mark.costly
def test_the_memory_of_large_gradients_is_no_part_of_the_state(tmp_path, monkeypatch):
    monkeypatch.setattr(gradient_memory, "_LEAST_ELEMENTS", 1)
    hold, memories = gradient_memory.GradientMemory.hold, []
    monkeypatch.setattr(
        gradient_memory.GradientMemory, "hold", lambda own, g: memories.append(own) or hold(own, g)
    )
    (x, y), options = rows(24), {"batch_size": 4, "shuffle": False, "verbose": 0}
    whole, first, resumed = (dense(jit_compile=True) for _ in "abc")
    x[13] = np.nan
    history = fit_robust(whole, x, y, policy=WHOLE_STEPS, epochs=2, **options)
    assert [fault.code for fault in history.faults][:1] == ["non_finite"]
    held = list(memories[0]._variables.values())
    assert [each.shape for each in held] == [each.shape for each in whole.trainable_variables]
    assert all(each.numpy().any() for each in held)

    fit_robust(first, x, y, policy=WHOLE_STEPS, checkpoint_dir=tmp_path, **options)
    monkeypatch.undo()
    fit_robust(resumed, x, y, policy=WHOLE_STEPS, checkpoint_dir=tmp_path, epochs=2, **options)
    assert_same_state(resumed, whole, tolerance=1e-5)
