import hashlib
import json
import shutil
import subprocess
import sys
import zipfile

import fsspec
import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf

from tests.segmentation.predict.builders import GREY, LABELS, noise
from tfrobust import UsageError, create_model, load_model
from tfrobust.models import with_input_scaling
from tfrobust.serving import read_bundle, save_model, write_bundle

IMAGE = noise(150, 170, 1)
FACTS = {"labels": LABELS, "image_format": GREY, "config": 'model = "é"\n'}


class Digamma(keras.layers.Layer):
    """A user's own layer, of an operation that ONNX lacks."""

    def call(self, inputs):
        return tf.math.digamma(tf.abs(inputs) + 1)


def model_of(layer):
    return with_input_scaling(keras.Sequential([layer]), mean=[100], std=[50])


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    network = create_model("light_unet", num_classes=2, in_channels=1, filters=4, depth=2)
    return with_input_scaling(network, mean=[127], std=[70])


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    save_model(model, folder / "model.keras")
    write_bundle(folder / "bundle.zip", model, **FACTS, resize=(64, 80), metrics={"mean_iou": 0.5})
    return folder


def rewritten(source, target, change):
    with zipfile.ZipFile(source) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    with zipfile.ZipFile(target, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return target


def with_member(name, content):
    def change(members):
        manifest = json.loads(members["manifest.json"])
        digest = hashlib.sha256(content).hexdigest()
        manifest["files"][name] = {"size": len(content), "sha256": digest}
        members.update({name: content, "manifest.json": json.dumps(manifest).encode()})

    return change


def with_manifest(**changes):
    def change(members):
        members["manifest.json"] = json.dumps(json.loads(members["manifest.json"]) | changes)

    return change


def test_everything_comes_back(run, tmp_path):
    bundle = read_bundle(run)
    assert {name: getattr(bundle, name) for name in FACTS} == FACTS
    assert (bundle.resize, bundle.metrics) == ((64, 80), {"mean_iou": 0.5})
    assert bundle.scaling == {"mean": [127], "std": [70]}
    bundle.export_onnx(tmp_path / "model.onnx")
    entries = {each.key: each.value for each in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert json.loads(entries["class_names"]) == ["dark", "bright"]


@pytest.mark.parametrize("name", [".", "model.keras", "bundle.zip"])
def test_load_model_takes_raw_pixels(model, run, name):
    np.testing.assert_array_equal(load_model(run / name)(IMAGE[None]), model(IMAGE[None]))


def test_moved_alone_it_gives_the_same_masks_through_onnx_without_tensorflow(run, tmp_path):
    shutil.copy(run / "bundle.zip", tmp_path / "moved.zip")
    np.save(tmp_path / "image.npy", IMAGE)
    script = """
import sys, numpy
from tfrobust.serving import read_bundle
numpy.save("mask", read_bundle("moved.zip").predictor("onnx").predict(numpy.load("image.npy")))
assert not {"tensorflow", "keras"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    mask = read_bundle(tmp_path / "moved.zip").predictor("keras").predict(IMAGE)
    assert 0 < mask.mean() < 1
    assert np.mean(mask == np.load(tmp_path / "mask.npy")) >= 0.9999


def test_a_url(run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    fsspec.filesystem("memory").pipe("/runs/a/bundle.zip", (run / "bundle.zip").read_bytes())
    for url in "memory://runs/a", "memory://runs/a/bundle.zip":
        assert read_bundle(url).labels == LABELS


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update({"model.onnx": m["model.onnx"][:-1]}), "model.onnx fails its checksum"),
        (lambda m: m.update({"config.toml": b"x" * 10**7}), "config.toml fails its checksum"),
        (lambda m: m.pop("model.keras"), "damaged: model.keras cannot be read"),
        (lambda m: m.pop("manifest.json"), "not a tfrobust bundle"),
        (lambda m: m.update({"manifest.json": b"{"}), "damaged"),
        (with_manifest(image_format=None), "damaged: an entry is missing or malformed"),
        (lambda m: m.update({"manifest.json": b"[" * 10**5}), "damaged"),
        (with_member("labels.json", b"[" * 10**5), "damaged: an entry is missing or malformed"),
        (with_manifest(version=4), "newer tfrobust.*Upgrade"),
    ],
)
def test_a_changed_bundle_is_refused(run, tmp_path, change, message):
    with pytest.raises(UsageError, match=message):
        read_bundle(rewritten(run / "bundle.zip", tmp_path / "bundle.zip", change))


@pytest.mark.parametrize("name", ["bundle.zip", "model.keras"])
def test_a_file_that_would_unpack_to_far_more_is_refused(run, tmp_path, monkeypatch, name):
    monkeypatch.setattr("tfrobust.segmentation.predict.bundle_zip._ALWAYS_UNPACKED", 2**20)
    copy = shutil.copy(run / name, tmp_path)
    load_model(copy)
    with zipfile.ZipFile(copy, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros", bytes(2**25))
    with pytest.raises(UsageError, match="would unpack to 32 MiB"):
        load_model(copy)


def test_damage_anywhere_is_refused_or_harmless(run, tmp_path):
    whole, sound, refused = (run / "bundle.zip").read_bytes(), read_bundle(run), 0
    places = [*range(0, len(whole), len(whole) // 20), *range(len(whole) - 1500, len(whole), 5)]
    for place in places:
        for content in whole[:place], whole[:place] + b"\xff" + whole[place + 1 :]:
            (tmp_path / "bundle.zip").write_bytes(content)
            try:
                assert read_bundle(tmp_path) == sound
            except UsageError as error:
                refused += "damaged" in str(error)
    assert refused > len(places)


def test_other_members_are_never_extracted(run, tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    extra = {"../stray": b"", str(tmp_path / "absolute"): b""}
    load_model(rewritten(run / "bundle.zip", tmp_path / "bundle.zip", lambda m: m.update(extra)))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["bundle.zip", "scratch"]


def test_an_unfinished_run_and_a_wrong_path(tmp_path):
    for path in tmp_path, tmp_path / "model.keras":
        with pytest.raises(UsageError, match="There is no file"):
            load_model(path)
    (tmp_path / "config.toml").touch()
    with pytest.raises(UsageError, match="has not finished"):
        read_bundle(tmp_path)
    (tmp_path / "model.keras").write_bytes(b"PK")
    with pytest.raises(UsageError, match="damaged"):
        load_model(tmp_path)


def test_a_custom_layer_that_cannot_be_converted(tmp_path, capsys):
    model = model_of(Digamma())
    write_bundle(tmp_path / "bundle.zip", model, **FACTS)
    assert "no ONNX file" in capsys.readouterr().err
    with pytest.raises(UsageError, match=r"no ONNX file.*Digamma"):
        read_bundle(tmp_path).predictor("onnx")
    with pytest.raises(UsageError, match=r"uses Digamma.*custom_objects"):
        load_model(tmp_path)
    loaded = load_model(tmp_path, custom_objects={"Digamma": Digamma})
    np.testing.assert_array_equal(loaded(IMAGE[None]), model(IMAGE[None]))


def test_a_loss_of_the_users_own_is_not_needed_to_load(tmp_path):
    def own_loss(labels, outputs):
        return outputs - labels

    inner = keras.Sequential(
        [keras.Input((None, None, 1)), keras.layers.Conv2D(2, 1, activation="gelu")]
    )
    inner.compile("adam", own_loss)
    model = with_input_scaling(inner, mean=[0], std=[1])
    model.compile("adam", own_loss)
    for each in inner, model:
        save_model(each, tmp_path / "model.keras")
        np.testing.assert_array_equal(load_model(tmp_path)(IMAGE[None]), inner(IMAGE[None]))


def test_a_lambda_is_not_run(tmp_path):
    save_model(model_of(keras.layers.Lambda(lambda x: 2 * x)), tmp_path / "model.keras")
    with pytest.raises(UsageError, match=r"holds code \(a lambda\)"):
        load_model(tmp_path)


@pytest.mark.parametrize("module", ["my_layers", "keras_hub"])
def test_a_module_that_the_file_names_is_not_imported(module, tmp_path, monkeypatch):
    def rename(members):
        members["config.json"] = members["config.json"].replace(__name__.encode(), module.encode())

    (tmp_path / f"{module}.py").write_text("Digamma = None")
    monkeypatch.syspath_prepend(tmp_path)
    save_model(model_of(Digamma()), tmp_path / "saved.keras")
    with pytest.raises(UsageError, match="uses Digamma"):
        load_model(rewritten(tmp_path / "saved.keras", tmp_path / "model.keras", rename))
    assert module not in sys.modules
