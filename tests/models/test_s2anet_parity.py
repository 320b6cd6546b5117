"""MMRotate's S2ANet on mmext's operators against mmext's own, by benchmarks/s2anet_parity.py."""

import copy
import importlib.util
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("mmrotate") is None, reason="MMRotate is not installed"
)


@pytest.fixture(scope="module")
def parity():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
        return importlib.import_module("s2anet_parity")


@pytest.fixture(scope="module")
def outcome(parity, tmp_path_factory):
    torch.manual_seed(0)
    folder, pythons = tmp_path_factory.mktemp("parity"), {"MMRotate": sys.executable}
    return parity.run_sides(folder, pythons, "le135", width=32, size=128, steps=100)


def test_losses_gradients_and_detections_agree(parity, outcome):
    sides, ability = outcome
    gaps = parity.compare(sides["MMRotate"], sides["mmext"])
    assert parity.faults(gaps, ability) == [], (gaps, ability)


def test_the_comparison_notices_each_kind_of_difference(parity, outcome):
    sides, ability = outcome
    wrong = copy.deepcopy(sides["mmext"])
    wrong["losses"]["loss_bbox_init"] *= 1.001
    wrong["pinned_gradients"]["bbox_head_refine.0.or_conv.weight"] *= 1.001
    wrong["pinning_change"] = 1e-3
    first = wrong["assigned"][0]
    first["match"][first["ious"].amax(dim=0).argmin()] = 1
    boxes, scores, labels = wrong["detections"][0]
    wrong["detections"][0] = (
        boxes[1:] + torch.tensor([0.1, 0, 0, 0, 0]),
        scores[1:] / 2,
        labels[1:],
    )
    assert parity.faults(parity.compare(sides["MMRotate"], wrong), ability) == list(parity.LIMITS)
