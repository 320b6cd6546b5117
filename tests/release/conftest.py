from pathlib import Path

import pytest

RELEASES = sorted(Path(__file__).parents[1].glob("data/released/*/"))
assert RELEASES, "With no release, pytest would skip these tests."


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """Each release's folder in turn. A test that writes takes a copy."""
    return request.param
