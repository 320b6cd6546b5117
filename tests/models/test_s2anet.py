from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

from mmext.models import RBboxOverlaps2D
from mmext.models.layout import feed_channels_last
from mmext.ops import DeformConv2d
from mmext.registry import MODELS
from mmext.structures import CONVENTIONS, RotatedBoxes, regularize_boxes
from mmext.utils import UserError
from tests.support.forked import forked

# isort: split
from mmdet.structures import DetDataSample
from mmengine import Config
from mmengine.structures import InstanceData

CONFIGS = Path(__file__).parents[2] / "configs"
BOXES = [[20.0, 24, 30, 10, 0.5], [44, 40, 12, 34, 7.0]]


def small_config(convention="le135"):
    model = Config.fromfile(CONFIGS / "_base_/models/s2anet_r50_fpn.py").model
    model.backbone.update(depth=18, base_channels=4, frozen_stages=-1, init_cfg=None)
    model.neck.update(in_channels=[4, 8, 16, 32], out_channels=16, num_outs=3)
    for head in (model.bbox_head_init, model.bbox_head_refine):
        head.update(num_classes=2, in_channels=16, feat_channels=16, stacked_convs=1)
        head.bbox_coder.angle_version = convention
    model.bbox_head_init.anchor_generator.update(strides=[8, 16, 32], angle_version=convention)
    model.bbox_head_refine.frm_cfg.strides = [8, 16, 32]
    return model


def build(config):
    torch.manual_seed(0)
    model = MODELS.build(config)
    model.init_weights()
    return model


def batch(model, *images):
    """Make a batch of noise from pairs of an image's size and its boxes."""
    generator = torch.Generator().manual_seed(0)
    inputs, samples = [], []
    for size, boxes in images:
        inputs.append(torch.randint(256, (3, *size), dtype=torch.uint8, generator=generator))
        objects = InstanceData(bboxes=RotatedBoxes(boxes), labels=torch.arange(len(boxes)))
        samples.append(DetDataSample(gt_instances=objects, metainfo=dict(img_shape=size)))
    return model.data_preprocessor(dict(inputs=inputs, data_samples=samples))


def total_loss(model, data):
    return sum(model(**data, mode="loss").values())


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_it_learns_one_image(convention):
    config = small_config(convention)
    for head in (config.bbox_head_init, config.bbox_head_refine):
        head.norm_cfg = dict(type="GN", num_groups=2)
    model = build(config)
    data = batch(model, ((64, 64), BOXES))
    optimizer = torch.optim.Adam(model.parameters(), 5e-3, foreach=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 120)
    for _ in range(120):
        optimizer.zero_grad()
        total_loss(model, data).backward()
        optimizer.step()
        schedule.step()
    found = model.eval()(**data, mode="predict")[0].pred_instances[:2]
    assert sorted(found.labels.tolist()) == [0, 1]
    wanted = torch.tensor(BOXES)[found.labels]
    # No upright box has an IoU of 0.6 with either object.
    assert RBboxOverlaps2D()(found.bboxes, wanted, is_aligned=True).min() > 0.6
    torch.testing.assert_close(found.bboxes, regularize_boxes(found.bboxes, convention))


@pytest.mark.parametrize("boxes", [BOXES, []])
@pytest.mark.parametrize("stacked_convs", [0, 2])
def test_every_parameter_of_a_cascade_gets_a_gradient(boxes, stacked_convs):
    config = small_config()
    config.bbox_head_refine.stacked_convs = stacked_convs
    config.bbox_head_refine = [config.bbox_head_refine] * 2
    config.train_cfg.stage_loss_weights = [1.0, 0.5]
    model = build(config)
    losses = model(**batch(model, ((70, 100), boxes), ((20, 9), [])), mode="loss")
    stages = ("init", "refine_0", "refine_1")
    assert list(losses) == [f"loss_{kind}_{s}" for s in stages for kind in ("cls", "bbox")]
    sum(losses.values()).backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())


def test_inference_sees_what_the_last_stage_trains_on():
    config = small_config()
    config.bbox_head_refine = [config.bbox_head_refine] * 2
    config.train_cfg.stage_loss_weights = [1.0, 1.0]
    model = build(config)
    data = batch(model, ((64, 96), BOXES))
    seen = []
    model.bbox_head_refine[1].register_forward_hook(lambda _, args, result: seen.append(result))
    total_loss(model, data)
    torch.testing.assert_close(model(**data, mode="tensor"), seen[0], atol=0, rtol=0)


