"""On clean data, `fit_robust` gives what `Model.fit` gives."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.core.training import builders
from tests.core.training.builders import compiled, make_model
from tfrobust import fit_robust

X, Y = builders.arrays(22)
VALIDATION = builders.arrays(6, seed=5)


def slices():
    return tf.data.Dataset.from_tensor_slices((X, Y))


class Batches(keras.utils.PyDataset):
    def __init__(self, **options):
        super().__init__(**options)
        self.random, self.order = np.random.default_rng(3), np.arange(20)

    def __len__(self):
        return 5

    def __getitem__(self, index):
        rows = self.order[4 * index : 4 * index + 4]
        return X[rows], Y[rows]

    def on_epoch_end(self):
        self.random.shuffle(self.order)


def endless():
    yield from itertools.cycle(builders.batches())


def flip(image, label):
    return tf.image.random_flip_left_right(image, seed=2), label


INPUTS = {
    "arrays": lambda: {"x": X, "y": Y, "batch_size": 8, "validation_split": 0.2},
    "weighted arrays": lambda: {
        "x": X.astype("float64"),
        "y": Y,
        "sample_weight": np.linspace(0, 2, 22),
        "shuffle": False,
        "steps_per_epoch": 3,
        "validation_data": (*VALIDATION, np.arange(6.0)),
        "validation_batch_size": 4,
        "validation_freq": 2,
    },
    "class weights": lambda: {"x": X, "y": Y, "class_weight": {0: 3, 2: 0.5}, "initial_epoch": 1},
    "shuffled data set": lambda: {
        "x": slices().shuffle(22, seed=1).map(flip).batch(4).prefetch(1),
        "validation_data": slices().shuffle(22, seed=2).map(flip).batch(4),
        "validation_steps": 2,
        "class_weight": {1: 2, 2: 1},
    },
    "repeated data set": lambda: {
        "x": slices().map(flip).shuffle(9, seed=1).repeat().batch(4, drop_remainder=True),
        "steps_per_epoch": 4,
        "validation_data": slices().batch(5),
        "validation_freq": [1, 3],
    },
    "data set of unknown length": lambda: {
        "x": slices().shuffle(22, seed=1).filter(lambda _, label: label > 0).batch(4)
    },
    "finite data set in steps": lambda: {"x": slices().batch(4), "steps_per_epoch": 4},
    "PyDataset": lambda: {"x": Batches(), "validation_data": Batches(), "class_weight": {0: 2}},
    "PyDataset in threads": lambda: {"x": Batches(workers=2), "shuffle": False},
    "generator": lambda: {"x": endless(), "steps_per_epoch": 6},
}


ORDER_IS_NEW = ("data set of unknown length", "PyDataset")


def both(make, arguments, epochs=3):
    """Trains two equal models, and asserts that they end alike."""
    expected = make()
    expected_history = expected.fit(epochs=epochs, verbose=0, **arguments())
    model = make()
    history = fit_robust(model, epochs=epochs, verbose=0, **arguments())
    assert isinstance(history, keras.callbacks.History) and history is model.history
    assert history.faults == []
    assert history.params == expected_history.params
    builders.assert_same_history(history, expected_history)
    builders.assert_same_state(model, expected)
    return history


pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True`", "ignore:Your input ran out")


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.sampled(6)
def test_inputs(kind):
    if kind in ORDER_IS_NEW and tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16):
        pytest.skip("this input is shuffled in the order of Keras 3.16 and later")
    both(make_model, INPUTS[kind])


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.stack = builders.layers()

    def call(self, x, training=False):
        for layer in self.stack:
            x = layer(x)
        self.add_loss(0.01 * keras.ops.mean(x**2))
        return x


class TwoOptimizers(keras.Model):
    def __init__(self):
        super().__init__()
        self.body = keras.Sequential([keras.Input((4, 4, 2)), *builders.layers()])
        self.critic = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        self.tracker = keras.metrics.Mean(name="body_loss")
        self.built = True

    def compile(self):
        super().compile()
        self.first, self.second = keras.optimizers.Adam(0.01), keras.optimizers.RMSprop(0.01)

    def train_step(self, data):
        for part, optimizer, goal in ((self.critic, self.first, 0), (self.body, self.second, 1)):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self.critic(self.body(data[0], training=True)) - goal) ** 2)
            optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
        self.tracker.update_state(loss)
        return {"body_loss": self.tracker.result(), "last_loss": loss}


def seeded(build):
    def make():
        keras.utils.set_random_seed(1)
        return build()

    return make


def two_optimizers():
    model = TwoOptimizers()
    model.compile()
    return model


def float16():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        return make_model()
    finally:
        keras.mixed_precision.set_global_policy("float32")


MODELS = {
    "subclassed": seeded(lambda: compiled(Subclassed())),
    "two optimizers": seeded(two_optimizers),
    "eager": lambda: make_model(run_eagerly=True),
    "steps per execution": lambda: make_model(steps_per_execution=4),
    "float16": float16,
    "accumulation": lambda: make_model(
        optimizer=keras.optimizers.Adam(0.01, gradient_accumulation_steps=4)
    ),
    "EMA": lambda: make_model(optimizer=keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5)),
}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.sampled(6)
def test_models(kind):
    validation = None if kind == "two optimizers" else VALIDATION
    both(MODELS[kind], lambda: {"x": slices().batch(4), "validation_data": validation}, epochs=2)


@pytest.mark.parametrize("kind", ["two optimizers", "accumulation", "float16"])
@pytest.mark.sampled(3)
def test_a_bad_first_batch_leaves_no_trace_in_these_models(kind):
    good = builders.batches()
    expected, model = MODELS[kind](), MODELS[kind]()
    expected.fit(builders.dataset_of(good), verbose=0)
    data = builders.dataset_of([builders.spoil(good[0], "nan"), *good])
    history = fit_robust(model, data, policy=builders.WHOLE_STEPS)
    assert [fault.code for fault in history.faults] == ["non_finite"]
    builders.assert_same_state(model, expected)


def test_a_functional_model_with_dicts_of_inputs_and_outputs():
    def build():
        inputs = {
            "image": keras.Input((4, 4, 2), name="image"),
            "extra": keras.Input((1,), name="extra"),
        }
        joined = keras.layers.Concatenate()(
            [keras.layers.Flatten()(inputs["image"]), inputs["extra"]]
        )
        outputs = {name: keras.layers.Dense(1, name=name)(joined) for name in "ab"}
        model = keras.Model(inputs, outputs)
        model.compile("adam", {"a": "mse", "b": "mae"}, loss_weights={"a": 1, "b": 2})
        return model

    target = Y[:, None].astype("float32")
    data = {"image": X, "extra": target}, {"a": target, "b": -target}
    both(seeded(build), lambda: {"x": data[0], "y": data[1], "batch_size": 11}, epochs=2)


class Spy(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.calls = []
        for stage, edge in itertools.product(
            ("train", "test", "epoch", "train_batch", "test_batch"), ("begin", "end")
        ):
            name = f"on_{stage}_{edge}"
            setattr(self, name, self.recorder(name, numbered=stage not in ("train", "test")))

    def recorder(self, name, numbered):
        def record(*arguments, **keywords):
            arguments = [*arguments, *keywords.values()]
            logs = {key: round(value, 5) for key, value in arguments[-1].items()}
            self.calls.append((name, arguments[0] if numbered else None, logs))

        return record


@pytest.mark.parametrize("group", [1, 4])
@pytest.mark.sampled(2)
def test_hooks_come_in_the_same_order_with_the_same_logs(group):
    spies = []

    def arguments():
        spies.append(Spy())
        return {
            "x": slices().batch(4),
            "validation_data": slices().batch(4),
            "callbacks": spies[-1:],
        }

    both(lambda: make_model(steps_per_execution=group), arguments, epochs=2)
    assert len(spies[0].calls) > 20
    assert spies[1].calls == spies[0].calls


def test_keras_callbacks(tmp_path):
    folders = iter([tmp_path / "fit", tmp_path / "robust"])

    def arguments():
        folder = next(folders)
        folder.mkdir()
        callbacks = [
            keras.callbacks.SwapEMAWeights(swap_on_epoch=True),
            keras.callbacks.EarlyStopping(patience=3, min_delta=10, restore_best_weights=True),
            keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=10),
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            keras.callbacks.ModelCheckpoint(
                folder / "best.weights.h5", save_best_only=True, save_weights_only=True
            ),
            keras.callbacks.CSVLogger(folder / "log.csv"),
            keras.callbacks.TerminateOnNaN(),
            keras.callbacks.TensorBoard(folder / "board"),
            keras.callbacks.BackupAndRestore(folder / "backup"),
        ]
        return {"x": X, "y": Y, "validation_data": VALIDATION, "callbacks": callbacks}

    def make():
        return builders.built_model(optimizer=keras.optimizers.Adam(0.01, use_ema=True))

    assert both(make, arguments, epochs=9).epoch == [0, 1, 2, 3]
    logs = [np.genfromtxt(tmp_path / side / "log.csv", delimiter=",") for side in ("robust", "fit")]
    np.testing.assert_allclose(*logs, rtol=1e-6)
    assert (tmp_path / "robust/best.weights.h5").exists()
    assert list((tmp_path / "robust/board/validation").iterdir())
    assert not (tmp_path / "robust/backup").exists()


def test_backup_and_restore_sets_the_first_epoch_of_one_call_only(tmp_path):
    def crash(epoch, logs):
        if epoch == 2:
            raise RuntimeError("planted")

    model, backup = builders.built_model(), keras.callbacks.BackupAndRestore(tmp_path / "backup")
    killer = keras.callbacks.LambdaCallback(on_epoch_begin=crash)
    with pytest.raises(RuntimeError, match="planted"):
        fit_robust(model, X, Y, epochs=4, callbacks=[backup, killer], verbose=0)
    assert fit_robust(model, X, Y, epochs=4, callbacks=[backup], verbose=0).epoch == [2, 3]
    assert fit_robust(model, X, Y, verbose=0).epoch == [0]


def test_a_first_short_epoch_does_not_cap_the_later_ones():
    lengths = iter([2, 5, 5])
    signature = tf.TensorSpec((None, 4, 4, 2)), tf.TensorSpec((None,), tf.int32)
    dataset = tf.data.Dataset.from_generator(
        lambda: builders.batches()[: next(lengths)], output_signature=signature
    )
    history = fit_robust(make_model(), dataset, epochs=3, verbose=0)
    assert [counts.steps for counts in history.counts] == [2, 5, 5]
