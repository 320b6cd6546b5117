"""ONNX files in `Detector` and `test`. An export takes seconds, so all come from one."""

import json
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample

from mmext import apis
from mmext.apis import Detector
from mmext.compat.torch_versions import torch_before
from mmext.engine.checkpoint.classes import matched_labels
from mmext.export import exporter
from mmext.export.description import with_nms
from mmext.export.formats import ONNX_TORCH
from mmext.export.settings import carried_settings
from mmext.inference.onnx_detector import OnnxDetector
from mmext.inference.runtimes import read_metadata
from mmext.utils import UserError
from tests.support.processes import python
from tests.support.released import CHECKPOINT, IMAGE, IMAGES, copy_release

onnx = pytest.importorskip("onnx")
pytest.importorskip("openvino")
pytestmark = pytest.mark.skipif(torch_before(ONNX_TORCH), reason="needs a newer torch")


def rewrite(name, metadata):
    model = onnx.load("dynamic.onnx")
    onnx.helper.set_model_props(model, {"mmext": json.dumps(metadata)} if metadata else {})
    onnx.save(model, name)
    return name


@pytest.fixture(scope="module", autouse=True)
def int8(tmp_path_factory):
    from mmext.export.nms import add_nms

    to_int8 = exporter.to_int8

    def keeping_the_float_file(path, *rest):
        shutil.copy(path, "dynamic.onnx")
        return to_int8(path, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(copy_release(tmp_path_factory.mktemp("onnx_files")))
        patch.setattr(exporter, "to_int8", keeping_the_float_file)
        result = apis.export("run", out="int8.onnx", dynamic=True, nms=True, int8=True)
        metadata = read_metadata("dynamic.onnx")
        add_nms(Path(shutil.copy("dynamic.onnx", "nms.onnx")), with_nms(metadata), (3, 128, 128))
        rewrite("fixed.onnx", metadata | {"dynamic": False})
        rewrite("released.onnx", json.loads(Path("export_metadata.json").read_text()))
        yield result


@pytest.fixture(scope="module")
def mosaic():
    scenes = [cv2.imread(str(path)) for path in sorted(Path(IMAGES).iterdir())]
    return np.vstack([np.hstack(scenes[:2]), np.hstack(scenes[2:])])


def assert_same(found, expected):
    assert len(expected) > 2
    np.testing.assert_array_equal(found.labels, expected.labels)
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=2e-3)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-4)


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("name", ["dynamic", "nms", "fixed", "released"])
def test_a_file_finds_what_torch_finds_on_the_same_tiles(name, runtime, mosaic):
    fixed = name in ("fixed", "released")
    # A file of any size also gets a scale, and tiles that are no multiple of its padding.
    tiling = {} if fixed else {"scale": 1.1, "tile_size": 150}
    detector = Detector(f"{name}.onnx", runtime=runtime, **tiling)
    in_torch = Detector("run", **(tiling or {"tile_size": 128}))
    assert detector.tiling == in_torch.tiling
    assert_same(detector(mosaic), in_torch(mosaic))


def test_a_frame_that_the_pipeline_rounds_into_the_file_is_not_cut():
    resize = dict(type="Resize", scale_factor=0.2082, keep_ratio=True)
    steps = [dict(type="mmext.LoadImage"), resize, dict(type="PackDetInputs")]
    options = {"test_dataloader.dataset.pipeline": steps}
    detector = Detector("config.py", "fixed.onnx", cfg_options=options)
    assert detector.tiling.tile == (617, 617)
    assert detector.pipeline.resized((620, 204)) == (128, 42)
    assert detector.tiles((620, 204)) is None
    assert len(detector.tiles((620, 206))) == 2  # This is 129 px wide.
    asked = Detector("config.py", "fixed.onnx", cfg_options=options, tile_size=617)
    assert len(asked.tiles((620, 204))) == 2


def test_a_threshold_below_the_files_own_counts():
    low = Detector("dynamic.onnx", score_thr=0.02)(IMAGE)
    assert low.scores.min() < 0.05
    assert_same(low, Detector("config.py", CHECKPOINT, score_thr=0.02)(IMAGE))


def test_a_tile_that_fills_the_files_outputs_is_told_once(monkeypatch):
    from mmext.export.nms import add_nms

    said, metadata = [], with_nms(read_metadata("dynamic.onnx"))
    metadata["test_cfg"]["max_per_img"] = 2
    add_nms(Path(shutil.copy("dynamic.onnx", "two.onnx")), metadata, (3, 128, 128))
    monkeypatch.setattr("mmext.inference.detector.warn", said.append)
    detector = Detector("two.onnx")
    assert (len(detector(IMAGE, score_thr=1)), said) == (0, [])
    assert [len(one) for one in detector([IMAGE, IMAGE])] == [2, 2]
    assert ["at most 2 objects" in text for text in said] == [True]


