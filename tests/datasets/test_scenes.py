import cv2
import numpy as np
import pytest
import torch

from mmext import ops
from mmext.datasets import SCENE_CLASSES, generate_scenes, read_dota_labels
from mmext.evaluation import Detections, GroundTruth, score_detections
from mmext.structures import corners_to_boxes
from mmext.utils import UserError


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("scenes")
    generate_scenes(root, 60, seed=0)
    return [read_dota_labels(path, SCENE_CLASSES) for path in sorted(root.glob("labelTxt/*"))]


def boxes_of(labels):
    return corners_to_boxes(torch.from_numpy(labels.corners)).float()


def test_objects_are_long_varied_apart_and_on_the_image(scenes):
    assert 5 <= np.mean([len(scene) for scene in scenes]) <= 10
    _, _, length, width, angle = torch.cat([boxes_of(scene) for scene in scenes]).numpy().T
    assert 27.8 < length.min() < 30 < 75 < length.max() < 80.2
    assert 2.9 < (length / width).min() < (length / width).max() < 5.1
    assert np.histogram(angle, 6, (-np.pi / 2, np.pi / 2))[0].min() > len(angle) / 12
    assert np.bincount(np.hstack([scene.class_ids for scene in scenes])).min() > len(angle) / 5
    for scene in scenes:
        assert 0 <= scene.corners.min() < scene.corners.max() <= 192
        assert ops.box_iou_rotated(boxes_of(scene), boxes_of(scene)).triu(1).max() < 1e-5


def test_axis_aligned_boxes_score_far_lower(scenes):
    def upright(scene):
        low, high = scene.corners.min(axis=1), scene.corners.max(axis=1)
        return np.column_stack([(low + high) / 2, high - low, np.zeros(len(scene))])

    def mean_ap(detect):
        images = [
            (
                Detections(detect(scene), scene.class_ids, np.ones(len(scene))),
                GroundTruth(boxes_of(scene).numpy(), scene.class_ids, np.zeros(len(scene), bool)),
            )
            for scene in scenes
        ]
        return np.mean([score.ap for score in score_detections(images, len(SCENE_CLASSES))[0]])

    assert mean_ap(lambda scene: boxes_of(scene).numpy()) == 1
    assert mean_ap(upright) < 0.3


def test_scenes_depend_on_the_seed_alone_and_replace_earlier_ones(tmp_path):
    def generate(count, seed):
        generate_scenes(tmp_path, count, seed=seed, size=96)
        return {path.name: path.read_bytes() for path in tmp_path.glob("*/*")}

    state = np.random.get_state()[1].copy()
    three, two, other = generate(3, 1), generate(2, 1), generate(2, 2)
    assert np.array_equal(np.random.get_state()[1], state)
    assert len(two) == 4
    assert two.items() < three.items()
    assert not set(other.values()) & set(three.values())
    assert cv2.imread(str(tmp_path / "images/scene_00001.png")).shape == (96, 96, 3)
    with pytest.raises(UserError, match="size >= 96"):
        generate_scenes(tmp_path, 1, seed=0, size=32)
