import re
import subprocess
import sys

import pytest

from tests.conftest import REPOSITORY
from tfrobust import LearnerConfig, UsageError
from tfrobust.segmentation.learner.run_folder import config_text

TEXT = 'data = "é"\nminutes = 2\nresize = "30x40"\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_however_it_was_saved_and_written_back(tmp_path, encoding):
    path = tmp_path / "a.toml"
    path.write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    config = LearnerConfig.from_toml(path)
    assert (config.data, config.minutes, config.resize) == ("é", 2, (30, 40))
    path.write_bytes(config_text(config).encode())
    assert LearnerConfig.from_toml(path).model_dump() == config.model_dump()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batchsize = 4", "nearest is 'batch_size'"),
        ("lr = 0.1", "nearest is 'learning_rate'"),
        ("[train]\nepochs = 1", "no section [train]"),
        ("epochs = 0", "epochs is 0"),
        ("epochs = true", "Give a number"),
        ("minutes = nan", "finite"),
        ("epochs = 1\nminutes = 1", "one of them"),
        ('resize = "big"', "360x480"),
        ("scale = [2, 1]", "lesser"),
        ('schedule = "cos"', "'cosine'"),
        ("version = 2", "Upgrade"),
        ('data = "C:\\Users"', "single quotes"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(UsageError, match=re.escape(message)):
        LearnerConfig.from_toml(tmp_path / "a.toml")


def test_a_flag_replaces_the_other_way_of_saying_the_same():
    config = LearnerConfig(data="a", minutes=2, seed=3).replace(epochs=1, images="i", masks="m")
    assert (config.minutes, config.data, config.seed) == (None, None, 3)


def test_the_recipes_are_valid_and_every_key_is_documented():
    recipes = list((REPOSITORY / "pipelines").glob("*.toml"))
    assert recipes
    assert all(LearnerConfig.from_toml(path).model_fields_set for path in recipes)
    manual = (REPOSITORY / "docs/reference/configuration.md").read_text()
    assert [key for key in LearnerConfig.model_fields if f"`{key}`" not in manual] == []


def test_what_the_supervising_parent_imports_does_not_load_tensorflow():
    learner = "tfrobust.segmentation.learner"
    modules = f"tfrobust.cli.train, {learner}.folders, {learner}.run_folder"
    script = f"import sys, {modules}; tfrobust.LearnerConfig(); exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_spike_test_stays_off_through_a_file():
    config = LearnerConfig.from_settings({"spike_factor": "none", "isolate": False}, origin="a")
    policy = LearnerConfig.from_settings(config.to_settings(), origin="b").policy()
    assert (policy.spike_factor, policy.isolate, policy.max_rewinds) == (None, False, 3)