def test_other_sizes_fit_a_file_of_one_size(monkeypatch):
    said = []
    monkeypatch.setattr("mmext.inference.onnx_detector.warn", said.append)
    detector, image = Detector("fixed.onnx", whole=True), cv2.imread(IMAGE)
    assert detector(image[:, :60], score_thr=0.001).boxes[:, 0].max() <= 64
    assert said == []
    large = detector(cv2.resize(image, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST))
    np.testing.assert_allclose(large.boxes[:, :4], 2 * detector(image).boxes[:, :4], atol=1e-3)
    (warning,) = said
    assert "256x256 is shrunk" in warning


def test_a_file_scores_as_torch_does_whatever_the_order_of_the_classes():
    assert apis.test("nms.onnx", errors=False)["dota/mAP"] == pytest.approx(0.875, abs=1e-3)
    options = {"test_dataloader.dataset.metainfo.classes": ("truck", "container", "ship")}
    metrics = apis.test(
        "config.py", "fixed.onnx", runtime="openvino", cfg_options=options, errors_dir="errors"
    )
    assert metrics["dota/mAP"] == pytest.approx(0.875, abs=1e-3)
    assert "fixed.onnx" in Path("errors/errors.html").read_text()


def test_a_pipeline_keeps_its_scale_and_pads_no_further_than_the_file_takes(monkeypatch):
    def with_padding(side, scale):
        resize = dict(type="Resize", scale=scale, keep_ratio=True)
        steps = [resize, dict(type="Pad", size=(side, side)), dict(type="PackDetInputs")]
        return {"test_dataloader.dataset.pipeline": [dict(type="mmext.LoadImage"), *steps]}

    monkeypatch.setattr("mmext.inference.onnx_detector.warn", pytest.fail)
    options = with_padding(128, 112)
    settings = carried_settings(apis.load_config("config.py", cfg_options=options), "abc", None)[0]
    rewrite("padded.onnx", read_metadata("fixed.onnx") | settings)
    expected = Detector("run", whole=True, cfg_options=options)(IMAGE, score_thr=0.1)
    assert_same(Detector("padded.onnx", whole=True)(IMAGE, score_thr=0.1), expected)
    larger = Detector("config.py", "fixed.onnx", scale=1, cfg_options=with_padding(256, 256))
    assert_same(larger(IMAGE), Detector("run")(IMAGE))


def test_a_coco_data_set_is_scored_by_the_labels_of_its_file():
    from mmdet.datasets import CocoDataset

    names = ["container", "ship", "truck"]
    categories = [{"id": i, "name": name} for i, name in enumerate(names)]
    image = {"id": 1, "file_name": "a.png", "width": 8, "height": 8}
    Path("coco.json").write_text(
        json.dumps(dict(images=[image], annotations=[], categories=categories))
    )
    model = OnnxDetector(constant_file("coco.onnx", [30, 20, 16, 10, 0]))
    where = {"ann_file": "coco.json", "data_prefix": {"img": ""}}
    model.follow(CocoDataset(**where, metainfo={"classes": names[::-1]}, test_mode=True))
    (sample,) = model([torch.zeros(3, 128, 128)], [DetDataSample()])
    assert [names[label] for label in sample.pred_instances.labels] == ["ship", "truck"]


def test_labels_are_matched_by_name():
    assert matched_labels(["a", "b", "c"], ["c", "a"]) == [1, -1, 0]
    assert matched_labels(["a", "b"], ["b", "c", "a"]) == [2, 0]
    assert matched_labels(["a", "b"], ["a", "renamed"]) == [0, 1]


def test_int8_keeps_the_predicting_layers_in_float_and_its_weights_within_7_bits(int8):
    graph = onnx.load("int8.onnx").graph
    tensors = {one.name: onnx.numpy_helper.to_array(one) for one in graph.initializer}
    stored = {n.output[0]: n.input[0] for n in graph.node if n.op_type == "DequantizeLinear"}
    names = [stored.get(n.input[1], n.input[1]) for n in graph.node if n.op_type == "Conv"]
    weights = [tensors[name] for name in names]
    # Two stages' box codes, and three classes' scores.
    assert sorted(len(one) for one in weights if one.dtype == np.float32) == [3, 5, 5]
    assert max(abs(one).max() for one in weights if one.dtype == np.int8) <= 64
    assert {node.domain for node in graph.node} == {""}
    assert {len(node.attribute) for node in graph.node if node.op_type == "Shape"} == {0}
    before, after = int8.notes[-1].partition("AP50 ")[2].partition(",")[0].split(" -> ")
    assert float(before) == 0.875
    assert float(after) > 0.8
    for runtime in "onnxruntime", "openvino":
        best = Detector("int8.onnx", runtime=runtime)(IMAGE).boxes[0, :2]
        assert abs(Detector("run")(IMAGE).boxes[:, :2] - best).sum(axis=1).min() < 1


