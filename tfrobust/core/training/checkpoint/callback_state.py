"""What callbacks remember, so that a resumed run decides as the first one would have."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import keras

from tfrobust.core.training.keras_private import CALLBACK_STATE

Callbacks = Sequence[keras.callbacks.Callback]


class StatefulCallback(keras.callbacks.Callback):
    """A callback whose state is part of each checkpoint.

    Attributes:
        state_key: What checkpoints know it by, if not by the name of its class. Never change it.
        tolerates_lag: Whether `on_train_batch_end` may come after later steps have begun.
    """

    state_key: ClassVar[str | None] = None
    tolerates_lag: ClassVar[bool] = False

    def get_state(self) -> dict[str, Any]:
        """Returns JSON values and NumPy arrays, nested."""
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        """Takes back what `get_state` returned. Called after `on_train_begin`."""

    def goal(self) -> Any:
        """Returns a JSON value. A run that a callback has ended goes on only if this changes."""
        return None

    def on_rewind(self) -> None:
        """Called when a run that diverged has gone back, and its metrics have been reset."""


def states_of(callbacks: Callbacks) -> dict[str, Any]:
    """Returns the state of each callback that has one."""
    states = {}
    for name, callback in _named(callbacks):
        if _has_own_state(callback):
            states[name] = copy.deepcopy(callback.get_state())
        elif attributes := _attributes(callback):
            states[name] = {attribute: getattr(callback, attribute) for attribute in attributes}
    return states


def restore_states(callbacks: Callbacks, states: dict[str, Any]) -> None:
    """Gives each callback the state that was saved for its class and place."""
    for name, callback in _named(callbacks):
        if name in states and _has_own_state(callback):
            callback.set_state(copy.deepcopy(states[name]))
        elif name in states:
            for attribute in set(_attributes(callback)) & set(states[name]):
                setattr(callback, attribute, states[name][attribute])


def replay_epochs(callbacks: Callbacks, epochs: Sequence[tuple[int, dict[str, Any]]]) -> None:
    """Repeats the ended epochs to the callbacks that list them, and have started afresh."""
    for callback in callbacks:
        rewrites = isinstance(callback, keras.callbacks.CSVLogger) and not callback.append
        if rewrites or isinstance(callback, keras.callbacks.History):
            for epoch, logs in epochs:
                callback.on_epoch_end(epoch, dict(logs))


def goals_of(callbacks: Callbacks) -> list[Any]:
    """Returns what decides when the callbacks end a run."""
    goals = []
    for name, callback in _named(callbacks):
        if isinstance(callback, StatefulCallback):
            goals.append([name, callback.goal()])
        elif isinstance(callback, keras.callbacks.EarlyStopping):
            goals.append([name, callback.patience])
        elif not isinstance(callback, keras.callbacks.ProgbarLogger):
            goals.append([name, None])
    return goals


@contextlib.contextmanager
def never_best(callbacks: Callbacks, logs: dict[str, Any]) -> Iterator[None]:
    """Keeps a NaN score from counting as the best, which Keras allows while there is no other."""
    fresh = [
        callback
        for callback in callbacks
        if "best" in _attributes(callback)
        and callback.best is None
        and isinstance(score := logs.get(callback.monitor), float)
        and math.isnan(score)
    ]
    for callback in fresh:
        callback.best = math.nan
    yield
    for callback in fresh:
        callback.best = None


def _has_own_state(callback: keras.callbacks.Callback) -> bool:
    return all(callable(getattr(callback, name, None)) for name in ("get_state", "set_state"))


def _attributes(callback: keras.callbacks.Callback) -> list[str]:
    known = (names for kind, names in CALLBACK_STATE.items() if isinstance(callback, kind))
    return [name for name in next(known, ()) if name in vars(callback)]


def _named(callbacks: Callbacks) -> Iterator[tuple[str, keras.callbacks.Callback]]:
    names = [getattr(each, "state_key", None) or type(each).__name__ for each in callbacks]
    for place, callback in enumerate(callbacks):
        yield f"{names[place]} {names[:place].count(names[place])}", callback
