import pytest

from grug.config.loading import load
from grug.errors import ConfigError


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file in a fresh working directory, and returns its relative path."""
    monkeypatch.chdir(tmp_path)

    def write(content, name="my.yaml"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return write


@pytest.fixture
def refusal():
    """The message of the ConfigError that `load` must raise."""

    def refusal(source, overrides=(), **options):
        with pytest.raises(ConfigError) as caught:
            load(source, overrides, **{"shell": {}} | options)
        return str(caught.value)

    return refusal