def test_layout_precision_and_earlier_batches_do_not_change_the_loss():
    config = small_config()
    # Any narrower, and torch's own channels-last backward pass writes out of bounds.
    config.backbone.base_channels = 16
    config.neck.in_channels = [16, 32, 64, 128]
    model = build(config)
    data = batch(model, ((64, 96), BOXES), ((60, 60), BOXES[:1]))
    expected = total_loss(model, data)
    with torch.inference_mode():
        model(**batch(model, ((96, 64), [])), mode="predict")
        model(**data, mode="predict")
    model.to(memory_format=torch.channels_last)
    data["inputs"] = data["inputs"].contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(total_loss(model, data), expected, atol=0, rtol=1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        loss = total_loss(model, data)
        model.bbox_head_refine[0].test_cfg.update(score_thr=0)
        found = model(**data, mode="predict")[0].pred_instances
    torch.testing.assert_close(loss, expected, atol=0, rtol=0.02)
    loss.backward()
    assert len(found) > 0
    assert found.bboxes.dtype == found.scores.dtype == torch.float32


@pytest.mark.parametrize("width", [8, 16])
def test_channels_last_reaches_every_layer_unless_training_in_it_is_unsafe(width):
    config = small_config()
    config.backbone.base_channels = width
    config.neck.in_channels = [width, 2 * width, 4 * width, 8 * width]
    model = build(config)
    note = feed_channels_last(model)
    assert "layer2.0.downsample.0" in note if width == 8 else note is None
    seen = set()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d | DeformConv2d):
            layer.register_forward_pre_hook(lambda _, args: seen.add(args[0].stride(1) == 1))
    for training in (True, False):
        seen.clear()
        model.train(training)(**batch(model, ((64, 96), BOXES)), mode="loss")
        assert seen == {width == 16 or not training}


def test_the_network_compiles_as_one_graph():
    config = small_config()
    # One stage and two levels, since compiling takes a time in proportion to the graph.
    config.backbone.update(num_stages=1, strides=(2,), dilations=(1,), out_indices=(0,))
    config.neck.update(in_channels=[4], start_level=0, num_outs=2)
    config.bbox_head_init.anchor_generator.strides = [8, 16]
    config.bbox_head_refine.frm_cfg.strides = [8, 16]
    model = build({**config, "winograd": True}).train()
    images = batch(model, ((64, 96), []), ((64, 64), []))["inputs"]
    results = []
    for network in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        model.zero_grad()
        scores, deltas = network(images, mode="tensor")
        sum((level + 1).square().sum() for level in scores + deltas).backward()
        results.append([scores, deltas, {name: p.grad for name, p in model.named_parameters()}])
    assert model.backbone.conv1.weight.grad.any()
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_call_on_fake_tensors_leaves_no_anchors_behind():
    head = build(small_config()).bbox_head_init
    deltas = [torch.zeros(1, 5, 2, 2) for _ in head.prior_generator.strides]
    with FakeTensorMode(allow_non_fake_inputs=True):
        head.refine_bboxes(deltas)
    assert type(head.refine_bboxes(deltas)) is torch.Tensor


def test_the_heads_have_mmrotates_parameter_names():
    def pairs(prefix, *names):
        return {f"{prefix}.{name}.{part}" for name in names for part in ("weight", "bias")}

    shared = ("cls_convs.0.conv", "reg_convs.0.conv", "retina_cls", "retina_reg")
    expected = pairs("bbox_head_init", *shared) | pairs("bbox_head_refine.0", *shared, "or_conv")
    expected.add("bbox_head_refine.0.or_conv.indices")
    expected.add("bbox_head_refine.0.feat_refine_module.deform_conv.weight")
    assert {key for key in build(small_config()).state_dict() if "head" in key} == expected


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("bbox_head_init.num_classes", 3, "same number in both"),
        ("bbox_head_init.anchor_generator.ratios", [1, 2], "one scale and one ratio"),
        ("bbox_head_init.loss_cls", dict(type="mmdet.CrossEntropyLoss"), "use_sigmoid"),
        ("bbox_head_refine.frm_cfg.strides", [4, 8, 16], "same strides"),
        ("bbox_head_refine.frm_cfg.feat_channels", 8, "must equal in_channels=16"),
        ("bbox_head_refine.feat_channels", 12, "multiple of its 8"),
        ("bbox_head_refine.anchor_generator", {}, "Remove its anchor_generator"),
        ("neck.num_outs", 4, "3 strides but got 4"),
        ("train_cfg", None, "cannot train without"),
        ("train_cfg.stage_loss_weights", [1, 1], "each of the 1 refine heads"),
        ("train_cfg.init.sampler", {}, "no setting 'sampler'"),
        ("test_cfg.nms.iou_thr", 0.1, "no setting 'iou_thr'.*iou_threshold"),
        ("test_cfg.nms.type", "nms", "nms_rotated"),
    ],
)
def test_config_mistakes_are_named(key, value, message):
    config = parent = small_config()
    *path, name = key.split(".")
    for step in path:
        parent = parent[step]
    parent[name] = value

    def train():
        model = build(config)
        total_loss(model, batch(model, ((64, 64), BOXES)))

    with pytest.raises(UserError, match=message):
        train()


def test_the_dota_config_builds_in_a_fresh_process():
    script = (
        "import sys; from mmengine import Config, init_default_scope\n"
        "from mmext.compat import install_mmcv_ext; install_mmcv_ext()\n"
        "from mmdet.registry import MODELS\n"
        "config = Config.fromfile(sys.argv[1]); init_default_scope(config.default_scope)\n"
        "print(sum(p.numel() for p in MODELS.build(config.model).parameters()))"
    )
    output = forked("-c", script, CONFIGS / "s2anet/s2anet_r50_dota.py")
    assert output.split()[-1:] == ["36466024"]
