"""What is chosen when the user names no model."""

import dataclasses
import itertools
import shutil
import time
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tests.released.test_formats import VERSION_1
from tests.segmentation.inputs.folders import truncate, write_folder
from tests.segmentation.learner.test_commands import status_of
from tfrobust import Learner, LearnerConfig, UsageError, create_model
from tfrobust.segmentation.data import ReadLimits, discover, survey_dataset
from tfrobust.segmentation.learner import run_folder
from tfrobust.segmentation.learner.planning import machine, planner, rules
from tfrobust.segmentation.learner.planning.facts import ClassFacts, DataFacts, measure_data
from tfrobust.segmentation.learner.planning.machine import Machine
from tfrobust.segmentation.learner.planning.plan import SURVEYED_KEYS, Plan, open_keys

CPU = Machine(is_accelerated=False, replicas=1, memory=16 * 2**30, speed=2e11)
GPU = Machine(is_accelerated=True, replicas=1, memory=24 * 2**30, speed=3e13)


def facts(size, *classes, samples=100, bands=3, is_one_size=True):
    """Each class is a width, or a width and an offset. A broad background comes first."""
    described = [each if isinstance(each, tuple) else (each, (0, 0)) for each in (200, *classes)]
    return DataFacts(
        samples=samples,
        pixels=samples * size[0] * size[1],
        size=size,
        is_one_size=is_one_size,
        bands=bands,
        classes=[
            ClassFacts(
                name=f"c{n}", share=0.05 if n else 0.5, presence=1, width=width, offset=offset
            )
            for n, (width, offset) in enumerate(described)
        ],
    )


STREETS = facts((360, 480), 4, (60, (0.35, 0)), 20, samples=367)
VESSELS = facts((584, 565), 3, samples=16)
POLYPS = facts((1024, 1280), 150)
SLICES = facts((50, 35), (5, (0, -0.2)), (4, (0, 0.2)), samples=6000, bands=1)


def planned(data, device=CPU, no_weights=None, foundation=False, **settings):
    given = LearnerConfig(**{"minutes": 3} | settings)
    device = device if given.minutes else dataclasses.replace(device, speed=None)
    missing = {"resnet18": no_weights, "dinov2_small": None if foundation else "no weights"}
    return rules.plan(data, device, given, missing.get).applied_to(given)


def test_the_foundation_encoder_is_for_photographs_of_broad_things_that_it_can_afford():
    def encoder(data, **settings):
        return planned(data, foundation=True, **settings).encoder

    assert encoder(STREETS, minutes=10) == encoder(POLYPS) == "dinov2_small"
    assert encoder(STREETS, minutes=1) == encoder(VESSELS) == "resnet18"
    assert encoder(dataclasses.replace(POLYPS, bands=1)) == "resnet18"
    assert encoder(dataclasses.replace(POLYPS, has_objects=True)) == "resnet18"
    named = [dataclasses.replace(each, name="border") for each in POLYPS.classes]
    assert encoder(dataclasses.replace(POLYPS, classes=named)) == "dinov2_small"
    assert encoder(POLYPS, rotation=10) == encoder(POLYPS, minutes=None) == "resnet18"


def test_a_short_budget_gets_a_light_pretrained_model_and_an_ample_one_a_full_one():
    light, full = planned(STREETS), planned(STREETS, GPU)
    assert (light.model, light.encoder, light.frozen_levels) == ("light_unet", "resnet18", 2)
    assert (full.model, full.encoder, full.frozen_levels) == ("unet", "resnet18", 0)
    assert planned(STREETS, minutes=600).model == full.model


def test_steps_grow_with_the_budget_and_stay_within_memory():
    sizes = [planned(STREETS, minutes=minutes) for minutes in (1, 10, 60)]
    pixels = [each.batch_size * each.crop_size[0] ** 2 for each in sizes]
    assert pixels[0] < pixels[1] < pixels[2]
    small = dataclasses.replace(GPU, memory=4 * 2**30)
    assert planned(STREETS, small, minutes=60).batch_size < 8 < planned(STREETS, GPU).batch_size
    assert planned(STREETS, dataclasses.replace(GPU, replicas=3)).batch_size % 3 == 0


