import math

import pytest
import torch

from mmext.apis import Detector, export, load_config
from mmext.compat.torch_versions import torch_before
from mmext.engine.heading import require_fitting_heading
from mmext.export import formats
from mmext.export.check import check_export
from mmext.export.network import ExportableDetector
from mmext.utils import UserError
from tests.export.test_export import SHAPE, lively
from tests.export.test_obbnet import CONFIG, SMALL
from tests.models.test_obbnet import META, head_of, objects, outputs

# A long box that points down and left, a square, and a box whose class has no front.
BOXES = [[16.0, 20, 6, 28, 4.0], [46, 28, 16, 16, 2.2], [32, 40, 4, 8, 3.5]]
HEADED = {**SMALL, "model.bbox_head.heading": [1]}


def test_the_loss_leads_to_the_fronts_of_the_classes_that_have_one():
    head, truth, logits = head_of(heading=[0, 1]), objects(*BOXES), outputs()[0]
    codes = [torch.zeros(1, 11, *level.shape[2:], requires_grad=True) for level in logits]
    optimizer = torch.optim.Adam([*logits, *codes], 0.15, betas=(0.8, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    for _ in range(100):
        optimizer.zero_grad()
        sum(head.loss_by_feat(logits, codes, [truth], [META]).values()).backward()
        optimizer.step(), schedule.step()
    metas, cfg = [dict(META, scale_factor=(2, 2))], dict(score_thr=0.5)
    (found,) = head.predict_by_feat(logits, codes, batch_img_metas=metas, cfg=cfg, rescale=True)
    assert found.heading_labels == (0, 1)
    wanted = torch.tensor([[3, 14, 4.0], [8, 8, 2.2], [4, 2, 3.5 - math.pi / 2]])
    torch.testing.assert_close(found.bboxes[found.labels.argsort(), 2:], wanted, atol=0, rtol=0.1)
    for boxes in ([], BOXES):
        only_last = objects(*boxes)[2:]
        assert head.loss_by_feat(logits, codes, [only_last], [META])["loss_heading"] == 0


def test_a_heading_only_adds_to_the_head():
    heads, x = [], [torch.rand(1, 8, 12, 16), torch.rand(1, 8, 6, 8)]
    for heading in (False, True):
        torch.manual_seed(0)
        heads.append(head_of(heading=heading))
    plain, headed = (head.loss_by_feat(*head(x), [objects(*BOXES)], [META]) for head in heads)
    assert headed.pop("loss_heading") > 0
    torch.testing.assert_close(headed, plain)
    assert not [name for name in heads[0].state_dict() if "heading" in name]


@pytest.mark.parametrize("heading", [["ship"], "ship", [3], 1])
def test_a_heading_that_is_no_list_of_labels_is_refused(heading):
    with pytest.raises(UserError, match="a list of labels below 3"):
        head_of(heading=heading)


def front_sides(*roles):
    return {f"{role}_dataloader.dataset.pipeline.1.front_side": 1 for role in roles}


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("s2anet", {"model.bbox_head_refine.heading": True}, "S2ARefineHead predicts no.*OBBHead"),
        ("oriented_rcnn", front_sides("train"), "Only mmext.OBBHead predicts one"),
        ("obbnet", HEADED | front_sides("train"), "val_dataloader loads the labels without"),
    ],
)
def test_the_model_and_the_labels_must_agree(family, options, message):
    cfg = load_config(f"mmext::{family}/{family}_tiny_scenes.py", cfg_options=options)
    with pytest.raises(UserError, match=message):
        require_fitting_heading(cfg)


@pytest.fixture(scope="module")
def model():
    return lively(CONFIG, HEADED)


def test_detection_takes_the_checkpoints_classes_with_a_heading(model, tmp_path):
    meta = {"cfg": "model = dict(bbox_head=dict(heading=[0, 2]))"}
    torch.save({"state_dict": model.state_dict(), "meta": meta}, tmp_path / "model.pth")
    detector = Detector(CONFIG, tmp_path / "model.pth", cfg_options=HEADED)
    assert detector(torch.zeros(32, 32, 3).byte().numpy()).heading_labels == (0, 2)


def test_an_exported_file_has_the_heading(model, tmp_path):
    torch.save({"state_dict": model.state_dict()}, tmp_path / "model.pth")
    out = tmp_path / ("model.pt2" if torch_before(formats.ONNX_TORCH) else "model.onnx")
    result = export(CONFIG, tmp_path / "model.pth", out, size=(50, 30), cfg_options=HEADED)
    assert (result.metadata["angle_version"], result.metadata["heading_labels"]) == ("heading", [1])
    network = ExportableDetector(model)

    def reversed_boxes(images):
        boxes, scores = network(images)
        return boxes + torch.tensor([0, 0, 0, 0, math.pi]), scores

    with pytest.raises(UserError, match="not in the heading convention"):
        check_export(model, SHAPE, reversed_boxes, lambda: network)
