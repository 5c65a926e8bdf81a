import pytest


@pytest.fixture
def quick_stalls(monkeypatch):
    """A busy machine may then see a stall where there is none, so a test must allow for extra retries."""
    monkeypatch.setattr("grug.storage.retry.STALL_SECONDS", 0.25)
