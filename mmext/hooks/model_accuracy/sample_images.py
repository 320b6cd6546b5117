"""Choosing a few labelled images of a run's data, and loading them without augmentation."""

import copy
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from mmcv.transforms import RandomChoiceResize, RandomResize
from mmdet.datasets.transforms import PackDetInputs, Pad, Resize
from mmengine.dataset import Compose
from mmengine.runner import Runner
from torch import Tensor

from mmext.engine.any_boxes import box_tensor
from mmext.utils import UserError

Step = Callable[[Any], Any]

# The most images whose labels are read in the search for some with objects.
_CANDIDATES = 2000
# The sample is picked from this many images with objects, to have enough objects of each class.
_SHORTLIST, ENOUGH_OBJECTS = 200, 10
# Steps are told by their class names, which mmext, MMDetection and MMRotate form alike.
_READS_LABELS = re.compile(r"Load\w*Annotations")
_CONVERTS_BOXES = re.compile(r"Convert\w*BoxType")
_LOADS = re.compile(r"Load\w+")
_FITS_SIZE = re.compile(r"Resize\w*|Pad")


@dataclass(frozen=True)
class SampleImage:
    """An item as the model takes it, and its objects in the original image's pixels."""

    item: dict[str, Any]
    boxes: Tensor
    labels: Tensor
    ignored: Tensor


@dataclass(frozen=True)
class DatasetPart:
    """A data set without its wrappers, and the steps of its pipeline and theirs."""

    dataset: Any
    steps: list[Step]


def sample_source(runner: Runner) -> tuple[str, Any]:
    """``'val'`` and the validation set, or without one ``'train'`` and the training set."""
    if runner.val_loop is None:
        return "train", runner.train_dataloader.dataset
    return "val", runner.val_dataloader.dataset


def load_sample(runner: Runner, count: int) -> list[SampleImage]:
    """Load this rank's share of ``count`` images, which depend on the data set alone."""
    source, dataset = sample_source(runner)
    training = next(dataset_parts(runner.train_dataloader.dataset))
    images = []
    for part, index in _choose(list(dataset_parts(dataset)), count)[
        runner.rank :: runner.world_size
    ]:
        if source == "train" and _has_pipeline(part):
            item = _plain_pipeline(runner, part.steps)(part.dataset.get_data_info(index))
        else:
            item = part.dataset[index]
        if not isinstance(item, Mapping) or not hasattr(item.get("data_samples"), "metainfo"):
            raise UserError("the data set's items are not those of MMDetection's PackDetInputs")
        # A test pipeline need not load labels, since COCO's metric reads them for itself.
        steps = _label_steps(part.steps) or _label_steps(training.steps)
        if steps and _has_pipeline(part):
            objects = _read_objects(steps, part.dataset.get_data_info(index), item["data_samples"])
        else:
            objects = _packed_objects(item["data_samples"])
        images.append(SampleImage(dict(item), *objects))
    return images


def dataset_parts(dataset: Any, outer: Sequence[Step] = ()) -> Iterator[DatasetPart]:
    pipeline = getattr(dataset, "pipeline", None) or []
    steps = getattr(pipeline, "transforms", pipeline)
    steps = [*(steps if isinstance(steps, Sequence) else [steps]), *outer]
    # torch's Subset also has a `dataset`, of which it hides a part.
    wrapper = hasattr(type(dataset), "get_data_info")
    if wrapper and hasattr(dataset, "datasets"):
        for inner in dataset.datasets:
            yield from dataset_parts(inner, steps)
    elif wrapper and hasattr(dataset, "dataset"):
        yield from dataset_parts(dataset.dataset, steps)
    else:
        yield DatasetPart(dataset, steps)


def _has_pipeline(part: DatasetPart) -> bool:
    return bool(part.steps) and hasattr(part.dataset, "get_data_info")


