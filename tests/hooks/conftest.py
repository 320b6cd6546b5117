from pathlib import Path

import pytest

from mmext.hooks.base import reporting_hook


@pytest.fixture(autouse=True)
def _no_page(request, monkeypatch):
    """Drawing takes longer than most of these runs. A test asks for it with the `page` fixture."""
    if "page" not in request.fixturenames:
        monkeypatch.setattr(reporting_hook, "_draw", lambda *args: None)


@pytest.fixture
def page():
    """Gives the text of a runner's report."""
    return lambda runner: Path(runner.log_dir, "op_report.html").read_text("utf-8")
