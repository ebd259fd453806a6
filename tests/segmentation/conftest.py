import itertools

import pytest


@pytest.fixture(autouse=True)
def same_noise(monkeypatch):
    """Gives a test the same photos, whichever tests ran before it."""
    monkeypatch.setattr("tests.segmentation.data.builders.seeds", itertools.count())


@pytest.fixture
def in_process(monkeypatch):
    """Scans without worker processes, which take longer to start than a small test to run."""

    def map_here(function, items, *, timeout, jobs=None):
        return enumerate(map(function, items))

    monkeypatch.setattr("tfrobust.segmentation.data.survey.pair_scanner.map_isolated", map_here)
    monkeypatch.setattr("tfrobust.segmentation.data.layouts.mask_samples.map_isolated", map_here)
