"""One file with NMS and dynamic sizes, at opset 17, by the lines in docs/how_to/export.md."""

import importlib.util
from dataclasses import replace

import cv2
import pytest
import torch

from mmext.compat.torch_versions import torch_before
from mmext.export import formats
from mmext.export.check import box_distances, generated_images
from mmext.inference.runtimes import open_session, read_metadata
from mmext.utils import UserError
from tests.docs.pages import ROOT, Page
from tests.docs.reader import Reader
from tests.export.test_export import lively
from tests.export.test_obbnet import CONFIG, SMALL

# isort: split
from mmdet.structures import DetDataSample

onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.skipif(torch_before(formats.ONNX_TORCH), reason="It cannot write ONNX")

from mmext.export import onnx_graph  # noqa: E402

SETTINGS = dict(
    backbone=SMALL["model.backbone"],
    neck=dict(in_channels=[16]),
    bbox_head=dict(strides=[8], angle_version="le135"),
    test_cfg=dict(score_thr=0.02, nms_pre=100),
)
IMAGE = generated_images(1, (3, 75, 130))[0]


@pytest.fixture(scope="module")
def model():
    return lively(CONFIG, {"model": SETTINGS})


@pytest.fixture(scope="module")
def page(model, tmp_path_factory):
    folder, reader = tmp_path_factory.mktemp("final"), Reader()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        (folder / "my_config.py").write_text(f"_base_ = {str(CONFIG)!r}\nmodel = {SETTINGS}")
        meta = {"dataset_meta": {"classes": list("abc")}}
        torch.save({"state_dict": model.state_dict(), "meta": meta}, "model.pth")
        (folder / "images").mkdir()
        cv2.imwrite("images/0001.png", IMAGE.permute(1, 2, 0).byte().numpy())
        for block in Page(ROOT / "docs/how_to/export.md").blocks():
            if "test_final_boxes.py" in block.note:
                assert len(block.lines()) < 10
                code = block.code.replace("--dynamic", "--dynamic --opset 17 --size 50x30")
                reader.follow(replace(block, code=code, note=""))
    return str(folder / "final.onnx"), reader.names


def assert_as_the_model(model, image, boxes, scores, labels):
    sample = DetDataSample(metainfo=dict(img_shape=image.shape[1:]))
    with torch.no_grad():
        expected = model.test_step({"inputs": [image], "data_samples": [sample]})[0].pred_instances
    boxes, scores, labels = (torch.from_numpy(x[labels >= 0]) for x in (boxes, scores, labels))
    assert len(expected) > 1
    assert labels.tolist() == expected.labels.tolist()
    torch.testing.assert_close(scores, expected.scores, atol=1e-5, rtol=0)
    assert box_distances(boxes, expected.bboxes).max() < 1e-2
    assert (boxes[:, 2] >= boxes[:, 3]).all()
    assert boxes[:, 4].abs().max() <= torch.pi / 2


def test_the_documented_lines_give_the_models_detections(page, model):
    assert_as_the_model(model, IMAGE, *(page[1][name] for name in ("boxes", "scores", "labels")))


@pytest.mark.skipif(importlib.util.find_spec("openvino") is None, reason="It is not installed")
def test_openvino_runs_it_at_any_size(page, model):
    run = open_session(page[0], "openvino")
    for images in (generated_images(2, (3, 64, 61)), IMAGE[None]):
        for image, *outputs in zip(images, *run(images.numpy()), strict=True):
            assert_as_the_model(model, image, *outputs)


def test_the_file_suits_tensorrt_8_and_marks_its_decoding(page):
    file, metadata = onnx.load(page[0]), read_metadata(page[0])
    assert [(entry.domain, entry.version) for entry in file.opset_import] == [("", 17)]
    (loop,) = (node for node in file.graph.node if node.op_type == "Loop")
    nodes = [*file.graph.node, *loop.attribute[0].g.node]
    assert {len(node.attribute) for node in nodes if node.op_type == "Shape"} == {0}
    decoding = {node.op_type for node in nodes if node.name.startswith("decode/")}
    layers = {node.op_type for node in nodes if not node.name.startswith("decode/")}
    assert {"Exp", "Sigmoid", "Loop"} <= decoding - layers
    assert {"Conv", "Relu"} <= layers - decoding
    shapes = {
        value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*file.graph.input, *file.graph.output)
    }
    most = metadata["test_cfg"]["max_per_img"]
    assert shapes == {
        "images": ["batch", 3, "height", "width"],
        "boxes": ["batch", most, 5],
        "scores": ["batch", most],
        "labels": ["batch", most],
    }
    keys = ("format_version", "angle_version", "dynamic", "nms", "strides", "level_sizes")
    assert [metadata[key] for key in keys] == [2, "le90", True, True, [8], [32]]


@pytest.mark.parametrize("node", ["Mish(x)", "Resize<antialias=1>(x)"])
def test_what_opset_17_lacks_is_named(node):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 18]> g (float[1] x) => (float[1] y) {{ y = {node} }}'
    )
    with pytest.raises(UserError, match=r"opset 17 lacks\. Pass --opset 18"):
        onnx_graph.tidy(model, 17)
