"""In every epoch, the samples used and the samples dropped are the samples of that epoch.

`TFROBUST_PIPELINES=2000` runs the property test at length.
"""

import itertools
import os

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.core.guards.test_batch_loader import Numbers
from tfrobust import FaultLog, FaultPolicy, TooManyFaults, evaluate_robust, fit_robust, guarded_map
from tfrobust.core.guards import guarded_batches

Dataset = tf.data.Dataset
ANY_NUMBER = FaultPolicy(max_fault_fraction=1, spike_factor=None)
EPOCHS = 3


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """For each number, a file that holds it, one that holds two, one with none, and no file."""
    folder = tmp_path_factory.mktemp("numbers")
    for number in range(80):
        for kind, text in (("good", f"{number}"), ("long", "1 2"), ("text", "x")):
            (folder / f"{number}-{kind}.txt").write_text(text)
    return lambda count, bad: [str(folder / f"{n}-{bad.get(n, 'good')}.txt") for n in range(count)]


def linear():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=False)
    return model


def load(path):
    return tf.strings.to_number(tf.strings.split(tf.io.read_file(path)))


def load_one(path):
    return tf.ensure_shape(load(path), [1])


def fit(data, **options):
    options = {"epochs": EPOCHS, "policy": ANY_NUMBER, "fault_log": FaultLog(echo=False)} | options
    return fit_robust(linear(), data, verbose=0, **options)


def counts_of(history):
    return [(each.samples, each.dropped_samples) for each in history.counts]


def two_halves(paths):
    halves = (Dataset.from_tensor_slices(each).map(load_one) for each in (paths[:9], paths[9:]))
    return Dataset.concatenate(*halves)


slices = Dataset.from_tensor_slices
LOADERS = {
    "map": lambda paths: slices(paths).map(load_one),
    "parallel": lambda paths: slices(paths).shuffle(30).map(load_one, tf.data.AUTOTUNE),
    "open shape": lambda paths: slices(paths).map(load),
    "guarded_map": lambda paths: guarded_map(slices(paths), load_one),
    "interleave": lambda paths: slices(paths).interleave(
        lambda path: Dataset.from_tensors(path).map(load_one), 3
    ),
    "zip": lambda paths: Dataset.zip(slices(paths).map(load_one), Dataset.range(len(paths))).map(
        lambda value, _: value
    ),
    "concatenate": two_halves,
}
ANYWHERE = {
    "shuffle": lambda dataset: dataset.shuffle(25),
    "cache": lambda dataset: dataset.cache(),
    "prefetch": lambda dataset: dataset.prefetch(20),
    "filter": lambda dataset: dataset.filter(lambda value: tf.reduce_all(value >= 0)),
    "map": lambda dataset: dataset.map(lambda value: tf.debugging.check_numerics(value, "")),
}
AFTER_BATCH = {
    **ANYWHERE,
    "unbatch": lambda dataset: dataset.unbatch().shuffle(9).batch(5),
    "rebatch": lambda dataset: dataset.rebatch(7),
}


def drawn_faults(random, count):
    bad = {*random.choice(count, random.integers(8)).tolist()}
    if random.random() < 0.4:  # A run of them, which may reach the end.
        start = random.integers(20, count)
        bad |= {*range(start, min(start + random.integers(1, 20), count))}
    return {number: random.choice(["text", "text", "absent", "long"]) for number in sorted(bad)}


def walked(count, bad, samples):
    """Returns the counts of each epoch that takes `samples` good ones from an endless order."""
    order, epochs = itertools.cycle(range(count)), []
    for _ in range(EPOCHS):
        used = dropped = 0
        while used < samples:
            is_bad = next(order) in bad
            used, dropped = used + (not is_bad), dropped + is_bad
        epochs.append((used, dropped))
    return epochs