def _choose(parts: Sequence[DatasetPart], count: int) -> list[tuple[DatasetPart, int]]:
    """Pick images from all over the data, those with objects first, to cover the classes."""
    total = sum(len(part.dataset) for part in parts)
    filled, empty = [], []
    for index in random.Random(0).sample(range(total), min(total, max(_CANDIDATES, count))):
        for part in parts:
            if index < len(part.dataset):
                break
            index -= len(part.dataset)
        if labels := _labels(part.dataset, index):
            filled.append((part, index, labels))
        else:
            empty.append((part, index))
        if len(filled) == max(count, _SHORTLIST):
            break
    wanted = Counter({label: ENOUGH_OBJECTS for *_, labels in filled for label in labels})
    chosen: list[tuple[DatasetPart, int]] = []
    while filled and len(chosen) < count:
        gains = [(labels & wanted).total() for *_, labels in filled]
        part, index, labels = filled.pop(gains.index(max(gains)))
        chosen.append((part, index))
        wanted -= labels
    return (chosen + empty)[:count]


def _labels(dataset: Any, index: int) -> Counter[Any]:
    """An image's objects by label. If the data set does not tell, it is taken to have one."""
    if not hasattr(dataset, "get_data_info"):
        return Counter([None])
    instances = dataset.get_data_info(index).get("instances", [])
    return Counter(one.get("bbox_label") for one in instances if not one.get("ignore_flag"))


def _plain_pipeline(runner: Runner, steps: Sequence[Step]) -> Step:
    """The config's test pipeline, or else the steps of training that load and fit the image."""
    dataset = (runner.cfg.get("test_dataloader") or {}).get("dataset")
    if isinstance(dataset, Mapping) and dataset.get("pipeline"):
        return Compose(copy.deepcopy(dataset["pipeline"]))
    kept = []
    for step in steps:
        if isinstance(step, RandomResize | RandomChoiceResize):
            scales = step.scales if isinstance(step, RandomChoiceResize) else step.scale
            scale = max(scales) if isinstance(scales[0], Sequence) else tuple(scales)
            kept.append(Resize(scale=scale, keep_ratio=step.resize.keep_ratio))
        elif _is(step, _FITS_SIZE) or (_is(step, _LOADS) and not _is(step, _READS_LABELS)):
            kept.append(step)
    # Some necks need sides that halve evenly, which a crop may have ensured.
    return Compose([*kept, _with_scale_factor, Pad(size_divisor=32), PackDetInputs()])


def _with_scale_factor(results: dict[str, Any]) -> dict[str, Any]:
    """MMDetection's heads need the factor even where nothing was resized."""
    return {"scale_factor": (1.0, 1.0), **results}


def _label_steps(steps: Sequence[Step]) -> list[Step]:
    """The steps that read the labels, and the first box conversion. Later ones lose detail."""
    readers = [step for step in steps if _is(step, _READS_LABELS)]
    conversions = [step for step in steps if _is(step, _CONVERTS_BOXES)]
    return readers + conversions[:1] if readers else []


def _is(step: Step, name: re.Pattern[str]) -> bool:
    return any(name.fullmatch(base.__name__) for base in type(step).__mro__)


def _read_objects(
    steps: Sequence[Step], info: dict[str, Any], sample: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Read the labels by themselves, since a pipeline may have resized those that it packed."""
    shape = sample.get("ori_shape")
    results = Compose(steps)({**info, "ori_shape": shape, "img_shape": shape})
    if "gt_bboxes" not in results:
        return _packed_objects(sample)
    boxes = results["gt_bboxes"]
    return (
        torch.as_tensor(getattr(boxes, "tensor", boxes)),
        torch.as_tensor(results["gt_bboxes_labels"]),
        torch.as_tensor(results["gt_ignore_flags"]).bool(),
    )


def _packed_objects(sample: Any) -> tuple[Tensor, Tensor, Tensor]:
    groups = [
        (boxes, instances.labels, torch.full([len(boxes)], name == "ignored_instances"))
        for name in ("gt_instances", "ignored_instances")
        if (boxes := box_tensor((instances := sample.get(name, {})).get("bboxes"))) is not None
    ] or [(torch.zeros(0, 4), torch.zeros(0, dtype=torch.long), torch.zeros(0, dtype=torch.bool))]
    boxes, labels, ignored = map(torch.cat, zip(*groups, strict=True))
    return boxes, labels, ignored
