import copy
import json
import math
import sys
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

from benchmarks.export_parity import documented_detectors
from mmext.apis import ExportResult, export, find_config, load_config
from mmext.cli.main import main
from mmext.compat.torch_versions import torch_before
from mmext.export import exporter, formats
from mmext.export.check import box_distances, check_export
from mmext.export.layers import SampledAlignConv
from mmext.export.preprocessing import export_input
from mmext.models import AlignConv, ExportableS2ANet
from mmext.models.layers.conversion import convert_layer
from mmext.models.layers.cpu import conv2d
from mmext.utils import UserError
from tests.docs.pages import ROOT, Page
from tests.docs.reader import Reader
from tests.export.families import lively_model

# isort: split
from mmdet.structures import DetDataSample
from mmengine import Config

onnx = pytest.importorskip("onnx")

# Neither side is a multiple of the preprocessor's 32.
SHAPE = (3, 30, 50)
IMAGE = np.random.default_rng(0).integers(256, size=(60, 100, 3), dtype=np.uint8)
CLASSES = ["car", "船 $1"]
CONFIG = """
_base_ = [{base!r}]
_head = dict(num_classes=2, in_channels=8, feat_channels=16, stacked_convs=0)
model = dict(
    winograd=True,
    data_preprocessor=dict(pad_value=0.5),
    backbone=dict(
        depth=18, stem_channels=8, base_channels=8, num_stages=1, strides=[2], dilations=[1],
        out_indices=[0], init_cfg=dict(checkpoint="absent.safetensors"),
    ),
    neck=dict(in_channels=[8], out_channels=8, start_level=0, num_outs=2),
    bbox_head_init=dict(anchor_generator=dict(strides=[8, 16]), **dict(_head, feat_channels=8)),
    bbox_head_refine=dict(frm_cfg=dict(strides=[8, 16]), **_head),
    test_cfg=dict(score_thr=0.1, max_per_img=12, nms=dict(iou_threshold=0.3)),
)
_resize = dict(type="Resize", scale=(50, 30), keep_ratio=True)
test_dataloader = dict(dataset=dict(pipeline=[_resize]))
"""


def settings(convention, **coder):
    options = {"model.bbox_head_init.anchor_generator.angle_version": convention}
    for head in ("init", "refine"):
        options[f"model.bbox_head_{head}.bbox_coder"] = dict(angle_version=convention, **coder)
    return options


LE90 = settings("le90", edge_swap=True, norm_factor=None)
MMROTATE0 = {
    "model.bbox_head_init.anchor_generator.angle_version": None,
    "model.bbox_head_refine.frm_cfg.share_weights": False,
}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "my_config.py"
    path.write_text(CONFIG.format(base=str(find_config("_base_/models/s2anet_r50_fpn.py"))))
    return path


def lively(config, options=None, stages=1):
    cfg = load_config(config, cfg_options=options)
    if stages > 1:
        cfg.model.update(bbox_head_refine=[cfg.model.bbox_head_refine] * stages, train_cfg=None)
    return lively_model(cfg)


@pytest.fixture(scope="module")
def model(config):
    return lively(config)


@pytest.fixture(scope="module")
def checkpoint(config, model):
    path = config.with_name("model.pth")
    meta = {"dataset_meta": {"classes": CLASSES}}
    torch.save({"state_dict": model.state_dict(), "meta": meta}, path)
    return path


@pytest.fixture(scope="module")
def page(config, checkpoint):
    """Follow docs/how_to/export.md, with Winograd's method in every 3x3 convolution that allows it.

    Exports take seconds each, so these are the only ones, and the two files share a trace.
    """
    seen = SimpleNamespace(results=[], winograd_inputs=set())
    convolve, programs = conv2d.run, {}

    def watched_convolve(input, *rest):
        seen.winograd_inputs.add(type(input))
        return convolve(input, *rest)

    def watched_export(*args, **options):
        seen.results.append(export(*args, **options))
        return seen.results[-1]

    def trace_once(network, shape, dynamic):
        key = (network.with_anchors, *shape)
        if key not in programs:
            programs[key] = formats.trace(network, shape)
        return programs[key]

    if torch_before(formats.ONNX_TORCH):
        pytest.skip("This torch cannot write ONNX")
    reader = Reader()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(config.parent)
        patch.setattr(conv2d, "is_channels_last", lambda input: True)
        patch.setattr(conv2d, "run", watched_convolve)
        patch.setattr(exporter, "export", watched_export)
        patch.setattr(exporter, "trace", trace_once)
        (config.parent / "images").mkdir()
        cv2.imwrite("images/0001.png", IMAGE)
        for block in Page(ROOT / "docs/how_to/export.md").blocks():
            if block.note.startswith("run by") and "test_export.py" not in block.note:
                continue
            if ".pt2" in block.code:
                patch.setitem(sys.modules, "onnxruntime", None)
            reader.follow(replace(block, note="") if block.note.startswith("run by") else block)
    seen.results = [replace(result, path=config.parent / result.path) for result in seen.results]
    seen.names = reader.names
    return seen


