import pytest


@pytest.fixture
def in_process(monkeypatch):
    """Scans without worker processes, which take longer to start than a small test to run."""

    def map_here(function, items, *, timeout, jobs=None):
        return enumerate(map(function, items))

    monkeypatch.setattr("tfrobust.corpus.scan.map_isolated", map_here)
