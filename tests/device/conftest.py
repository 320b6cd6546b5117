from tests.apis.conftest import tiny_config  # noqa: F401