def test_int8_asks_for_its_data_before_it_exports(monkeypatch):
    monkeypatch.setattr(exporter, "trace", pytest.fail)
    for key, value, message in [
        ("train_dataloader", None, "calibrates on training images"),
        ("val_dataloader.dataset.ann_file", "", "val_dataloader gives no labels"),
    ]:
        with pytest.raises(UserError, match=message):
            apis.export("run", int8=True, cfg_options={key: value})


def test_wrong_files_and_settings_are_named(monkeypatch):
    metadata = read_metadata("dynamic.onnx")
    Path("cut.onnx").write_bytes(Path("dynamic.onnx").read_bytes()[:5000])
    onnx.save(onnx.load("dynamic.onnx"), "parts.onnx", save_as_external_data=True)
    for name, options, message in [
        ("cut.onnx", {}, "cut short"),
        ("parts.onnx", {}, "from other files"),
        (rewrite("foreign.onnx", None), {}, "no metadata"),
        (rewrite("new.onnx", metadata | {"format_version": 3}), {}, "Upgrade mmext"),
        ("nms.onnx", {"accelerate": True}, "--accelerate is for a torch model"),
        ("nms.onnx", {"runtime": "tensorrt"}, "--runtime"),
        ("nms.onnx", {"cfg_options": {"model.test_cfg.score_thr": 0.01}}, "built into"),
        ("fixed.onnx", {"cfg_options": {"model.neck.num_outs": 2}}, "built into"),
    ]:
        with pytest.raises(UserError, match=message):
            Detector(name, **options)
    with pytest.raises(UserError, match="ann_file=PATH"):
        apis.test("released.onnx")
    with pytest.raises(UserError, match="is an ONNX file"):
        apis.export("nms.onnx", out="again.onnx")
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(UserError, match="extra `openvino`"):
        Detector("nms.onnx", runtime="openvino")


def test_neither_runtime_reports_its_use(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('It was imported.')")
    program = """
import os, sys
sys.path.insert(0, sys.argv[1])
del os.environ["ORT_DISABLE_TELEMETRY"]
from mmext.compat.telemetry import import_without_telemetry
openvino = import_without_telemetry("openvino")
stub = sys.modules["openvino.tools.ovc.telemetry_utils"].tm
print(stub.__name__, os.environ["ORT_DISABLE_TELEMETRY"], "openvino_telemetry" in sys.modules)
"""
    said = python("-c", program, tmp_path).split()
    assert said == ["openvino.tools.ovc.telemetry_stub", "1", "False"]


def constant_file(name, box, **changes):
    """A file that gives one box, for the classes 0 and 1, whatever the image."""
    outputs = {"boxes": np.float32([[box]]), "scores": np.float32([[[0.9, 0.8, 0]]])}
    helper, kind = onnx.helper, onnx.TensorProto.FLOAT
    graph = helper.make_graph(
        [
            helper.make_node("Constant", [], [key], value=onnx.numpy_helper.from_array(value))
            for key, value in outputs.items()
        ],
        "constant",
        [helper.make_tensor_value_info("images", kind, [1, 3, 128, 128])],
        [helper.make_tensor_value_info(key, kind, one.shape) for key, one in outputs.items()],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)])
    metadata = read_metadata("released.onnx") | {"level_sizes": [1], "scale_factor": 0.5}
    helper.set_model_props(model, {"mmext": json.dumps(metadata | changes)})
    onnx.save(model, name)
    return name


def test_a_heading_keeps_its_front_and_an_upright_box_stays_upright():
    headed = constant_file(
        "headed.onnx", [30, 20, 10, 16, 3], angle_version="heading", heading_labels=[0]
    )
    found = Detector(headed)(IMAGE)
    assert found.heading_labels == (0,)
    expected = [[60, 40, 20, 32, 3], [60, 40, 32, 20, 3 - np.pi / 2]]
    np.testing.assert_allclose(found.boxes, expected, atol=1e-5)
    upright = constant_file("upright.onnx", [30, 20, 16, 10, 0], angle_version="horizontal")
    np.testing.assert_allclose(Detector(upright)(IMAGE).boxes, [[60, 40, 32, 20, 0]] * 2)


def test_an_upright_box_ends_where_the_files_padding_begins():
    upright = constant_file("edge.onnx", [60, 20, 16, 10, 0], angle_version="horizontal")
    np.testing.assert_allclose(Detector(upright)(IMAGE).boxes, [[116, 40, 24, 20, 0]] * 2)


def test_a_file_with_a_heading_is_scored_on_labels_with_a_front():
    rewrite("front.onnx", read_metadata("fixed.onnx") | {"heading_labels": [0]})
    options = {"test_dataloader.dataset.pipeline.1.front_side": 1}
    assert "dota/heading_error" in apis.test("front.onnx", cfg_options=options, errors=False)
    with pytest.raises(UserError, match="loads the labels without theirs"):
        apis.test("front.onnx")
    with pytest.raises(UserError, match="the model predicts no heading"):
        apis.test("fixed.onnx", cfg_options=options)
