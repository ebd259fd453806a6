import math
import random

import pytest

from tfrobust.faults import Outcome, SampleId, biased_losses
from tfrobust.faults.bias import _chance


def outcomes(**folders):
    """Each folder is given as its size and how many of it are lost. Its label is its number."""
    return [
        Outcome(SampleId(f"data/{name}/{n}.png"), n < lost, [str(label)])
        for label, (name, (size, lost)) in enumerate(folders.items())
        for n in range(size)
    ]


def messages(samples, **options):
    return [fault.message for fault in biased_losses(samples, **options)]


def test_the_chance_is_that_of_fishers_test():
    assert _chance(4, 4, 4, 8) == pytest.approx(1 / 70)
    assert _chance(3, 4, 4, 8) == pytest.approx(17 / 70)
    assert _chance(8, 8, 8, 100) == pytest.approx(1 / math.comb(100, 8))


def test_a_folder_and_its_label_are_named_once_with_both_counts():
    assert messages(outcomes(cat=(92, 1), xray=(8, 8))) == [
        "the folder data/xray (the label 1) has lost 8 of 8 samples, "
        "and the rest of the data 1 of 92"
    ]


def test_a_folder_of_folders_and_a_class_among_others_are_found():
    sites = {f"{site}/{n}": (1, site == "b") for site in "aaab" for n in range(12)}
    assert messages(each._replace(labels=()) for each in outcomes(**sites))[0].startswith(
        "the folder data/b has lost 12 of 12"
    )
    masks = [Outcome(SampleId(None, n), n < 4, ["sky", "tumour"][: 1 + (n < 4)]) for n in range(50)]
    [message] = messages(masks, noun="class")
    assert message.startswith("the class tumour has lost 4 of 4")


@pytest.mark.parametrize(
    "folders",
    [
        {"a": (50, 0), "b": (50, 0)},
        {"a": (50, 50)},
        {"a": (50, 3), "b": (50, 0)},
        {"a": (5000, 0), "b": (1, 1)},
        {"a": (900, 90), "b": (100, 12)},
        {"a": (20_000, 2000), "b": (20_000, 2600)},
    ],
)
def test_few_losses_and_slight_differences_are_quiet(folders):
    assert messages(outcomes(**folders)) == []


def test_losses_at_random_are_quiet_however_many_the_folders():
    draw = random.Random(0)
    for count in (2, 10, 100) * 30:
        sizes = [draw.choice((3, 10, 40)) for _ in range(count)]
        folders = {
            f"f{n}": (size, sum(draw.random() < 0.1 for _ in range(size)))
            for n, size in enumerate(sizes)
        }
        assert messages(outcomes(**folders)) == []


def test_one_lost_volume_is_one_loss():
    slices = [
        Outcome(SampleId(f"site{n % 2}/{n}.nii", item), n == 3)
        for n in range(20)
        for item in range(30)
    ]
    assert messages(slices) and not messages(slices, by_file=True)