@pytest.fixture(scope="module")
def exported(page):
    return page.results[0]


def foreign_operators(module):
    parts = [part for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
    targets = {str(node.target) for part in parts for node in part.graph.nodes}
    return {target for target in targets if target.startswith("mmext")}


def check(model, run, probed=None):
    probed = probed or ExportableS2ANet(model, with_anchors=True)
    return check_export(model, SHAPE, run, lambda: probed)


def test_the_file_is_standard_and_stands_alone(exported, model):
    assert isinstance(exported, ExportResult)
    assert list(exported.path.parent.glob("*onnx*")) == [exported.path]
    file = onnx.load(exported.path, load_external_data=False)
    assert [(entry.domain, entry.version) for entry in file.opset_import] == [("", 18)]
    assert {node.domain for node in file.graph.node} == {""}
    assert not file.functions
    assert sum(node.op_type == "GridSample" for node in file.graph.node) == 2
    shapes = {
        value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*file.graph.input, *file.graph.output)
    }
    assert shapes == {
        "images": ["batch", 3, 30, 50],
        "boxes": ["batch", 40, 5],
        "scores": ["batch", 40, 2],
    }
    filters = model.bbox_head_refine[0].or_conv.rotate_arf().detach().numpy()
    assert any(
        np.array_equal(onnx.numpy_helper.to_array(w), filters) for w in file.graph.initializer
    )
    assert b".py" not in exported.path.read_bytes()

    (entry,) = file.metadata_props
    info = json.loads(entry.value)
    assert (entry.key, info) == ("mmext", exported.metadata)
    assert (info["format_version"], info["classes"], info["angle_version"]) == (1, CLASSES, "le135")
    assert info["level_sizes"] == [32, 8]
    assert (info["test_cfg"]["score_thr"], info["test_cfg"]["iou_threshold"]) == (0.1, 0.3)
    pixel = torch.tensor(info["pad_colour"]).view(3, 1, 1)
    padding = model.data_preprocessor({"inputs": [pixel]})["inputs"]
    torch.testing.assert_close(padding, torch.full_like(padding, 0.5))
    assert 0 < exported.box_error < 1e-4
    assert 0 < exported.score_error < 1e-4


@pytest.mark.parametrize("cap", [{}, {"nms_pre": 3}, {"nms_pre": 3, "nms_pre_by_anchor": True}])
def test_the_documented_lines_give_the_models_detections(exported, config, cap):
    model = lively(config, {f"model.test_cfg.{key}": value for key, value in cap.items()})
    inputs = torch.from_numpy(cv2.resize(IMAGE, (50, 30))).permute(2, 0, 1)
    sample = DetDataSample(metainfo=dict(img_shape=(30, 50), scale_factor=(0.5, 0.5)))
    with torch.no_grad():
        expected = model.test_step({"inputs": [inputs], "data_samples": [sample]})[0].pred_instances
    assert len(expected) > 1
    assert cap or expected.labels.unique().tolist() == [0, 1]
    detect, _ = documented_detectors(exported.path)
    detect.__globals__["test"].update(cap)
    boxes, scores, labels = map(torch.from_numpy, detect(IMAGE))
    assert labels.tolist() == expected.labels.tolist()
    torch.testing.assert_close(scores, expected.scores, atol=1e-5, rtol=0)
    assert box_distances(boxes, expected.bboxes).max() < 1e-2


def test_the_documented_ways_of_nms_differ_only_as_documented(exported):
    bar = [50, 50, 40, 8]
    boxes = np.float32([[*bar, 0.6], [*bar, 0.7], [*bar, -0.6], [*bar, 0.6], [50, 50, 4, 2, 0.6]])
    scores, groups = np.float32([0.8, 0.5, 0.4, 0.9, 0.3]), np.array([0, 0, 0, 1, 1])
    detectors = documented_detectors(exported.path)
    for detect, keep in zip(detectors, ([3, 0, 2, 4], [3, 0, 2]), strict=True):
        names = detect.__globals__
        assert names["suppress"](boxes, scores, groups).tolist() == keep
        names["test"]["score_thr"] = 1
        nothing = detect(np.zeros((9, 70, 3), np.uint8))
        assert [part.shape for part in nothing] == [(0, 5), (0,), (0,)]


