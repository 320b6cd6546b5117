import pytest
import torch

from mmext.apis import export, find_config
from mmext.compat.torch_versions import torch_before
from mmext.export import formats
from mmext.export.check import check_export
from mmext.export.network import ExportableDetector
from mmext.utils import UserError
from tests.export.test_export import FAULTS, SHAPE, lively

CONFIG = find_config("obbnet/obbnet_tiny_scenes.py")
SMALL = {
    "model.backbone": dict(num_stages=1, strides=[2], dilations=[1], out_indices=[0]),
    "model.neck.in_channels": [16],
    "model.bbox_head": dict(strides=[8], angle_version="le90"),
}


@pytest.fixture(scope="module")
def model():
    return lively(CONFIG, SMALL)


def test_it_exports_with_s2anets_outputs(model, tmp_path):
    torch.save({"state_dict": model.state_dict()}, tmp_path / "model.pth")
    out = tmp_path / ("model.pt2" if torch_before(formats.ONNX_TORCH) else "model.onnx")
    result = export(CONFIG, tmp_path / "model.pth", out, size=(50, 30), cfg_options=SMALL)
    assert (result.metadata["level_sizes"], result.metadata["angle_version"]) == ([32], "le90")
    boxes, scores = formats.format_of(out).open(out)(torch.zeros(2, *SHAPE))
    assert (boxes.shape, scores.shape) == ((2, 32, 5), (2, 32, 3))


@pytest.mark.parametrize("name", ["a centre", "an angle", "a score"])
def test_the_check_finds(name, model):
    (fault, message), network = FAULTS[name], ExportableDetector(model)

    def run(images):
        return fault(*network(images))

    with pytest.raises(UserError, match=message):
        check_export(model, SHAPE, run, lambda: network)
