import pytest

from mmext.apis import find_config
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


@pytest.mark.parametrize("name", ["a centre", "an angle", "a score"])
def test_the_check_finds(name, model):
    (fault, message), network = FAULTS[name], ExportableDetector(model)

    def run(images):
        return fault(*network(images))

    with pytest.raises(UserError, match=message):
        check_export(model, SHAPE, run, lambda: network)