@pytest.mark.parametrize(
    ("options", "stages"),
    [(settings("oc"), 1), (LE90, 1), (MMROTATE0, 1), (LE90, 2)],
    ids=["oc", "le90", "mmrotate0", "cascade"],
)
def test_each_setting_has_a_standard_form(config, options, stages):
    model = lively(config, options, stages)
    assert max(check(model, ExportableS2ANet(model))) < 1e-4
    assert type(model.bbox_head_refine[0].feat_refine_module) is AlignConv


@pytest.mark.parametrize("order", [{}, {"bgr_to_rgb": True}, {"rgb_to_bgr": True}])
@pytest.mark.parametrize("scaling", [{}, {"mean": [10.0, 20, 30], "std": [2.0, 3, 4]}])
def test_it_preprocesses_as_the_model_does(model, order, scaling):
    preprocessor = type(model.data_preprocessor)(pad_size_divisor=8, **order, **scaling)
    model = copy.deepcopy(model)
    model.data_preprocessor = preprocessor
    images = torch.arange(90.0).view(2, 3, 3, 5)
    expected = preprocessor({"inputs": list(images)})["inputs"]
    assert torch.equal(ExportableS2ANet(model)._preprocess(images), expected)


@pytest.mark.parametrize(("size", "kernel", "groups"), [((1, 1), 3, 1), ((3, 4), 5, 2)])
def test_sampling_has_the_deformable_convolutions_border(size, kernel, groups):
    generator = torch.Generator().manual_seed(0)
    deformable = AlignConv(4, kernel, [8], deform_groups=groups)
    deformable.deform_conv.weight.data.uniform_(generator=generator)
    sampled = convert_layer(deformable, SampledAlignConv)
    x = torch.rand(200, 4, *size, generator=generator)
    # On a lattice of quarter cells, so that taps fall on, between and beyond the last cells.
    boxes = 2.0 * torch.randint(-8, 24, (200, math.prod(size), 5), generator=generator)
    boxes[..., 2:4] = boxes[..., 2:4].abs() * kernel
    boxes[:100, :, 4] = 0
    boxes[-1, :, :2] = 1e20
    expected = deformable([x], boxes)[0]
    assert (expected == 0).any()
    assert (expected > 0).any()
    torch.testing.assert_close(sampled([x], boxes)[0], expected, atol=1e-4, rtol=1e-4)


def set_attribute(name, value):
    def plant(graph):
        node = [node for node in graph.node if node.op_type == "GridSample"][-1]
        (attribute,) = (attribute for attribute in node.attribute if attribute.name == name)
        attribute.CopyFrom(onnx.helper.make_attribute(name, value))

    return plant


def unrotate_filters(graph):
    (weight,) = (w for w in graph.initializer if list(w.dims) == [16, 8, 3, 3])
    filters = onnx.numpy_helper.to_array(weight)[::8].repeat(8, axis=0)
    weight.CopyFrom(onnx.numpy_helper.from_array(filters, weight.name))


@pytest.mark.parametrize(
    "plant",
    [set_attribute("padding_mode", "border"), set_attribute("align_corners", 1), unrotate_filters],
    ids=["border", "corners", "filters"],
)
def test_a_wrong_file_is_not_kept(
    plant, exported, config, checkpoint, tmp_path, monkeypatch, capsys
):
    file = onnx.load(exported.path)
    plant(file.graph)

    def write(network, metadata, path):
        onnx.save(file, path)

    faulty = replace(formats.FORMATS[".onnx"], write=write)
    monkeypatch.setitem(formats.FORMATS, ".onnx", faulty)
    monkeypatch.setattr("mmext.export.exporter.trace", lambda network, shape, dynamic: network)
    out = tmp_path / "model.onnx"
    out.write_text("an earlier file")
    assert main(["export", str(config), str(checkpoint), "--out", str(out), "--size", "50x30"]) == 1
    said = capsys.readouterr().err
    assert "[3/3] Checking the file" in said
    assert "differs from the torch model" in said
    assert list(tmp_path.iterdir()) == [out]
    assert out.read_text() == "an earlier file"


def at_one_cell(values, change):
    values = values.clone()
    values[-1, 5] = change(values[-1, 5])
    return values


