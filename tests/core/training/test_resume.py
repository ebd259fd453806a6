"""A run that is stopped and started again ends as an undisturbed one does."""

import errno
import json
import os
import shutil
import signal
import threading

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf

from tests.core.guards.files import decode, empty, write_image, write_pairs
from tests.core.training import builders
from tests.core.training.builders import make_model
from tests.core.training.test_parity import Batches, endless
from tfrobust import UsageError, fit_robust
from tfrobust.core.storage import StorageError
from tfrobust.core.training import variables
from tfrobust.core.training.adapters.arrays import ArrayAdapter
from tfrobust.core.training.checkpoint import folder as checkpoint_folder
from tfrobust.core.training.checkpoint import values, zip_file
from tfrobust.core.training.checkpoint.description import Mismatch

Dataset = tf.data.Dataset


class Crash(Exception):
    pass


class At(keras.callbacks.Callback):
    """Calls `action` before the n-th batch of the process."""

    def __init__(self, step, action=None, hook="on_train_batch_begin"):
        super().__init__()
        self.left, self.action, self.fired = step, action, False
        setattr(self, hook, self.count)

    def count(self, batch, logs=None):
        self.left -= 1
        if self.left == -1:
            self.fired = True
            if self.action is None:
                raise Crash
            self.action()


def pipeline(count=14, seed=1):
    images, labels = builders.arrays(count)
    images[3] = np.nan

    def load(number):
        tf.debugging.assert_none_equal(number, tf.constant(5, tf.int64))
        return tf.image.random_flip_up_down(tf.gather(images, number), 3), tf.gather(labels, number)

    return Dataset.range(count).shuffle(count, seed=seed).map(load).batch(4)


def train(folder, *callbacks, make=make_model, data=None, **options):
    model = make()
    arguments = data() if data else {"x": pipeline(), "validation_data": builders.arrays(6, seed=2)}
    options = {"epochs": 2, "checkpoint_every": 1, "verbose": 0, **arguments, **options}
    schedule = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.5)
    return model, fit_robust(
        model, checkpoint_dir=folder, callbacks=[schedule, *callbacks], **options
    )


def crash(folder, step, *callbacks, **options):
    with pytest.raises(Crash):
        train(folder, At(step), *callbacks, **options)


