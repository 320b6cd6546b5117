import math

import pytest
import torch

from mmext.models import (
    DeltaXYWHTRBBoxCoder,
    MidpointOffsetCoder,
    PriorBoxGenerator,
    RBbox2HBboxOverlaps2D,
    RBboxOverlaps2D,
    RotatedAnchorGenerator,
)
from mmext.structures import CONVENTIONS, RotatedBoxes, regularize_boxes

# isort: split
from mmdet.models.dense_heads import SSDHead
from mmdet.models.task_modules import AnchorGenerator, SSDAnchorGenerator
from mmengine import ConfigDict
from mmengine.structures import InstanceData

SSD300 = dict(
    strides=[8, 16, 32, 64, 100, 300],
    ratios=[[2], [2, 3], [2, 3], [2, 3], [2], [2]],
    min_sizes=[21, 45, 99, 153, 207, 261],
    max_sizes=[45, 99, 153, 207, 261, 315],
)
SSD300_MAPS = [(n, n) for n in (38, 19, 10, 5, 3, 1)]


def test_prior_boxes_are_ssd300s():
    generator = PriorBoxGenerator(**SSD300)
    anchors = generator.grid_priors(SSD300_MAPS, device="cpu")
    assert sum(map(len, anchors)) == 8732
    stock = SSDAnchorGenerator(**SSD300, scale_major=False)
    expected = stock.grid_priors(SSD300_MAPS, device="cpu")
    torch.testing.assert_close(anchors, expected, atol=1e-4, rtol=0)
    variances = torch.cat(generator.grid_variances(SSD300_MAPS, "cpu"))
    assert torch.equal(variances, torch.tensor([0.1, 0.1, 0.2, 0.2]).expand(8732, 4))


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        (dict(), 8732),
        (dict(input_size=300, basesize_ratio_range=(0.15, 0.9)), 8732),
        (dict(input_size=300, basesize_ratio_range=(0.2, 0.9)), 8732),
        (dict(input_size=512, basesize_ratio_range=(0.1, 0.9)), 24564),
        (dict(input_size=512, basesize_ratio_range=(0.15, 0.9)), 24564),
    ],
)
def test_prior_boxes_from_ssd_anchor_generators_arguments(settings, count):
    strides, ratios, maps = SSD300["strides"], SSD300["ratios"], SSD300_MAPS
    if settings.get("input_size") == 512:
        strides, ratios = [8, 16, 32, 64, 128, 256, 512], [[2], *[[2, 3]] * 4, [2], [2]]
        maps = [(512 // stride, 512 // stride) for stride in strides]
    anchors, expected = (
        torch.cat(
            kind(strides, ratios, scale_major=False, **settings).grid_priors(maps, device="cpu")
        )
        for kind in (PriorBoxGenerator, SSDAnchorGenerator)
    )
    assert len(anchors) == count
    torch.testing.assert_close(anchors, expected, atol=1e-4, rtol=0)


def test_prior_box_options():
    generator = PriorBoxGenerator(
        [(10, 20)], [4], [[4, 8]], flip=False, offset=0.25, clip=True, input_size=(30, 15)
    )
    (anchors,) = generator.grid_priors([(2, 2)], torch.bfloat16, "cpu")
    assert anchors.dtype == torch.float32
    last_cell = [[10.5, 23, 14.5, 27], [8.5, 24, 15, 26], [8.5, 21, 15, 29], [4.5, 23, 15, 27]]
    assert anchors[-4:].tolist() == last_cell
    assert anchors.min() == 0
    picked = torch.tensor([13, 2])
    assert torch.equal(generator.sparse_priors(picked, (2, 2), 0, device="cpu"), anchors[picked])


def test_ssd_head_has_the_same_loss_with_either_generator():
    train_cfg = ConfigDict(
        assigner=dict(type="mmdet.MaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.5),
        smoothl1_beta=1.0,
        allowed_border=-1,
        pos_weight=-1,
        neg_pos_ratio=3,
    )
    objects = InstanceData(bboxes=torch.tensor([[31.0, 43, 152, 118]]), labels=torch.tensor([1]))
    meta = dict(img_shape=(300, 300), pad_shape=(300, 300))
    losses = []
    for generator in (
        dict(type="mmext.PriorBoxGenerator"),
        dict(type="mmdet.SSDAnchorGenerator", scale_major=False),
    ):
        torch.manual_seed(0)
        head = SSDHead(2, [4] * 6, anchor_generator=generator | SSD300, train_cfg=train_cfg)
        outputs = head([torch.randn(1, 4, *size) for size in SSD300_MAPS])
        losses.append(head.loss_by_feat(*outputs, [objects], [meta]))
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize(
    ("version", "angle"),
    [(None, 0), ("le135", math.pi / 2), ("le90", -math.pi / 2), ("oc", -math.pi / 2)],
)
def test_the_angle_of_a_square_anchor(version, angle):
    generator = RotatedAnchorGenerator([8], angle_version=version)
    (anchors,) = generator.grid_priors([(2, 3)], torch.bfloat16, "cpu")
    expected = [[x, y, 32, 32, angle] for y in (0, 8) for x in (0, 8, 16)]
    torch.testing.assert_close(anchors, torch.tensor(expected, dtype=torch.float32))


def test_rotated_anchors_cover_what_mmdetections_do():
    settings = dict(
        strides=[8, (16, 32)],
        ratios=[0.5, 1, 2],
        octave_base_scale=4,
        scales_per_octave=2,
        center_offset=0.5,
    )
    sizes = [(3, 4), (1, 2)]
    generator = RotatedAnchorGenerator(**settings, angle_version="le90", use_box_type=True)
    anchors = [a.convert_to("hbox").tensor for a in generator.grid_priors(sizes, device="cpu")]
    torch.testing.assert_close(
        anchors, AnchorGenerator(**settings).grid_priors(sizes, device="cpu")
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (dict(), [0.2, 0.15, math.log(4), math.log(0.25), 0.1 - math.pi / 2]),
        (dict(proj_xy=True), [0.3, -0.1, math.log(4), math.log(0.25), 0.1 - math.pi / 2]),
        (dict(edge_swap=True), [0.2, 0.15, math.log(0.5), math.log(2), 0.1]),
        (dict(norm_factor=0.5), [0.2, 0.15, math.log(4), math.log(0.25), 0.2 / math.pi - 1]),
    ],
)
def test_known_deltas(settings, expected):
    coder = DeltaXYWHTRBBoxCoder(angle_version="le90", **settings)
    anchor = torch.tensor([[0, 0, 10, 20, math.pi / 2]])
    deltas = coder.encode(anchor, RotatedBoxes([[2, 3, 40, 5, 0.1 + 2 * math.pi]]))
    assert deltas[0].tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("version", CONVENTIONS)
@pytest.mark.parametrize("options", [False, True])
def test_decoding_undoes_encoding(version, options):
    unit = torch.rand(2, 3, 50, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    anchors, targets = unit * torch.tensor([90, 90, 40, 40, 14]) + torch.tensor([0, 0, 4, 4, -7])
    coder = DeltaXYWHTRBBoxCoder(
        (0.1, 0.2, 0.3, 0.4, 0.5), (1, 2, 3, 4, 5), version, 2, edge_swap=options, proj_xy=options
    )
    decoded = coder.decode(anchors, coder.encode(anchors, targets)).tensor
    torch.testing.assert_close(regularize_boxes(decoded, "le90"), regularize_boxes(targets, "le90"))


def test_decoding_limits_and_shapes():
    anchor = torch.tensor([[1001.0, 50, 16, 16, 0]])
    deltas = torch.tensor([[0, 0, 0, 0, 0, 99, -99, 99, -99, 0]], dtype=torch.bfloat16)
    boxes = DeltaXYWHTRBBoxCoder().decode(anchor, deltas, max_shape=(100, 2000))
    assert boxes[0].tolist() == pytest.approx([1001, 50, 16, 16, 0, 1999, 0, 1000, 0.256, 0])
    boxes = DeltaXYWHTRBBoxCoder(add_ctr_clamp=True).decode(anchor, deltas)
    assert boxes[0, 5:9].tolist() == pytest.approx([1033, 18, 1000, 0])
    assert DeltaXYWHTRBBoxCoder().decode(anchor[:0], deltas[:0, :5]).shape == (0, 5)


def test_known_midpoint_offsets():
    # The corners are (10, 0), (50, 30), (44, 38) and (4, 8). The other boxes are upright.
    slanted = [27, 19, 50, 10, math.atan2(3, 4)]
    upright = [[27, 19, 46, 38, 0], [27, 19, 38, 46, -math.pi / 2], [27, 19, 46, 38, math.pi]]
    anchors = torch.tensor([[4.0, 0, 27, 38]]).expand(4, 4)
    deltas = MidpointOffsetCoder().encode(anchors, torch.tensor([slanted, *upright]))
    outer = [0.5, 0, math.log(2), 0]
    expected = [[*outer, -17 / 46, 11 / 38], *[[*outer, 0.5, 0.5]] * 3]
    torch.testing.assert_close(deltas, torch.tensor(expected))


@pytest.mark.parametrize("version", CONVENTIONS)
def test_decoding_undoes_midpoint_offsets(version):
    unit = torch.rand(200, 9, generator=torch.Generator().manual_seed(0))
    targets = unit[:, :5] * torch.tensor([90, 90, 40, 40, 14]) + torch.tensor([0, 0, 4, 4, -7])
    targets[:8, 4] = torch.arange(8) * math.pi / 4
    anchors = torch.cat([90 * unit[:, 5:7], 90 * unit[:, 5:7] + 8 + 40 * unit[:, 7:]], dim=1)
    coder = MidpointOffsetCoder((0.1, 0.2, 0.3, 0.4, 0.5, 0.6), (1, 2, 3, 4, 5, 6), version)
    decoded = coder.decode(anchors, coder.encode(anchors, targets)).tensor
    assert RBboxOverlaps2D()(decoded, targets, is_aligned=True).min() > 0.999
    torch.testing.assert_close(decoded[8:], regularize_boxes(decoded[8:], version))
    assert coder.decode(anchors[:0], torch.zeros(0, 6)).shape == (0, 5)


def test_a_parallelogram_of_midpoints_is_stretched_to_a_rectangle():
    coder = MidpointOffsetCoder(use_box_type=False)
    box = coder.decode(torch.tensor([[0.0, 0, 40, 20]]), torch.zeros(1, 6), max_shape=(100, 16))
    side = 40 / math.sqrt(2)
    assert box[0].tolist() == pytest.approx([15, 10, side, side, -math.pi / 4])


def test_rotated_boxes_meet_horizontal_anchors_as_upright_rectangles():
    overlaps = RBbox2HBboxOverlaps2D()
    box = RotatedBoxes([[27, 19, 50, 10, math.atan2(3, 4)]])
    anchors = torch.tensor([[4.0, 0, 27, 38], [60, 0, 70, 10]])
    assert overlaps(box, anchors)[0].tolist() == pytest.approx([0.5, 0])
    assert overlaps(anchors, box, "iof")[:, 0].tolist() == pytest.approx([1, 0])
    assert overlaps(torch.empty(0), anchors).shape == (0, 2)


def test_iou_calculator_takes_scores_box_types_and_nothing():
    overlaps = RBboxOverlaps2D()
    scored = torch.tensor([[0, 0, 4, 2, 0, 0.9]])
    crossing = RotatedBoxes([[0, 0, 4, 2, math.pi / 2], [50, 0, 4, 2, 0]])
    assert overlaps(scored, crossing)[0].tolist() == pytest.approx([1 / 3, 0], abs=1e-6)
    assert overlaps(scored, crossing[:1], "iof", True).tolist() == pytest.approx([0.5], abs=1e-6)
    assert overlaps(torch.empty(0), crossing).shape == (0, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PriorBoxGenerator([8, 16], [2], [10]), "min_sizes.*2 strides"),
        (lambda: PriorBoxGenerator([8], [2], [10], clip=True), "input_size"),
        (lambda: PriorBoxGenerator(**SSD300, scale_major=True), "scale_major=False"),
        (lambda: PriorBoxGenerator(**SSD300, basesize_ratio_range=(0.2, 0.9)), "one of them"),
        (lambda: PriorBoxGenerator([8], [2], max_sizes=[10]), "needs min_sizes"),
        (lambda: PriorBoxGenerator([8, 16, 32], [2], input_size=320), "got .* for 320"),
        (lambda: PriorBoxGenerator([8, 16], [2]), "over 2 strides"),
        (lambda: MidpointOffsetCoder(target_stds=(1, 1, 1, 1)), "six"),
        (lambda: MidpointOffsetCoder().encode(torch.ones(2, 5), torch.ones(2, 5)), r"\[N, 4\]"),
        (lambda: MidpointOffsetCoder().decode(torch.ones(2, 4), torch.ones(2, 5)), r"\[2, 5\]"),
        (lambda: RBbox2HBboxOverlaps2D()(torch.ones(2, 6), torch.ones(2, 4)), r"\[2, 6\]"),
        (lambda: RotatedAnchorGenerator([8], angle_version="le45"), "le45"),
        (lambda: DeltaXYWHTRBBoxCoder(target_stds=(1, 1, 1, 1)), "five"),
        (lambda: DeltaXYWHTRBBoxCoder().encode(torch.ones(2, 5), torch.ones(1, 5)), r"\[1, 5\]"),
        (lambda: DeltaXYWHTRBBoxCoder().decode(torch.ones(2, 5), torch.ones(2, 4)), r"\[2, 4\]"),
        (lambda: RBboxOverlaps2D()(torch.ones(2, 5), torch.ones(2, 4)), r"bboxes2.*\[2, 4\]"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
