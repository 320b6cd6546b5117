import pytest
import torch
from mmdet.registry import MODELS

from tests.inference.bright_shapes import CLASSES, CONFIG, BrightShapes


@pytest.fixture
def setup(tmp_path, monkeypatch):
    """Gives a config with the steps and its checkpoint, in an otherwise empty current folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(MODELS.module_dict, "BrightShapes", BrightShapes)

    def make(steps=(), meta=None, dataset="mmext.DOTADataset"):
        (tmp_path / "config.py").write_text(CONFIG.format(steps=list(steps), dataset=dataset))
        meta = {"dataset_meta": {"classes": CLASSES}} if meta is None else meta
        torch.save({"state_dict": {"weight": torch.ones(2)}, "meta": meta}, "model.pth")
        return "config.py", "model.pth"

    return make
