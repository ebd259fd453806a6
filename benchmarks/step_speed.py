"""What the transaction costs: whole epochs of `fit_robust` against those of a peer.

Both train at once, on two threads that take turns of one epoch, so no hook runs between steps.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from benchmarks.timing import Comparison
from tfrobust import FaultLog, fit_robust

Side = Callable[..., Any]


class Turns(keras.callbacks.Callback):
    """Hands over to the other side after each epoch, and times its own."""

    def __init__(self, own: threading.Semaphore, other: threading.Semaphore) -> None:
        super().__init__()
        self.seconds: list[float] = []
        self.own, self.other = own, other

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.seconds.append(time.perf_counter() - self._start)
        self.other.release()
        self.own.acquire()


def measure(work: str, ours: Side, peer: Side, rounds: int) -> Any:
    """Prints the ratio from the second epoch on, and returns our history."""
    first, second = threading.Semaphore(1), threading.Semaphore(0)
    own, peers = Turns(first, second), Turns(second, first)

    def train(side: Side, turns: Turns) -> Any:
        turns.own.acquire()
        try:
            return side(epochs=rounds + 1, verbose=0, callbacks=[turns])
        finally:
            turns.other.release(10**6)

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        other = thread.submit(train, peer, peers)
        history = train(ours, own)
        other.result()
    Comparison(own.seconds[1:], peers.seconds[1:]).report(work, as_time=True)
    return history


def mlp(*widths: int, **options: Any) -> keras.Model:
    hidden = [keras.layers.Dense(width, activation="relu") for width in widths]
    model = keras.Sequential([keras.Input((32,)), *hidden, keras.layers.Dense(10)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), **options)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    random = np.random.default_rng(0)
    x, y = random.normal(size=(32_000, 32)).astype("float32"), random.integers(10, size=32_000)

    sides = (
        functools.partial(fit, mlp(64, steps_per_execution=32), x, y, batch_size=32)
        for fit in (fit_robust, keras.Model.fit)
    )
    measure("A tiny MLP with steps_per_execution=32", *sides, rounds)

    poisoned, bad = x.copy(), random.choice(len(x), len(x) // 100, replace=False)
    poisoned[bad] = np.nan
    for work, widths in ("a tiny MLP", [64]), ("an MLP of 0.5M weights", [512] * 3):
        sides = (
            functools.partial(
                fit_robust, mlp(*widths), each, y, batch_size=64, fault_log=FaultLog(echo=False)
            )
            for each in (poisoned, x)
        )
        history = measure(f"1% poisoned rows against none, {work}", *sides, rounds)
        assert sorted(fault.item for fault in history.faults) == sorted(bad)
        assert {counts.samples for counts in history.counts} == {len(x) - len(bad)}


if __name__ == "__main__":
    main()
