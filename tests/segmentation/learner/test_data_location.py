"""A bundle holds no path of its maker's machine, and still knows its data and its splits."""

import base64
import io
import json
import shutil
import types
import zipfile

import keras
import pytest

from tests.segmentation.inputs.folders import write_folder
from tfrobust import Learner, LearnerConfig, UsageError
from tfrobust.segmentation.learner.data import Data
from tfrobust.segmentation.learner.data_location import is_same_data, without_places
from tfrobust.segmentation.learner.inherited_config import inherited_config, own_data
from tfrobust.segmentation.learner.run_folder import config_text
from tfrobust.segmentation.predict.keras_file import remove_source_folders
from tfrobust.segmentation.predict.preparation import Preparation
from tfrobust.serving import read_bundle, save_model


def contents(file):
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            content = archive.read(name)
            yield from contents(io.BytesIO(content)) if name.endswith(".keras") else [content]


def lone_bundle(**settings):
    config, data = without_places(LearnerConfig(**settings).with_absolute_paths())
    text = config_text(config)
    return types.SimpleNamespace(
        config=text, data=data, run=None, implied={}, preparation=Preparation()
    )


def test_no_member_names_a_folder(trained):
    name = trained.out.parent.parent.name.encode()
    assert name in (trained.out / "config.toml").read_bytes()
    assert not any(name in each for each in contents(trained.out / "bundle.zip"))


def test_a_bundle_alone_scores_the_split_of_its_run(trained, tmp_path):
    moved = shutil.copy(trained.out / "bundle.zip", tmp_path)
    scores = Learner.from_bundle(moved, LearnerConfig(data=trained.data)).validate(None)
    assert scores["split"] == "val"
    assert scores["mean_iou"] == pytest.approx(trained.learner.metrics["mean_iou"])
    with pytest.raises(UsageError, match="only its run folder"):
        own_data(read_bundle(moved), origin="it")
    assert own_data(read_bundle(trained.out / "bundle.zip"), origin="it")["data"] == str(
        trained.data
    )


@pytest.mark.parametrize("top", ["/srv/secret/a/b", "ftp://secret:secret@secret/b"])
def test_no_setting_keeps_a_place(top):
    keys = ("data", "out", "classes", "exclude", "initial_weights", "encoder_weights", "regions")
    settings = {key: f"{top}/{key}" for key in keys}
    bundle = lone_bundle(**settings, splits="/opt/secret.csv", group_by=f"{top}/data/(p.)")
    assert "secret" not in bundle.config + json.dumps(bundle.data)
    assert is_same_data(bundle, LearnerConfig(data=f"{top}/data/"))
    assert not is_same_data(bundle, LearnerConfig(data=f"{top}/other"))


def test_folders_near_the_data_are_found_again_and_distant_ones_are_asked_for():
    paths = {f"{kind}": f"/srv/set/train/{kind}" for kind in ("images", "masks")}
    paths |= {f"val_{kind}": f"/srv/set/val/{kind}" for kind in ("images", "masks")}
    given = LearnerConfig(images=paths["images"])
    config = inherited_config(lone_bundle(**paths), given, origin="it")
    assert {key: getattr(config, key) for key in paths} == paths
    bundle = lone_bundle(**paths, splits="/opt/lists")
    with pytest.raises(UsageError, match="with splits"):
        inherited_config(bundle, given, origin="it")
    assert inherited_config(bundle, given.replace(splits="/a"), origin="it").splits == "/a"


def test_a_lambda_does_not_name_its_scripts_folder(tmp_path):
    halve = keras.layers.Lambda(lambda x: x / 2)
    activate = keras.layers.Activation(lambda x: x + 1)
    path = tmp_path / "model.keras"
    save_model(keras.Sequential([keras.Input((1,)), halve, activate]), path)

    def codes():
        with zipfile.ZipFile(path) as archive:
            first, second = json.loads(archive.read("config.json"))["config"]["layers"][1:]
        first, second = first["config"]["function"], second["config"]["activation"]
        return map(base64.b64decode, (first["config"]["code"], second["config"]["value"][0]))

    assert all(__file__.encode() in code for code in codes())
    remove_source_folders(path)
    assert not any(__file__.encode() in code for code in codes())
    assert keras.saving.load_model(path, safe_mode=False)(keras.ops.ones((1, 1)))[0, 0] == 1.5


def test_a_run_keeps_its_splits_when_copies_are_added(tmp_path):
    root = write_folder(tmp_path / "data", 12)

    def data_of(stored=b""):
        data = Data(LearnerConfig(data=root), {}, class_names=None, bundle=None, stored=stored)
        return data, {each.pair.name: each.pair.split for each in data.pairs("all")}

    first, before = data_of()
    for n in range(12):
        for kind in ("images", "masks"):
            shutil.copy(root / kind / f"{n:03}.png", root / kind / f"{n}.png")
    copies = {f"images/{n}": before[f"images/{n:03}"] for n in range(12)}
    assert data_of(first.to_bytes())[1] == before | copies != data_of()[1]