def test_only_large_images_of_broad_structures_are_shrunk():
    assert planned(POLYPS).resize == (192, 240)
    assert planned(dataclasses.replace(POLYPS, is_one_size=False)).resize is None
    assert planned(facts((1024, 1280), 150, 8)).resize is None
    assert planned(POLYPS, crop_size=512).resize is None
    assert planned(VESSELS).resize is None


def test_small_images_are_taken_whole_without_an_encoder():
    config = planned(SLICES)
    assert (config.encoder, config.crop_size) == (None, (48, 32))


def test_an_axis_is_mirrored_unless_the_classes_tell_its_ends_apart():
    lungs = facts((256, 256), (40, (0, -0.2)), (45, (0.02, 0.2)))
    flips = [(c.flip_horizontal, c.flip_vertical) for c in map(planned, (VESSELS, STREETS, lungs))]
    assert flips == [(True, True), (True, False), (False, False)]


def test_predictions_average_only_a_flip_that_was_trained():
    configs = planned(STREETS), planned(SLICES), planned(STREETS, flip_horizontal=False)
    assert [each.average_flips for each in configs] == [True, False, False]


def test_thin_structures_get_a_shallow_encoder_that_learns():
    config = planned(VESSELS)
    assert (config.encoder, config.depth, config.frozen_levels) == ("resnet18", 3, 0)


def test_dice_weighs_more_among_many_classes():
    assert planned(facts((256, 256), *[20] * 9)).loss == "cross_entropy+3*dice"
    assert planned(VESSELS).loss == "cross_entropy+dice"


def test_an_encoder_for_other_bands_is_not_frozen():
    assert planned(dataclasses.replace(STREETS, bands=7)).frozen_levels == 0


def test_a_cpu_uses_bfloat16_only_where_that_is_faster():
    gains = (dataclasses.replace(CPU, bfloat16_gain=gain) for gain in (0.3, 1.05, 2))
    assert [planned(STREETS, each).precision for each in gains] == ["auto", "auto", "bfloat16"]


def test_what_the_user_sets_is_kept_and_the_rest_follows_it():
    mine = {"batch_size": 2, "flip_horizontal": False, "learning_rate": 0.1, "resize": (64, 80)}
    config = planned(STREETS, **mine)
    assert {key: getattr(config, key) for key in mine} == mine
    assert config.crop_size == (64, 80)
    assert planned(STREETS, optimizer="sgd").learning_rate is None


@pytest.mark.parametrize("key", ["model", "encoder", "filters", "depth", "initial_weights"])
def test_a_named_model_has_no_plan(key):
    assert not open_keys(LearnerConfig(**{key: 4 if key in ("filters", "depth") else "unet"}))


def test_every_plan_is_a_configuration_that_builds():
    odd = facts((1, 5000), 1), facts((20000, 20000), 5000, samples=1), facts((97, 97))
    sets = STREETS, VESSELS, POLYPS, SLICES, *odd, dataclasses.replace(STREETS, classes=[])
    budgets = {"minutes": 0.01}, {"minutes": 1e4}, {"minutes": None, "epochs": 1}
    networks = set()
    for data, device, missing, budget in itertools.product(sets, (CPU, GPU), (None, "no"), budgets):
        config = planned(data, device, missing, **budget)
        assert set(config.model_fields_set) - set(budget) <= set(SURVEYED_KEYS)
        assert not (missing and config.encoder)
        networks.add((config.model, config.encoder, config.depth, config.frozen_levels))
    for name, encoder, depth, frozen in networks:
        options = {"encoder": encoder, "depth": depth, "frozen_levels": frozen, "filters": 1}
        assert create_model(name, num_classes=2, encoder_weights=None, **options).name == name


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    """Pairs with a stripe 4 pixels wide down the left, and a band of 24 along the bottom."""
    root, mask = tmp_path_factory.mktemp("stripes"), np.zeros((128, 128), np.uint8)
    mask[:104, 30:34], mask[104:] = 1, 2
    for name, number in itertools.product(("images", "masks"), range(5)):
        (root / name).mkdir(exist_ok=True)
        pixels = mask if name == "masks" else mask * 50 + number
        Image.fromarray(pixels).save(root / name / f"{number}.png")
    return root


