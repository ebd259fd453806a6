import shutil
import zipfile

import keras
import pytest
import tensorflow as tf

from tests.released.test_formats import VERSION_1
from tests.segmentation.inputs.folders import write_folder
from tests.segmentation.learner.runs import tiny_config
from tests.waiting import eventually
from tfrobust import Learner, LearnerConfig, UsageError
from tfrobust.segmentation.learner import devices, run_folder
from tfrobust.segmentation.networks import lone_images
from tfrobust.serving import read_bundle


@pytest.fixture
def gpu(monkeypatch):
    """Makes TensorFlow report one GPU of a given compute capability."""

    def install(capability):
        details = {"device_name": "Mock 100", "compute_capability": capability}
        monkeypatch.setattr(devices, "_gpus", lambda _: [details])

    return install


@pytest.mark.parametrize(
    ("capability", "dtype"), [((6, 1), "float32"), ((7, 5), "float16"), ((9, 0), "bfloat16")]
)
def test_auto_follows_the_gpu(gpu, capability, dtype):
    assert devices.fastest_precision(tf.distribute.get_strategy()) == "float32"
    gpu(capability)
    assert devices.fastest_precision(tf.distribute.get_strategy()) == dtype


@pytest.mark.parametrize(("visible", "is_warned"), [("0", True), ("-1", False)])
def test_a_gpu_that_tensorflow_cannot_use_is_said(monkeypatch, capsys, visible, is_warned):
    assert not tf.config.list_physical_devices("GPU")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(devices, "installed_gpus", lambda: ["GPU-aa"])
    devices.announce(tf.distribute.get_strategy(), "float32", 1)
    said = capsys.readouterr().err
    assert "Device: the CPU, in float32" in said
    assert ("tensorflow[and-cuda]" in said) == is_warned


@pytest.mark.slow
@pytest.mark.parametrize("doubles_lone_images", [False, True])
def test_a_mixed_run_uploads_its_checkpoints_and_leaves_float32(
    gpu, tmp_path, monkeypatch, capsys, doubles_lone_images
):
    class Spy(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch:
                eventually(lambda: list((tmp_path / "run" / "checkpoints").glob("checkpoint-*")))

        def on_train_end(self, logs=None):
            call = tf.function(self.model).get_concrete_function(tf.TensorSpec((1, 8, 8, bands)))
            self.types = {
                op.get_attr("T").name for op in call.graph.operations if op.type == "Relu"
            }
            self.optimizer = self.model.optimizer

    gpu((7, 0))
    monkeypatch.setattr(lone_images, "are_slow", lambda: doubles_lone_images)
    monkeypatch.setenv("TFROBUST_CACHE", str(tmp_path / "cache"))
    config = tiny_config(write_folder(tmp_path / "data", 10), f"file://{tmp_path}/run", epochs=2)
    learner = Learner(config, callbacks=[spy := Spy()])
    bands = learner.model.input.shape[-1]
    history = learner.train()
    assert "Device: 1 GPU (Mock 100), in mixed float16" in capsys.readouterr().err
    assert spy.types == {"float16"} and isinstance(
        spy.optimizer, keras.optimizers.LossScaleOptimizer
    )
    assert history.history["loss"][1] < history.history["loss"][0] and not history.faults
    assert keras.config.dtype_policy().name == "float32"
    assert b"float16" not in zipfile.ZipFile(tmp_path / "run" / "model.keras").read("config.json")
    assert read_bundle(tmp_path / "run").onnx_problem is None
    assert LearnerConfig.from_toml(tmp_path / "run" / "config.toml").precision == "float16"
    assert Learner.from_bundle(tmp_path / "run").config.precision == "auto"


def precision_of(config, fastest):
    with run_folder.opened(config, fastest) as folder:
        (folder.path / run_folder.MODEL).touch()
        return folder.precision


def test_a_released_run_keeps_float32(tmp_path):
    shutil.copytree(VERSION_1 / "run", tmp_path / "run")
    config = LearnerConfig.from_toml(VERSION_1 / "run" / "config.toml").replace(
        out=tmp_path / "run"
    )
    assert [precision_of(config, "bfloat16") for _ in range(2)] == ["float32"] * 2


def test_a_run_changes_its_precision_only_where_its_checkpoints_allow(tmp_path):
    free, scaled = (LearnerConfig(data="data", out=tmp_path / name) for name in "ab")
    assert [precision_of(free, each) for each in ("bfloat16", "float16")] == ["auto"] * 2
    assert precision_of(free.replace(precision="float32"), "bfloat16") == "float32"
    assert [precision_of(scaled, each) for each in ("float16", "bfloat16")] == ["float16"] * 2
    for config, precision in (free, "float16"), (scaled, "bfloat16"):
        with pytest.raises(UsageError, match=f'precision was .* and is "{precision}"'):
            precision_of(config.replace(precision=precision), "float32")
