from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from mmengine.structures import InstanceData

from mmext.structures import RotatedBoxes
from mmext.visualization import RotatedVisualizer

# isort: split
# MMDetection imports only after mmext has supplied mmcv._ext.
from mmdet.engine.hooks import DetVisualizationHook
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import HorizontalBoxes

RED, BLUE = (255, 0, 0), (0, 0, 255)
BLACK = np.zeros((100, 128, 3), np.uint8)


def sample(labelled=True):
    boxes = torch.tensor([[64, 50, 60, 20, 0.5], [20, 80, 20, 10, 0], [float("nan")] * 5])
    found = InstanceData(
        bboxes=boxes, labels=torch.tensor([1, 1, 2]), scores=torch.tensor([0.9, 0.1, 0.8])
    )
    truth = InstanceData(bboxes=RotatedBoxes(boxes[:1]), labels=torch.tensor([0]))
    return DetDataSample(pred_instances=found, gt_instances=truth if labelled else InstanceData())


@pytest.fixture
def visualizer():
    visualizer = RotatedVisualizer.get_instance("test_rotated_visualizer")
    visualizer.dataset_meta = {"classes": ("car", "судно $_$"), "palette": [RED, BLUE]}
    return visualizer


def test_outlines_lie_on_the_boxes_of_an_enlarged_image(visualizer, tmp_path):
    visualizer.add_datasample("a", BLACK, sample(), out_file=str(tmp_path / "a.png"))
    picture = cv2.imread(str(tmp_path / "a.png"))[..., ::-1]
    top = np.flatnonzero(picture[:, 0].sum(axis=1) == 0)[0]
    assert picture.shape[1] == 2 * 4 * 128
    along, across = np.array([[np.cos(0.5), np.sin(0.5)], [-np.sin(0.5), np.cos(0.5)]])
    for left, colour in ((0, RED), (512, BLUE)):
        panel = picture[top : top + 400, left : left + 512]
        for offset in (30 * along, 10 * across, -10 * across, 10 * across - 25 * along):
            x, y = (4 * (offset + np.array([64, 50]))).astype(int)
            np.testing.assert_allclose(panel[y, x], colour, atol=30)
        assert not panel[200, 256].any()
        assert not panel[290:350, :130].any(), "the weak detection is not drawn"
    assert not BLACK.any()


def test_the_hook_saves_unlabelled_images_of_any_type(visualizer, tmp_path):
    cv2.imwrite(str(tmp_path / "a.pgm"), BLACK[..., 0])
    output = sample(labelled=False)
    output.set_metainfo({"img_path": str(tmp_path / "a.pgm")})
    runner = SimpleNamespace(work_dir=str(tmp_path), timestamp="now")
    DetVisualizationHook(draw=True, test_out_dir="shown").after_test_iter(runner, 0, {}, [output])
    picture = cv2.imread(str(tmp_path / "now/shown/a.pgm.png"))[..., ::-1]
    assert picture.shape[1] == 512
    assert (picture == BLUE).all(axis=2).sum() > 1000


def test_no_detections_leave_the_image_as_it_is(visualizer):
    visualizer.add_datasample("a", BLACK, sample(labelled=False), pred_score_thr=0.95)
    assert not visualizer.get_image()[30:400].any()


def test_upright_boxes_and_quadrilaterals_are_drawn_alike(visualizer, tmp_path):
    def drawn(boxes):
        truth = InstanceData(bboxes=boxes, labels=torch.tensor([0]))
        file = str(tmp_path / "a.png")
        visualizer.add_datasample("a", BLACK, DetDataSample(gt_instances=truth), out_file=file)
        return cv2.imread(file)

    expected = drawn(torch.tensor([[30.0, 20, 40, 20, 0]]))
    for boxes in (
        HorizontalBoxes([[10.0, 10, 50, 30]]),
        torch.tensor([[10.0, 10, 50, 10, 50, 30, 10, 30]]),
    ):
        np.testing.assert_array_equal(drawn(boxes), expected)