def assert_identical(run, reference):
    builders.assert_same_state(run[0], reference[0], tolerance=0)
    builders.assert_same_history(run[1], reference[1], tolerance=0)
    faults = [
        [(f.code, f.epoch, f.step) for f in each[1].faults if f.stage != "checkpoint"]
        for each in (run, reference)
    ]
    assert faults[0] == faults[1]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The reference run, and a copy of its checkpoint folder before each step."""
    root = tmp_path_factory.mktemp("resume")
    copies = []

    def copy(batch, logs):
        copies.append(shutil.copytree(root / "run", root / str(len(copies))))

    run = train(root / "run", keras.callbacks.LambdaCallback(on_train_batch_begin=copy))
    assert sorted(f.code for f in run[1].faults) == ["input_error", "non_finite"]
    assert "element 5 (5): assertion failed" in str(run[1].faults)
    return run, [*copies, root / "run"]


@pytest.mark.parametrize("step", range(1, 9))
@pytest.mark.sampled(5)
def test_resuming_at_every_step(undisturbed, step, tmp_path):
    reference, folders = undisturbed
    counter = At(99)
    run = train(shutil.copytree(folders[step], tmp_path / "run"), counter)
    assert_identical(run, reference)
    assert 99 - counter.left == 8 - step
    assert run[1].counts == reference[1].counts


def with_a_random_layer():
    flip = keras.layers.RandomFlip(seed=1)
    return {"x": pipeline().map(lambda images, labels: (flip(images), labels))}


INPUTS = {
    "random layer": with_a_random_layer,
    "repeated": lambda: {"x": pipeline().repeat(), "steps_per_epoch": 3},
    "arrays": lambda: dict(zip("xy", builders.arrays(), strict=True), batch_size=8),
    "PyDataset": lambda: {"x": Batches(), "validation_data": Batches()},
    "generator": lambda: {"x": endless(), "steps_per_epoch": 4},
}


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.costly
def test_resuming_each_kind_of_input(kind, tmp_path, capsys):
    options = {"data": INPUTS[kind], "epochs": 3}
    if kind == "generator":
        options["make"] = lambda: make_model(run_eagerly=True)
    crash(tmp_path / "run", 7, **options)
    assert_identical(train(tmp_path / "run", **options), train(tmp_path / "whole", **options))
    assert "cannot be replayed" not in capsys.readouterr().err


def test_an_input_that_cannot_be_replayed_is_said_once(tmp_path, capsys):
    def data():
        batches = (builders.batches(4, seed=None)[0] for _ in range(99))
        return {"x": batches, "steps_per_epoch": 3}

    crash(tmp_path, 4, data=data)
    model, _ = train(tmp_path, data=data)
    assert int(model.optimizer.iterations) == 6
    assert capsys.readouterr().err.count("cannot be replayed") == 1


@pytest.mark.parametrize("damage", ["cut", "flipped", "lost"])
@pytest.mark.sampled(3)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(undisturbed, damage, tmp_path):
    reference, folders = undisturbed
    folder = shutil.copytree(folders[6], tmp_path / "run")
    files = sorted(folder.glob("*.zip"))
    assert len(files) == 3
    data = files[-1].read_bytes()
    files[-1].unlink()
    if damage != "lost":
        files[-1].write_bytes(data[:-9] if damage == "cut" else data[:99] + b"?" + data[100:])
    run = train(folder)
    assert_identical(run, reference)
    warnings = [(f.code, f.severity, f.path) for f in run[1].faults if f.stage == "checkpoint"]
    assert warnings == [("checkpoint_damaged", "warning", str(files[-1]))] * (damage != "lost")


def test_a_full_disk_is_a_warning(undisturbed, tmp_path, monkeypatch):
    def refuse(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", refuse)
    run = train(tmp_path)
    assert_identical(run, undisturbed[0])
    assert [f.code for f in run[1].faults if f.stage == "checkpoint"] == ["checkpoint_failed"]
    assert not list(tmp_path.glob("*.zip"))


@pytest.mark.parametrize("hook", ["on_train_batch_begin", "on_test_batch_begin"])
@pytest.mark.costly
def test_ctrl_c_finishes_the_step_and_saves(undisturbed, hook, tmp_path):
    signaller = At(1, lambda: os.kill(os.getpid(), signal.SIGINT), hook)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, signaller, checkpoint_every=None)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    counter = At(99)
    assert_identical(train(tmp_path, counter), undisturbed[0])
    assert 99 - counter.left == (6 if hook == "on_train_batch_begin" else 0)


@pytest.mark.slow
def test_callbacks_remember_their_best_epoch(tmp_path):
    def callbacks(folder):
        folder.mkdir(exist_ok=True)
        worse = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, logs: logs.update(score=float(epoch))
        )
        options = {"monitor": "score", "mode": "min"}
        return (
            worse,
            keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True, **options),
            keras.callbacks.ReduceLROnPlateau(patience=2, **options),
            keras.callbacks.ModelCheckpoint(
                str(folder / "{epoch}.keras"), save_best_only=True, **options
            ),
            keras.callbacks.CSVLogger(folder / "log.csv"),
        )

    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    reference = train(whole / "state", *callbacks(whole), epochs=9)
    assert reference[1].epoch == [0, 1, 2, 3]
    crash(stopped / "state", 9, *callbacks(stopped), epochs=9)
    for _ in range(2):  # The second time, the run has already ended.
        assert_identical(train(stopped / "state", *callbacks(stopped), epochs=9), reference)
        assert [path.name for path in stopped.glob("*.keras")] == ["1.keras"]
        assert (stopped / "log.csv").read_text() == (whole / "log.csv").read_text()


@pytest.mark.costly
def test_more_epochs_extend_a_finished_run(undisturbed, tmp_path):
    train(tmp_path, epochs=1)
    assert_identical(train(tmp_path), undisturbed[0])


@pytest.mark.parametrize(("is_of_version_2", "is_changed"), [(True, False), (False, True)])
def test_the_values_of_sparse_arrays_are_compared_where_they_were_stored(
    tmp_path, monkeypatch, capsys, is_of_version_2, is_changed
):
    (x, y), whole = builders.rows(8), ArrayAdapter.fingerprint
    options = {"checkpoint_dir": tmp_path, "verbose": 0}

    def model():
        return builders.compiled(keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]))

    with monkeypatch.context() as patch:
        if is_of_version_2:
            patch.setattr(ArrayAdapter, "fingerprint", lambda own: whole(own).split("+")[0])
        fit_robust(model(), scipy.sparse.csr_matrix(x), y, **options)
    x[3] += is_changed
    fit_robust(model(), scipy.sparse.csr_matrix(x), y, epochs=2, **options)
    assert ("the data has changed" in capsys.readouterr().err) == is_changed


@pytest.mark.costly
def test_repaired_files_restart_the_epoch(tmp_path, capsys):
    images, _ = write_pairs(tmp_path)
    empty(images[1])

    def data():
        loaded = Dataset.from_tensor_slices(images).shuffle(12).map(decode)
        return {"x": loaded.map(lambda x: (tf.cast(x, tf.float32), 0)).batch(2)}

    crash(tmp_path / "run", 8, data=data)
    write_image(images[1], 1)
    _, history = train(tmp_path / "run", data=data)
    assert "the data has changed, so epoch 2 starts from its beginning" in capsys.readouterr().err
    assert [counts.samples for counts in history.counts] == [11, 12]


CHANGES = {
    "the number of layers was 5, and is now 3": {"make": lambda: make_model(noisy=False)},
    "optimizer 0 was Adam, and is now SGD": {"make": lambda: make_model(optimizer="sgd")},
    "the first learning rate was 0.00999": {"make": lambda: make_model(optimizer="adam")},
    "batch_size was 4, and is now 2": {"data": lambda: {"x": pipeline().unbatch().batch(2)}},
}


@pytest.mark.parametrize("difference", CHANGES)
def test_a_changed_run_is_refused_with_the_difference(undisturbed, difference, tmp_path):
    folder = shutil.copytree(undisturbed[1][2], tmp_path / "run")
    before = sorted(folder.glob("*.zip"))
    with pytest.raises(UsageError, match=difference):
        train(folder, **CHANGES[difference])
    assert sorted(folder.glob("*.zip")) == before


def test_two_runs_cannot_share_a_folder(tmp_path):
    with pytest.raises(StorageError, match="in use by another run"):
        train(tmp_path, At(0, lambda: train(tmp_path)))


def test_the_archive_keeps_every_kind_of_value():
    state = {
        "arrays": [
            np.arange(3),
            tf.constant([1.5], tf.bfloat16).numpy(),
            np.array([b"\xff\0"], object),
        ],
        "plain": [np.float32(0.5), float("inf"), None, "text"],
    }
    restored = zip_file.from_bytes(zip_file.to_bytes(state))
    assert json.dumps(restored["plain"]) == '[0.5, Infinity, null, "text"]'
    for value, expected in zip(restored["arrays"], state["arrays"], strict=True):
        assert value.dtype == expected.dtype and (value == expected).all()


@pytest.mark.costly
def test_a_variable_of_open_shape_is_restored(tmp_path):
    seen = tf.Variable(np.zeros(0, np.int32), shape=[None])

    class Collecting(keras.Sequential):
        def train_step(self, data):
            seen.assign(tf.concat([seen, data[1]], 0))
            return super().train_step(data)

    images, labels = builders.arrays(8)
    for epochs in (1, 2):
        seen.assign(np.zeros(0, np.int32))
        model = builders.compiled(Collecting(builders.layers()))
        options = {"batch_size": 4, "shuffle": False, "checkpoint_dir": tmp_path, "verbose": 0}
        fit_robust(model, images, labels, epochs=epochs, **options)
    assert seen.numpy().tolist() == 2 * labels.tolist()


def three_layers(frozen, seed=0):
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Dense(4) for _ in range(3)]
    for number in frozen:
        layers[number].trainable = False
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile("adam", "mse")
    return model


def fit_rows(model, folder, **options):
    x = np.random.default_rng(0).normal(size=(16, 4)).astype("float32")
    return fit_robust(model, x, x, batch_size=8, checkpoint_dir=folder, verbose=0, **options)


def test_with_another_layer_frozen_each_weight_and_slot_returns_to_its_place(tmp_path, capsys):
    first, second = three_layers([0]), three_layers([1], seed=1)
    fit_rows(first, tmp_path)
    fit_rows(second, tmp_path)
    np.testing.assert_equal(second.get_weights(), first.get_weights())
    moments = [[each.numpy() for each in m.optimizer._momentums] for m in (first, second)]
    np.testing.assert_equal(moments[1][2:], moments[0][2:])
    assert moments[1][2].any() and not moments[1][0].any()
    assert "other layers are frozen" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("then", "now", "seed", "is_safe"),
    [([0], [0], 0, True), ([], [], 1, True), ([0], [1], 0, False), ([0], [], 0, False)],
)
def test_format_1_is_read_only_where_its_order_is_certain(then, now, seed, is_safe):
    first, second = three_layers(then), three_layers(now, seed)
    for model in (first, second):
        model.optimizer.build(model.trainable_variables)
    first.layers[2].bias.assign(np.arange(4))
    learned = variables.learned_variables(first)
    others = variables.distinct(variables.all_variables(first), without=learned)
    lists = [each.numpy() for each in learned], [[each.numpy()] for each in others]
    current = variables.all_variables(second)
    if is_safe:
        values.assign(second, current, values.from_version_1(second, current, *lists))
        np.testing.assert_equal(second.get_weights(), first.get_weights())
    else:
        with pytest.raises(Mismatch, match="frozen"):
            values.from_version_1(second, current, *lists)


class Tallying(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.state = {"steps": 0, "sums": [np.zeros(2)]}

    def on_train_batch_end(self, batch, logs=None):
        self.state["steps"] += 1
        self.state["sums"][0] += [1, logs["loss"]]

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


def test_a_callback_of_the_users_own_has_its_state_back(tmp_path):
    whole, stopped = Tallying(), Tallying()
    fit_rows(three_layers([]), tmp_path / "whole", epochs=3, callbacks=[whole])
    options = {"epochs": 3, "checkpoint_every": 1}
    with pytest.raises(Crash):
        fit_rows(three_layers([]), tmp_path, callbacks=[Tallying(), At(3)], **options)
    fit_rows(three_layers([]), tmp_path, callbacks=[stopped], **options)
    np.testing.assert_equal(stopped.state, whole.state)
    stopped.get_state = lambda: {"file": tmp_path}
    with pytest.raises(UsageError, match="PosixPath cannot be saved"):
        fit_rows(three_layers([]), tmp_path / "other", callbacks=[stopped])


def two_stages(folder, *callbacks, first_epochs=2):
    model, options = three_layers([0]), {"checkpoint_every": 1, "callbacks": callbacks}
    fit_rows(model, folder, epochs=first_epochs, **options)
    model.trainable = True
    model.compile(keras.optimizers.Adam(1e-4), "mse")
    return model, fit_rows(model, folder, epochs=2, **options)


@pytest.mark.slow
def test_a_script_of_two_stages_is_run_again_after_a_kill_in_each(tmp_path):
    reference = two_stages(tmp_path / "whole")
    assert reference[1].epoch == [0, 1]
    for steps in (1, 4):
        with pytest.raises(Crash):
            two_stages(tmp_path, At(steps))
    counter = At(99)
    assert_identical(two_stages(tmp_path, counter), reference)
    assert 99 - counter.left == 3
    with pytest.raises(UsageError, match=r"stages before was \[4\], and is now \[6\]"):
        two_stages(tmp_path, first_epochs=3)


def test_a_second_call_with_the_same_model_extends_its_run(tmp_path):
    model = three_layers([])
    fit_rows(model, tmp_path)
    assert fit_rows(model, tmp_path, epochs=2).epoch == [0, 1]
    assert int(model.optimizer.iterations) == 4


@pytest.mark.slow
def test_a_pipeline_resumes_exactly_after_its_files_have_moved(tmp_path, capsys):
    def data(name):
        paths = [str(tmp_path / name / f"{n:02}.png") for n in range(12)]
        tf.random.set_seed(0)  # A shuffle's order rests on this too.
        loaded = Dataset.from_tensor_slices(paths).shuffle(12, seed=1).map(decode)
        return lambda: {"x": loaded.map(lambda x: (1 / tf.cast(x, tf.float32), 0)).batch(3)}

    (tmp_path / "here").mkdir()
    empty(write_pairs(tmp_path / "here")[0][4])
    reference = train(tmp_path / "whole", data=data("here"))
    crash(tmp_path / "run", 5, data=data("here"))
    (tmp_path / "here").rename(tmp_path / "there")
    run = train(tmp_path / "run", data=data("there"))
    assert_identical(run, reference)
    assert {f.path for f in run[1].faults} == {str(tmp_path / f"there/0{n}.png") for n in (0, 4)}
    assert "has changed" not in capsys.readouterr().err


def test_a_large_checkpoint_is_written_behind_the_steps_and_before_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_folder, "_LARGEST_WAITED_FOR", 0)
    stepped, sync, written = threading.Event(), os.fsync, []
    monkeypatch.setattr(os, "fsync", lambda file: (written.append(stepped.wait(20)), sync(file)))
    expected, model = three_layers([]), three_layers([])
    with pytest.raises(Crash):
        fit_rows(model, tmp_path, epochs=3, callbacks=[At(3, stepped.set), At(3)])
    assert written == [True] and int(model.optimizer.iterations) == 3
    model = three_layers([])
    fit_rows(model, tmp_path, epochs=3)
    fit_rows(expected, tmp_path / "whole", epochs=3)
    builders.assert_same_state(model, expected, tolerance=0)
