import pytest

from tests.core.storage.s3 import s3  # noqa: F401
from tfrobust.core.storage import lease, remote


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(remote, "RETRY_DELAYS", (0.01,))
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.1)
    monkeypatch.setattr(lease, "_SECONDS_BETWEEN_LOOKS", 0.01)
