"""What a script's user is told of a bad file, and how it is left out next time."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.core.training.builders import compiled
from tests.segmentation.data.builders import photo, save
from tests.segmentation.learner.runs import status_of
from tfrobust import FaultLog, FaultPolicy, audit_dataset, evaluate_robust, fit_robust


def read(path):
    return tf.ensure_shape(tf.io.decode_png(tf.io.read_file(path)), (4, 4, 1))


def classifier():
    return compiled(
        keras.Sequential([keras.Input((4, 4, 1)), keras.layers.Flatten(), keras.layers.Dense(2)])
    )


def pets(root, bad):
    """Returns the paths of 50 cats and 10 dogs, and their pipeline."""
    paths = [root / ("cat" if n < 50 else "dog") / f"{n}.png" for n in range(60)]
    for n, path in enumerate(paths):
        save(path, b"<!DOCTYPE html><html>404</html>" if n in bad else photo(1, size=(4, 4)))
    paths = list(map(str, paths))
    data = tf.data.Dataset.from_tensor_slices((paths, np.arange(60) // 50)).shuffle(60)
    return paths, data.map(lambda path, label: (read(path) / 255, label)).batch(10)


@pytest.mark.parametrize(("bad", "warnings"), [(range(52, 60), 1), (range(0, 60, 7), 0)])
def test_only_losses_that_chance_cannot_explain_are_biased(tmp_path, capsys, bad, warnings):
    _, data = pets(tmp_path, bad)
    trained = fit_robust(classifier(), data, epochs=2, verbose=0).faults
    assert capsys.readouterr().err.count("HTML page") == 5
    for faults in trained, evaluate_robust(classifier(), data).faults, audit_dataset(data).findings:
        said = [fault.message for fault in faults if fault.code == "biased_loss"]
        assert len(said) == warnings and all("dog" in each and "8 of 10" in each for each in said)
        assert sum(fault.code == "input_error" for fault in faults) == len(bad)


@pytest.mark.parametrize("form", ["log", "file", "audit", "paths", "list file"])
@pytest.mark.sampled(5)
def test_what_is_excluded_is_not_read_and_counts_toward_no_limit(tmp_path, form, capsys):
    paths, data = pets(tmp_path, bad := range(0, 60, 2))
    log = FaultLog(tmp_path / "faults.jsonl", echo=False)
    fit_robust(classifier(), data, policy=FaultPolicy(1.0), fault_log=log, verbose=0)
    assert status_of("faults", tmp_path / "faults.jsonl", "--paths") == 0
    listed = save(tmp_path / "bad.txt", capsys.readouterr().out.encode())
    assert listed.read_text().splitlines() == sorted(paths[n] for n in bad)
    exclude = {
        "log": log,
        "file": tmp_path / "faults.jsonl",
        "audit": audit_dataset(data),
        "paths": [paths[n] for n in bad],
        "list file": listed,
    }[form]
    save(paths[0], photo(1, size=(4, 4)))  # Repaired, and still excluded.
    history = fit_robust(classifier(), data, exclude=exclude, verbose=0)
    assert (
        history.counts[0].samples
        == evaluate_robust(classifier(), data, exclude=exclude).samples
        == 30
    )
    assert {fault.code for fault in history.faults} <= {"excluded"}


def test_the_summary_is_by_cause_folder_and_label(tmp_path, capsys):
    _, data = pets(tmp_path / "<b>", [3, 4, 55])
    fit_robust(classifier(), data, fault_log=tmp_path / "faults.jsonl", verbose=0)
    assert status_of("faults", tmp_path, "--html", tmp_path / "page.html") == 0
    said, page = capsys.readouterr().out, (tmp_path / "page.html").read_text()
    assert "input_error (3)" in said and "cat/ (2), dog/ (1)" in said and "0 (2), 1 (1)" in said
    assert "55.png" in page and "<b>" not in page


@pytest.mark.parametrize("maps", [1, 2])
def test_a_bad_label_is_logged_under_its_mask(tmp_path, maps):
    for n in range(12):
        save(tmp_path / f"images/{n}.png", photo(1, size=(4, 4)))
        save(tmp_path / f"masks/{n}.png", np.eye(4, dtype=np.uint8) * np.uint8(77 if n == 5 else 1))

    def both(path):
        return path, tf.strings.regex_replace(path, "images/", "masks/")

    def load(image, mask):
        return read(image) / 255, read(mask)

    data = tf.data.Dataset.list_files(str(tmp_path / "images/*.png"), shuffle=False)
    data = data.map(both).map(load) if maps == 2 else data.map(lambda path: load(*both(path)))
    model = compiled(keras.Sequential([keras.layers.Conv2D(2, 1)]), metrics=[])
    [fault] = fit_robust(model, data.batch(4), verbose=0).faults
    assert fault.path == str(tmp_path / "masks/5.png") and "77" in fault.message
    assert len(fault.message) < 120
    again = fit_robust(model, data.batch(4), exclude=[fault], verbose=0)
    assert again.counts[0].samples == 11 and "step_error" not in [f.code for f in again.faults]