@pytest.mark.parametrize("seed", range(int(os.environ.get("TFROBUST_PIPELINES", "9"))))
@pytest.mark.sampled(5)
def test_each_epoch_adds_up_whatever_the_pipeline(files, seed, tmp_path):
    random = np.random.default_rng(seed)
    count, size = int(random.integers(30, 80)), int(random.choice([2, 4, 7, 16, 20]))
    bad, loader = drawn_faults(random, count), random.choice(list(LOADERS))
    before, after = (
        list(random.choice(list(each), random.integers(3))) for each in (ANYWHERE, AFTER_BATCH)
    )
    kind = ("passes", "laps of batches", "laps of samples")[seed % 3]
    if kind == "laps of samples":  # The order must be known, to say what falls in each epoch.
        loader = loader.replace("parallel", "map")
        before, after = (
            [n for n in each if n in ("prefetch", "filter", "map")] for each in (before, after)
        )
    if kind == "laps of batches":  # A long run of losses at a lap's end falls in the next lap.
        count = max(count // (window := size * -(-16 // size)), 2) * window
        bad = dict.fromkeys(sorted({number % count for number in bad})[:12], "text")
    if loader == "open shape":  # Only a few, since the usual shape is found by a vote.
        bad = {n: "text" if each == "long" and n % 4 else each for n, each in bad.items()}
    print(count, size, bad, loader, before, after, kind)

    def pipeline(is_endless):
        # As in a new process. Under an earlier global seed, each new shuffle would get another.
        tf.random.set_seed(seed if seed % 2 else None)
        dataset = LOADERS[loader](files(count, bad))
        for name in before:
            dataset = ANYWHERE[name](dataset)
        dataset = (dataset.repeat() if is_endless and "samples" in kind else dataset).batch(size)
        for name in after:
            dataset = AFTER_BATCH[name](dataset)
        dataset = dataset.repeat() if is_endless and "batches" in kind else dataset
        return dataset.map(lambda values: (values, values)).prefetch(3)

    good, steps = count - len(bad), None
    expected = [(good, len(bad))] * EPOCHS
    if kind == "laps of batches":
        sizes = [{"unbatch": 5, "rebatch": 7}.get(name) for name in after]
        steps = -(-good // [size, *filter(None, sizes)][-1])
    elif kind == "laps of samples":
        steps = int(random.integers(1, 9))
        expected = walked(count, bad, steps * size)
    options = {"steps_per_epoch": steps}
    if random.random() < 0.4:
        ends, last = itertools.count(), random.integers(EPOCHS * (steps or good // 20 or 1) - 1)

        def kill(batch, logs):
            if next(ends) == last + 1:
                raise Killed

        options |= {"checkpoint_dir": tmp_path, "checkpoint_every": 1}
        killer = keras.callbacks.LambdaCallback(on_train_batch_begin=kill)
        with pytest.raises(Killed):
            fit(pipeline(True), validation_data=pipeline(False), callbacks=[killer], **options)
        options["callbacks"] = [keras.callbacks.LambdaCallback()]

    history = fit(pipeline(True), validation_data=pipeline(False), **options)

    assert counts_of(history) == expected
    validation = [(each.validation_samples, each.validation_dropped) for each in history.counts]
    assert validation == [(good, len(bad))] * EPOCHS


def pairs(files, count, bad):
    loaded = slices(files(count, dict.fromkeys(bad, "text"))).map(load_one)
    return loaded.map(lambda value: (value, value))


def test_what_is_read_ahead_and_never_used_is_not_counted(files):
    batches = pairs(files, 60, [2, 14, 50]).batch(4).prefetch(20)
    history = fit(batches.take(3), validation_data=batches, validation_steps=4)
    assert counts_of(history) == [(12, 1)] * EPOCHS
    assert [each.validation_dropped for each in history.counts] == [2] * EPOCHS


@pytest.mark.costly
def test_a_loss_in_a_remainder_or_before_a_file_cache_is_counted(files, tmp_path, capsys):
    assert counts_of(fit(pairs(files, 20, [1, 18]).batch(8, True))) == [(16, 2)] * EPOCHS
    for is_filled in (False, True):
        cached = pairs(files, 20, [1, 19]).cache(str(tmp_path / "cache"))
        assert counts_of(fit(cached.batch(8))) == [(18, 2)] * EPOCHS
        assert ("holds 18 of 20 samples" in capsys.readouterr().err) == is_filled


def test_the_losses_of_our_own_loader_go_with_its_batches():
    batches = guarded_batches(Numbers(20, bad={1, 2, 19}), 4).map(lambda _, n: (n[:, None],) * 2)
    endless = batches.cache().shuffle(5).repeat().prefetch(9)
    assert counts_of(fit(endless, steps_per_epoch=5)) == [(17, 3)] * EPOCHS


def broken_stream(count, rows):
    for number in range(count):
        yield (np.full((*rows, 1), number, "float32"),) * 2
    raise OSError("planted")


def test_a_score_from_a_generator_that_raised_says_so(capsys):
    for count in (1, 5):
        result = evaluate_robust(linear(), broken_stream(count, [4]), steps=8, verbose=0)
        assert (result.samples, result.dropped) == (4 * count, 32 - 4 * count)
    result = evaluate_robust(linear(), broken_stream(5, [4]), verbose=0)
    assert (result.samples, result.dropped) == (20, 4)
    data, log = np.zeros((8, 1)), FaultLog()
    fit(
        data,
        y=data,
        epochs=1,
        validation_data=broken_stream(2, [4]),
        validation_steps=8,
        fault_log=log,
    )
    said = capsys.readouterr().err
    assert "left out 24 of 32 validation samples (an estimate" in said and "repeat()" not in said
    assert "Scored 20 samples, and dropped 4 (an estimate" in said


def test_a_stream_that_raises_says_how_far_it_came():
    spec = (tf.TensorSpec([1]),) * 2
    stream = Dataset.from_generator(lambda: broken_stream(9, []), output_signature=spec)
    history = fit(stream.shuffle(20).batch(4).prefetch(2))
    assert counts_of(history) == [(9, 1)] * EPOCHS
    assert ["ended after 9 samples" in fault.message for fault in history.faults] == [True]


def test_many_samples_of_another_shape_are_not_taken_for_damage(files):
    def varied(odd):
        paths = files(80, dict.fromkeys(range(1, 8 * odd, 8), "long"))
        return slices(paths).map(load).batch(4).map(lambda values: (values, values))

    assert counts_of(fit(varied(9), policy=None)) == [(71, 9)] * EPOCHS
    with pytest.raises(TooManyFaults, match=r"(?s)10 of 80 samples do not have.*padded_batch"):
        fit(varied(10), policy=None)
