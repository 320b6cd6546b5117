import pytest

from tests.engine.toy import write_config


@pytest.fixture(scope="session")
def toy_config(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("toy"))
