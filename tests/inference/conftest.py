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


@pytest.fixture
def inputs(monkeypatch):
    """What the model is given, as ``[H, W, C]``."""
    seen, forward = [], BrightShapes.forward

    def watched(self, inputs, **rest):
        seen.extend(image.permute(1, 2, 0).numpy() for image in inputs)
        return forward(self, inputs, **rest)

    monkeypatch.setattr(BrightShapes, "forward", watched)
    return seen
