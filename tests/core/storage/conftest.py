import pytest

from tests.core.storage.s3 import s3  # noqa: F401
from tfrobust.core.storage import remote


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(remote, "RETRY_DELAYS", (0.01,))
