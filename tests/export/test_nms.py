import dataclasses
import importlib.util
import math

import pytest
import torch

from mmext import ops
from mmext.compat.telemetry import import_without_telemetry
from mmext.models.heads.postprocess import Postprocess
from mmext.utils import UserError

onnx = pytest.importorskip("onnx")

from mmext.export import nms, nms_graph  # noqa: E402
from mmext.export.formats import open_onnx  # noqa: E402
from mmext.export.graph_builder import Graph, Value, tensor  # noqa: E402

# Of a 70x100 image, padded to 96x128.
SIZES = [384, 48]
IMAGES = torch.zeros(3, 3, 70, 100)


def metadata(test_cfg=None, **changes):
    return {
        "opset": 17,
        "classes": list("abc"),
        "angle_version": "le90",
        "dynamic": True,
        "pad_size_divisor": 32,
        "strides": [8, 16],
        "boxes_per_cell": [2, 1],
        "test_cfg": dataclasses.asdict(Postprocess(**(test_cfg or {}))),
        **changes,
    }


def open_in_openvino(content):
    if importlib.util.find_spec("openvino") is None:
        pytest.skip("OpenVINO is not installed")
    core = import_without_telemetry("openvino").Core()
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    model = core.compile_model(core.read_model(content), "CPU", options)
    return lambda *inputs: list(map(torch.from_numpy, model([x.numpy() for x in inputs]).values()))


def cells():
    """Three images: a crowd, nothing, and a few boxes."""
    generator, count = torch.Generator().manual_seed(0), sum(SIZES)
    boxes = torch.rand(3, count, 5, generator=generator) * torch.tensor([100, 70, 30, 30, math.tau])
    scores = torch.randperm(9 * count, generator=generator).view(3, count, 3) / (9 * count)
    scores[1] = scores[2, 10:] = 0
    return boxes, scores


CASES = {
    "defaults": metadata(),
    "opset 20, fixed size": metadata(opset=20, dynamic=False, level_sizes=SIZES),
    "nms_pre": metadata(dict(nms_pre=60, iou_threshold=0.4)),
    "by anchor": metadata(dict(nms_pre=60, nms_pre_by_anchor=True, score_thr=0.5)),
    "no limit": metadata(dict(nms_pre=-1, class_agnostic=True, iou_threshold=0.7)),
    "few and large": metadata(dict(max_per_img=7, min_bbox_size=12)),
    "no overlap": metadata(dict(iou_threshold=0)),
    "heading": metadata(heading_labels=[1]),
    "horizontal": metadata(angle_version="horizontal"),
    "nothing": metadata(dict(score_thr=1)),
}


@pytest.mark.parametrize(
    ("name", "opener"),
    [(name, open_onnx) for name in CASES]
    + [(name, open_in_openvino) for name in ("nms_pre", "by anchor", "nothing")],
)
def test_it_keeps_what_the_torch_model_keeps(name, opener):
    info, (boxes, scores) = CASES[name], cells()
    boxes[..., 4] *= name != "horizontal"
    model = nms.nms_model(info)
    onnx.checker.check_model(model, full_check=True)
    outputs = opener(model.SerializeToString())(IMAGES, boxes, scores)
    if name == "no overlap":  # As documented. One pair here has an IoU of 3e-6.
        info = metadata(dict(iou_threshold=1e-5))
    most, counts = info["test_cfg"]["max_per_img"], []
    for image in range(3):
        expected = nms.detections(info, boxes[image], scores[image], SIZES)
        counts.append(len(expected[0]))
        for output, wanted, padding in zip(outputs, expected, (0, 0, -1), strict=True):
            assert len(output[image]) == most
            torch.testing.assert_close(output[image, : counts[-1]], wanted)
            assert (output[image, counts[-1] :] == padding).all()
    assert [count > 0 for count in counts] == [name != "nothing", False, name != "nothing"]


def test_a_box_survives_one_that_was_itself_suppressed():
    # Each overlaps only its neighbours, and the chain is longer than a round's window.
    boxes, scores = torch.zeros(1, sum(SIZES), 5), torch.zeros(1, sum(SIZES), 3)
    boxes[0, :, 0], boxes[0, :, 2:4] = 6 * torch.arange(sum(SIZES)), torch.tensor([10.0, 4])
    scores[0, :, 0] = torch.linspace(1, 0.5, sum(SIZES))
    run = open_onnx(nms.nms_model(metadata()).SerializeToString())
    kept, _, labels = run(IMAGES[:1], boxes, scores)
    torch.testing.assert_close(kept[labels >= 0], boxes[0, ::2])


def test_the_iou_is_that_of_the_polygons():
    generator = torch.Generator().manual_seed(0)
    pairs = torch.rand(2, 20000, 5, generator=generator) * torch.tensor([20, 20, 40, 40, 7])
    # On a lattice, edges and corners coincide. Then equal boxes, thin ones, and no area.
    pairs[:, :8000] = (pairs[:, :8000] / 4).round() * torch.tensor([4, 4, 4, 4, math.pi / 2])
    pairs[1, 7000:9000] = pairs[0, 7000:9000]
    pairs[:, 8500:10000, 3] = 0.1
    pairs[..., :2] += 4000
    graph = Graph("")
    sides = [[Value(graph, "pairs").take(i).take(j, 1) for j in range(5)] for i in range(2)]
    sides = [[*v[:4], graph.op("Cos", v[4]), graph.op("Sin", v[4])] for v in sides]
    graph.name(nms_graph._iou(*sides), "iou")
    proto = graph.finish(
        [tensor("pairs", "float32", pairs.shape)], [tensor("iou", "float32", [None])]
    )
    opsets = [onnx.helper.make_opsetid("", 17)]
    model = onnx.helper.make_model_gen_version(proto, opset_imports=opsets)
    (ious,) = open_onnx(model.SerializeToString())(pairs)
    expected = ops.box_iou_rotated(*pairs.double(), aligned=True).float()
    torch.testing.assert_close(ious, expected, atol=1e-4, rtol=0)


def test_a_wrong_nms_is_found(monkeypatch, tmp_path):
    right = nms_graph._iou
    monkeypatch.setattr(nms_graph, "_iou", lambda first, second: right(first, second) * 0.9)
    with pytest.raises(UserError, match="its NMS keeps other boxes"):
        nms.add_nms(tmp_path / "model.onnx", metadata(), (3, 70, 100))
