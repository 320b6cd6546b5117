"""Training steps on the stand-in as a GPU: how often the host waits, and what they compute."""

from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch

import mmext
from mmext.compat.mmengine_patches.devices import indexing_on
from mmext.hooks.model_accuracy.positives import PositiveCounter
from mmext.models import AlignConv
from mmext.structures import RotatedBoxes
from mmext.utils import UserError
from tests.device import standin
from tests.device.processes import in_own_process
from tests.models import test_s2a_head as by_hand
from tests.models.test_s2anet import CONFIGS, build

# isort: split
from mmdet.structures import DetDataSample
from mmengine import Config, init_default_scope
from mmengine.optim import build_optim_wrapper
from mmengine.structures import InstanceData

# The waits from the inputs' arrival to the end of the backward pass, in anybody's code. Oriented
# R-CNN's are for two samplers, NMS, and each image's share of the proposals.
BUDGETS = {"obbnet": 0, "s2anet": 0, "oriented_rcnn": 4}
OBJECTS = (20, 200)
PACKAGE = Path(mmext.__file__).parent
# Each spoils an image, whose objects have been made by `images`.
FAULTS = {
    "label": (lambda one: one.gt_instances.labels[3:].fill_(3), "b.png has the label 3"),
    "box": (lambda one: get(one.gt_instances)[3:].fill_(torch.nan), "b.png has a box with NaN"),
    "region": (lambda one: get(one.ignored_instances).fill_(torch.inf), "b.png has a box with NaN"),
}


def get(instances):
    return getattr(instances.bboxes, "tensor", instances.bboxes)


def tiny(family):
    return Config.fromfile(CONFIGS / family / f"{family}_tiny_scenes.py")


def detector(family, device):
    config = tiny(family)
    if family == "s2anet":  # So that anchors are left out in every way that there is.
        for stage in (config.model.train_cfg.init, config.model.train_cfg.refine):
            stage.allowed_border, stage.assigner.ignore_iof_thr = 0, 0.5
    return build(config.model).to(device)


def images(objects):
    """Two of unequal sizes, each with an ignored region and an object that has no area."""
    torch.manual_seed(objects)
    data = dict(inputs=[], data_samples=[])
    for name, size in (("a.png", (96, 128)), ("b.png", (60, 70))):
        least, span = torch.tensor([[0, 0, 8, 8, -0.7], [size[1], size[0], 30, 30, 1.4]])
        boxes = least + span * torch.rand(objects + 1, 5)
        boxes[1, 2] = 0
        sample = DetDataSample(metainfo=dict(img_shape=size, img_path=name))
        labels = torch.randint(3, (objects,))
        sample.gt_instances = InstanceData(bboxes=RotatedBoxes(boxes[1:]), labels=labels)
        sample.ignored_instances = InstanceData(bboxes=RotatedBoxes(boxes[:1]))
        data["inputs"].append(torch.randint(256, (3, *size), dtype=torch.uint8))
        data["data_samples"].append(sample)
    return data


def step(model, batch):
    """Give the losses and gradients of a batch that is on the model's device, and the waits."""
    model.zero_grad()
    with torch.standin.counting_waits() as waits:
        total, losses = model.parse_losses(model(**batch, mode="loss"))
        total.backward()
    values = {**losses, **{name: weight.grad for name, weight in model.named_parameters()}}
    places = [place for place, _ in waits.elements()]
    return {name: value.detach().cpu() for name, value in values.items()}, places


def own_waits(model, optimizer, data):
    """Give mmext's waits in a whole step, with the inputs' copies and the update."""
    with torch.standin.counting_waits() as waits:
        model.train_step(data, optimizer)
    return [place for place, _ in waits.elements() if Path(place).is_relative_to(PACKAGE)]


def moved(model, data):
    return model.data_preprocessor(data, True)


def moved_by_hand(model, data):
    batch = moved(model, data)
    return {**batch, "data_samples": [s.cpu().to(standin.NAME) for s in batch["data_samples"]]}


def error_of(function, *args):
    try:
        function(*args)
    except (RuntimeError, UserError) as error:
        return str(error)
    return "no error"


def try_detector(family):
    model, on_cpu = detector(family, standin.NAME), detector(family, "cpu")
    step(model, moved(model, images(5)))  # It makes the anchors, and checks the table of rotations.
    found = {}
    for objects in OBJECTS:
        there, found[f"waits {objects}"] = step(model, moved(model, images(objects)))
        here, _ = step(on_cpu, moved(on_cpu, images(objects)))
        gaps = [(there[name] - v).norm() / v.norm().clamp(min=1e-6) for name, v in here.items()]
        found[f"gap {objects}"] = torch.stack(gaps).max().item()
    found["by hand"] = step(model, moved_by_hand(model, images(20)))[1]

    tallies = []
    for one in (on_cpu, model):
        counter = PositiveCounter(one)
        batch = images(200)
        counter.attach([sample.gt_instances.labels for sample in batch["data_samples"]])
        found["counted"] = step(one, moved(one, batch))[1]
        counter.detach()
        tallies.append([(t.objects, t.positives, t.examples) for t in counter.take().values()])
    found["tallies"] = tallies

    for name, (spoil, _) in FAULTS.items():
        data = images(20)
        spoil(data["data_samples"][1])
        found[f"{name} before moving"] = error_of(step, model, moved(model, data))
        found[f"{name} by hand"] = error_of(step, model, moved_by_hand(model, data))
        batch = moved(model, images(20))
        spoil(batch["data_samples"][1])
        found[f"{name} after moving"] = error_of(step, model, batch)

    optimizer = build_optim_wrapper(model, tiny(family).optim_wrapper)
    for objects in OBJECTS:
        found[f"own waits {objects}"] = own_waits(model, optimizer, images(objects))
    return found