def plus(*steps):
    return lambda boxes, scores: (at_one_cell(boxes, lambda box: box + torch.tensor(steps)), scores)


FAULTS = {
    "a centre": (plus(0.5, 0, 0, 0, 0), "boxes differ"),
    "an angle": (plus(0, 0, 0, 0, 0.02), "boxes differ"),
    "a half turn": (plus(0, 0, 0, 0, math.pi), "le135 convention"),
    "NaN": (plus(math.nan, 0, 0, 0, 0), "NaN"),
    "a score": (lambda b, s: (b, at_one_cell(s, lambda score: score * 1.01)), "scores by 0.01"),
    "a fixed batch": (lambda b, s: (b[:1], s[:1]), "shapes"),
    "mixed images": (lambda b, s: (b.roll(1, 0), s), "batch of 3"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_check_finds(name, config):
    fault, message = FAULTS[name]
    model = lively(config)
    # As after training, when nearly every score is tiny.
    model.bbox_head_refine[0].retina_cls.bias.data -= 5
    network = ExportableS2ANet(model)
    with pytest.raises(UserError, match=message):
        check(model, lambda images: fault(*network(images)))


@pytest.mark.parametrize("column", [2, 4], ids=["square", "end of the range"])
def test_only_rounding_may_reorder_the_taps(config, column):
    model = lively(config, LE90)
    last = model.bbox_head_init.retina_reg
    last.weight.data[column] = last.bias.data[column] = 0
    if column == 2:
        last.weight.data[3] = last.bias.data[3] = 0
    else:
        last.weight.data[2:4], last.bias.data[2:4] = 0, torch.tensor([0.5, 0])
    rounded = copy.deepcopy(model)
    last.bias.data[column] = 1e-6
    rounded.bbox_head_init.retina_reg.bias.data[column] = -1e-6
    network = ExportableS2ANet(rounded)
    assert max(check(model, network, ExportableS2ANet(rounded, with_anchors=True))) < 1e-4
    with pytest.raises(UserError, match="differ"):
        check(model, network)


def test_anchors_in_another_convention_are_no_tie(model):
    wrong = copy.deepcopy(model)
    wrong.bbox_head_init.bbox_coder.angle_version = "le90"
    with pytest.raises(UserError, match="differ"):
        check(model, ExportableS2ANet(wrong), ExportableS2ANet(wrong, with_anchors=True))


def test_a_square_may_swap_its_sides():
    box = torch.tensor([5.0, 6, 10.0001, 10, 0.3])
    assert box_distances(box, torch.tensor([5, 6, 10.0001, 10, 0.3 + math.pi / 2])) < 1e-3
    assert box_distances(box, torch.tensor([5, 6, 10.0001, 10, 0.3 + math.pi / 4])) > 5


def test_a_diverged_model_is_named(config):
    model = lively(config)
    model.bbox_head_refine[0].retina_cls.bias.data[1] = math.nan
    with pytest.raises(UserError, match="diverged"):
        check(model, ExportableS2ANet(model))


def test_a_program_stands_alone_too(page, exported):
    result = page.results[1]
    assert (result.runtime, {**result.metadata, "opset": 18}) == ("torch.export", exported.metadata)
    assert page.names["info"] == result.metadata
    assert [page.names[name].shape for name in ("boxes", "scores")] == [(5, 40, 5), (5, 40, 2)]
    assert foreign_operators(page.names["network"]) == set()
    assert b".py" not in result.path.read_bytes()


def test_the_ordinary_network_exports_saves_and_loads(page, config, model):
    network = torch.export.load(config.with_name("network.pt2")).module()
    ours = {"mmext.deform_conv2d.default", "mmext.active_rotated_filter.default"}
    assert foreign_operators(network) == ours
    images = torch.randn(1, 3, 128, 128, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(network(images), model(images), atol=1e-4, rtol=1e-4)


def test_no_graph_holds_winograds_method(page):
    # The model that the files were checked against took it. A tracer's tensors are of a subclass.
    assert page.winograd_inputs == {torch.Tensor}


def test_a_missing_package_is_named(config, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.7.0")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UserError, match="pip install onnx onnxruntime onnxscript"):
        export(config, checkpoint, tmp_path / "model.onnx")


def test_a_torch_too_old_for_onnx_is_named(config, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.6.0+cpu")
    with pytest.raises(UserError, match=r"needs torch 2\.7 or later, and this is 2\.6\.0.*\.pt2"):
        export(config, checkpoint, tmp_path / "model.onnx")


@pytest.mark.skipif(not torch_before(formats.ONNX_TORCH), reason="The page covers it")
def test_a_torch_too_old_for_onnx_writes_a_program(config, checkpoint, tmp_path):
    result = export(config, checkpoint, tmp_path / "model.pt2", size=(50, 30))
    boxes, _ = torch.export.load(str(result.path)).module()(torch.zeros(5, *SHAPE))
    assert boxes.shape == (5, 40, 5)


def test_layers_that_cannot_be_exported_are_named(model):
    class Rotating(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = model.bbox_head_refine[0].or_conv

        def forward(self, x):
            with torch.no_grad():
                x = self.conv(x)
            return x + 1

    class Branching(torch.nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(UserError, match=r"not standard: mmext\.active_rotated_filter"):
        formats.trace(Rotating(), (8, 4, 4))
    with pytest.raises(UserError, match="cannot trace the model"):
        formats.trace(Branching(), (8, 4, 4))


def test_mistakes_are_refused_and_leave_nothing(config, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "ONNX_TORCH", "2.4")  # No export is reached.
    (tmp_path / "folder.onnx").mkdir()
    (tmp_path / "link.onnx").symlink_to(checkpoint)
    other = find_config("oriented_rcnn/oriented_rcnn_r50_dota.py")
    good = dict(config=config, checkpoint=checkpoint, out=tmp_path / "new" / "m.onnx", size=32)
    for change, message in [
        (dict(config=other), "Only one-stage detectors .* has a second stage"),
        (dict(cfg_options={"model.bbox_head_refine.feat_channels": 8}), "does not fit"),
        (dict(cfg_options={"test_dataloader": None}), "lacks test_dataloader, which exporting"),
        (dict(checkpoint=tmp_path / "absent.pth"), "no checkpoint file"),
        (dict(out=tmp_path / "m.pth"), "must end in .onnx"),
        *((dict(opset=opset), "--opset") for opset in (16, 21, "17")),
        (dict(out=tmp_path / "m.pt2", nms=True), "need an .onnx file"),
        (dict(out=tmp_path / "folder.onnx"), "is a folder"),
        (dict(out=tmp_path / "link.onnx"), "is the input"),
        (dict(out=checkpoint / "m.onnx"), "Cannot make the output folder"),
        *((dict(size=size), "from 1 to 8192") for size in (0, (32, 8193), (1, 2, 3), 3.5, "32")),
    ]:
        with pytest.raises(UserError, match=message):
            export(**{**good, **change})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder.onnx", "link.onnx"]


def test_the_default_size_follows_the_test_pipeline(tiny_config):
    def chosen(*steps, size=None, **changes):
        dataset = {**tiny.test_dataloader.dataset, **changes}
        dataset["pipeline"] = [dict(type="mmext.LoadImage"), *steps, dict(type="PackDetInputs")]
        loader = dict(dataset=dict(type="RepeatDataset", dataset=dataset))
        found = export_input(Config(dict(test_dataloader=loader)), size)
        return found.size, found.scale_factor, " ".join(found.notes)

    tiny = load_config(tiny_config)
    half = dict(type="Resize", scale_factor=0.5)
    assert chosen(half)[:2] == ((64, 64), 0.5)
    assert chosen(half, dict(type="ConvertBoxType"), size=(9, 7)) == ((9, 7), 0.5, "")
    assert chosen(dict(type="Resize", scale=(800, 512), keep_ratio=True))[:2] == ((800, 512), None)
    size, factor, notes = chosen(half, data_root="absent")
    assert (size, factor) == ((1024, 1024), 0.5)
    assert "no test image could be read" in notes
    size, _, notes = chosen(dict(type="Resize", scale=64), dict(type="Pad", size=(96, 64)))
    assert size == (96, 64)
    assert "yourself: Resize without keep_ratio, Pad." in notes


def test_a_full_disk_is_named(config, checkpoint, tmp_path, monkeypatch):
    def full_disk(path, data):
        raise OSError(28, "No space left on device")

    program = torch.export.export(torch.nn.Identity(), (torch.zeros(1),))
    monkeypatch.setattr(exporter, "trace", lambda network, shape, dynamic: program)
    monkeypatch.setattr("pathlib.Path.write_bytes", full_disk)
    with pytest.raises(UserError, match="No space left on device"):
        export(config, checkpoint, tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())


def test_the_summary_escapes_a_class_name(exported):
    result = replace(exported, metadata={**exported.metadata, "classes": ["a\x1b[2J", "船"]})
    assert r"a\x1b[2J, 船" in str(result)
