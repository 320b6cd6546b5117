import pytest

from mmext.engine import runner
from tests.engine.toy import write_config


@pytest.fixture(scope="session")
def toy_config(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def no_pause(monkeypatch):
    """Let runs in one folder start in the same second. They then share a log."""
    monkeypatch.setattr(runner, "_ensure_unique_timestamp", lambda cfg: None)