def box_loss_among_nans(device, decoded):
    """Give S2ANet's box loss and its gradient, where all but the one positive's deltas are NaN."""
    scores, deltas = by_hand.outputs(images=2)
    deltas[0].fill_(torch.nan)[1, :, 1, 1] = 0.1
    scores, deltas = ([x.to(device).requires_grad_() for x in part] for part in (scores, deltas))
    boxes = ([(8, 8, 0, 5, 0)], [(8, 8, 5, 0, 0), (10, 8, 8, 7, 0)])
    objects = [by_hand.objects(*image).to(device) for image in boxes]
    head = by_hand.make_head(reg_decoded_bbox=decoded)
    loss = head.loss_by_feat(scores, deltas, objects, [by_hand.META] * 2)["loss_bbox"]
    return [loss.item(), *torch.autograd.grad(loss, deltas[0])[0].flatten().tolist()]


def try_task_aligned():
    """Give the waits and the gap from the CPU, with the fused parts and soft labels."""
    config = tiny("s2anet").model
    config.bbox_head_init.loss_bbox = dict(type="mmext.ProbIoULoss")
    config.bbox_head_init.reg_decoded_bbox = True
    config.bbox_head_refine.loss_cls = dict(type="mmdet.VarifocalLoss", use_sigmoid=True)
    assigner = dict(type="mmext.TaskAlignedRotatedAssigner")
    config.train_cfg = dict(init=dict(assigner=assigner), refine=dict(assigner=assigner))
    model, on_cpu = build(config).to(standin.NAME), build(config)
    step(model, moved(model, images(5)))
    there, waits = step(model, moved(model, images(20)))
    here, _ = step(on_cpu, moved(on_cpu, images(20)))
    gaps = [(there[name] - v).norm() / v.norm().clamp(min=1e-6) for name, v in here.items()]
    return waits, torch.stack(gaps).max().item()


def try_planted_faults():
    model, taps = detector("s2anet", standin.NAME), AlignConv._tap_points
    step(model, moved(model, images(5)))
    with mock.patch.object(AlignConv, "_tap_points", lambda self, b, t: taps(self, b, t.cpu())):
        mix = error_of(step, model, moved(model, images(20)))
    with mock.patch.object(
        AlignConv, "_tap_points", lambda self, b, t: taps(self, b, t * t.max().item())
    ):
        return {"mix": mix, "item": step(model, moved(model, images(20)))[1]}


def try_all():
    standin.install(as_gpu=True)
    init_default_scope("mmdet")
    with indexing_on(standin.NAME):
        found = {family: try_detector(family) for family in BUDGETS} | try_planted_faults()
        found["task aligned"] = try_task_aligned()
        for name, decoded in (("deltas", False), ("boxes", True)):
            found[name] = [box_loss_among_nans(one, decoded) for one in ("cpu", standin.NAME)]
    return found


@pytest.fixture(scope="module")
def found():
    return in_own_process(try_all)


def assert_within(budget, waits):
    assert len(waits) <= budget, f"The host waits at {dict(Counter(waits))}."


@pytest.mark.parametrize("objects", OBJECTS)
@pytest.mark.parametrize("family", BUDGETS)
def test_a_step_keeps_its_budget_of_waits(found, family, objects):
    assert_within(BUDGETS[family], found[family][f"waits {objects}"])
    assert_within(BUDGETS[family], found[family][f"own waits {objects}"])


@pytest.mark.parametrize("objects", OBJECTS)
@pytest.mark.parametrize("family", BUDGETS)
def test_losses_and_gradients_are_the_cpus(found, family, objects):
    assert found[family][f"gap {objects}"] < 1e-4


def test_the_fused_assigner_and_loss_add_no_wait(found):
    waits, gap = found["task aligned"]
    assert_within(BUDGETS["s2anet"], waits)
    assert gap < 1e-4


@pytest.mark.parametrize("compared", ["deltas", "boxes"])
def test_masked_rows_add_nothing_to_s2anets_box_loss(found, compared):
    here, there = found[compared]
    assert sum(value != 0 for value in there) == 1 + 5
    assert there == pytest.approx(here, rel=1e-5)


@pytest.mark.parametrize("family", BUDGETS)
def test_labels_that_were_moved_by_hand_cost_one_wait(found, family):
    assert_within(BUDGETS[family] + 1, found[family]["by hand"])


@pytest.mark.parametrize("family", BUDGETS)
def test_counting_positives_costs_no_wait(found, family):
    assert_within(BUDGETS[family], found[family]["counted"])
    here, there = found[family]["tallies"]
    assert len(there) == (1 if family == "obbnet" else 2)
    assert all(objects > 390 and positives and examples for objects, positives, examples in there)
    assert there == here


@pytest.mark.parametrize("when", ["before moving", "after moving", "by hand"])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("family", BUDGETS)
def test_bad_labels_are_named(found, family, fault, when):
    assert FAULTS[fault][1] in found[family][f"{fault} {when}"]


def test_a_planted_mix_of_devices_fails_the_step(found):
    assert "two devices" in found["mix"]


def test_a_planted_item_breaks_the_budget(found):
    with pytest.raises(AssertionError, match=r"waits at .*test_steps\.py"):
        assert_within(BUDGETS["s2anet"], found["item"])