def test_the_facts_give_widths_and_places_and_pass_over_a_bad_file(stripes, tmp_path):
    root = shutil.copytree(stripes, tmp_path / "data")
    survey = survey_dataset(discover(root), jobs=1)
    truncate(Path(survey.split("train")[0].pair.image))
    _, stripe, band = measure_data(survey, ReadLimits()).classes
    assert stripe.width == pytest.approx(4, rel=0.3)
    assert band.width > 24
    assert stripe.offset == pytest.approx((52 / 128 - 0.5, -0.25))
    assert band.offset == pytest.approx((116 / 128 - 0.5, 0))


def test_the_flag_prints_a_plan_that_no_clock_or_network_is_needed_for(
    stripes, tmp_path, monkeypatch, capsys
):
    def offline(*_, **__):
        asked.append(True)
        raise ConnectionError

    asked = []
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    monkeypatch.setattr(machine, "time", None)
    words = stripes, "--epochs", 2, "--batch-size", 3, "--out", tmp_path / "run", "--plan"
    assert status_of("train", *words) == 0
    printed = capsys.readouterr()
    assert asked and (printed.out + printed.err).count("no network") == 1
    assert "no encoder" in printed.out and "batch_size=3 (yours)" in printed.out
    assert not list(tmp_path.iterdir())


def test_the_speed_is_measured_under_a_time_budget(monkeypatch):
    monkeypatch.setattr(machine, "_PROBE_SECONDS", 0)
    monkeypatch.setattr(time, "perf_counter", itertools.count(step=0.5).__next__)
    found = machine.measure_machine(tf.distribute.get_strategy(), is_timed=True)
    assert found.speed == 2 * (4 * 32 * 32) * (9 * 128 * 128) / 0.5
    assert (found.is_accelerated, found.bfloat16_gain) == (False, 1)


@pytest.mark.slow
def test_a_run_stores_its_plan_and_goes_on_with_it(tmp_path, monkeypatch, capsys):
    tiny = dataclasses.replace(rules._SMALL, filters=2, depth=1)
    monkeypatch.setattr(rules, "_SMALL", tiny)
    config = LearnerConfig(data=write_folder(tmp_path / "data", 6), out=tmp_path / "run", epochs=1)
    first = Learner(config)
    first.train()
    text = (tmp_path / "run/config.toml").read_text()
    assert "the images are small" in text and "the images are small" in capsys.readouterr().err
    stored = LearnerConfig.from_toml(tmp_path / "run/config.toml")
    assert (stored.filters, stored.model_dump()) == (2, first.config.model_dump())

    monkeypatch.setattr(planner, "measure_data", None)
    longer = Learner(config.replace(epochs=2))
    assert "as stored" in longer.plan()
    assert longer.config.model_dump() == stored.replace(epochs=2).model_dump()
    with run_folder.opened(config, planned=SURVEYED_KEYS) as folder:
        assert Plan.from_bytes(folder.plan.to_bytes()).applied_to(config).filters == 2
    assert (tmp_path / "run/config.toml").read_text() == text
    with pytest.raises(UsageError, match=r"batch_size was \d+ and is 3"):
        Learner(config.replace(batch_size=3)).train()


def test_a_configuration_that_is_assigned_takes_the_place_of_the_first(stripes):
    learner = Learner(LearnerConfig(data=stripes, epochs=1))
    learner.config = learner.config.replace(filters=4)
    assert "filters=4 (yours)" in learner.plan()


def test_a_released_run_is_not_given_a_plan():
    assert run_folder.stored_plan(VERSION_1 / "run", LearnerConfig(), SURVEYED_KEYS) == Plan()
