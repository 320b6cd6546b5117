"""Counting the positive anchors that a model's assigners give to each object in training."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.structures import InstanceData
from torch import Tensor

from mmext.compat.patching import patch
from mmext.engine.any_boxes import BOX_COLUMNS, box_tensor, rotated
from mmext.models import TaskAlignedRotatedAssigner

# The most objects without positives that are kept as evidence, for each assigner.
_EXAMPLES = 200
# The images whose objects are kept one by one, before they are summed up on their device.
_PENDING = 64
# The latest objects that are kept for the figures by class and by size.
_ROWS = 20_000
# The columns of such a row, after those of its rotated box.
LABEL, POSITIVES = 5, 6


class AnchorRange(NamedTuple):
    """What a set of anchors covers, in the pixels of the network's input.

    A size is the square root of an area, and ``right`` and ``bottom`` bound the anchors' centres.
    """

    smallest: float
    largest: float
    elongation: float
    right: float
    bottom: float


@dataclass
class PositiveCounts:
    """One assigner's work over some iterations, in plain numbers.

    Attributes:
        unmatched: The objects that got no positive.
        examples: Some of those, as ``(cx, cy, w, h, angle)``.
        anchors: The range of the anchors that they were matched to, where these are fixed boxes.
        adds_gt: Whether a sampler then adds each object itself as a positive.
        rows: The latest objects: each one's box, its label or -1, and its number of positives.
    """

    objects: int = 0
    positives: int = 0
    unmatched: int = 0
    examples: list[list[float]] = field(default_factory=list)
    anchors: AnchorRange | None = None
    adds_gt: bool = False
    rows: np.ndarray = field(default_factory=lambda: np.zeros((0, 7), np.float32))

    def add(self, other: "PositiveCounts") -> None:
        self.objects += other.objects
        self.positives += other.positives
        self.unmatched += other.unmatched
        self.examples = (self.examples + other.examples)[-_EXAMPLES:]
        self.anchors = other.anchors or self.anchors
        self.adds_gt |= other.adds_gt
        self.rows = np.concatenate([self.rows, other.rows])[-_ROWS:]

    def metrics(self) -> dict[str, float | None]:
        """The mean number of positives, and the share of objects with none."""
        seen = self.objects
        return {
            "positives_per_object": self.positives / seen if seen else None,
            "objects_without_positives": self.unmatched / seen if seen else None,
        }


class PositiveCounter:
    """Reads the results of every assigner that a model's modules hold, and changes none of them."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._first_calls: dict[str, _AssignerProbe] = {}
        probes: dict[int, _AssignerProbe] = {}
        for name, assigner, owner in find_assigners(model):
            if id(assigner) not in probes:
                probes[id(assigner)] = _AssignerProbe(
                    name, assigner, _adds_objects(owner), self._first_calls
                )
        self._probes = list(probes.values())

    def attach(self, labels: Sequence[Tensor]) -> None:
        """Begin to count. Between steps the model should be as it was, to be copied or pickled.

        ``labels`` are those of each image of the batch. An RPN hides them from its assigner.
        """
        for probe in self._probes:
            probe.attach(labels)

    def detach(self) -> None:
        for probe in self._probes:
            probe.detach()

    def take(self) -> dict[str, PositiveCounts]:
        """Hand over the counts since the last time, by assigner, in the order of their calls."""
        return {name: probe.take() for name, probe in self._first_calls.items()}


class _AssignerProbe:
    """Counts on the matches' device, so that only :meth:`take` makes the host wait."""

    def __init__(
        self, name: str, assigner: Any, adds_gt: bool, first_calls: dict[str, "_AssignerProbe"]
    ) -> None:
        self._name, self._assigner, self._first_calls = name, assigner, first_calls
        self._adds_gt = adds_gt
        # One function for the whole run, or a compiled step would be compiled again.
        self._wrappers = {"assign": _followed_by(assigner.assign, self._count_image)}
        if isinstance(assigner, TaskAlignedRotatedAssigner):
            # Its `assign` calls this too.
            self._wrappers = {"assign_batch": _followed_by(assigner.assign_batch, self._count_fits)}
        elif hasattr(assigner, "assign_batch") and "assign" not in vars(assigner):
            self._wrappers["assign_batch"] = _followed_by(assigner.assign_batch, self._count_batch)
        self._patch = ExitStack()
        self._labels: deque[Tensor] = deque()
        self._reset()

    def attach(self, labels: Sequence[Tensor]) -> None:
        self._labels = deque(labels)
        self._patch.push(patch("assigners", self._assigner, **self._wrappers))

    def detach(self) -> None:
        self._patch.close()

    def take(self) -> PositiveCounts:
        tally = PositiveCounts(objects=self._objects, adds_gt=self._adds_gt)
        self._sum_up()
        if self._counts:
            tally.positives, tally.unmatched = self._counts[0].tolist()
        if self._evidence:
            ((boxes, labels, positives),) = self._evidence
            tally.rows = torch.column_stack([rotated(boxes), labels, positives.cpu()]).numpy()
            tally.examples = tally.rows[tally.rows[:, POSITIVES] == 0, :LABEL][-_EXAMPLES:].tolist()
        if self._anchors is not None:
            anchors, usable = self._anchors
            anchors = anchors if usable is None else anchors[usable]
            tally.anchors = anchor_range(rotated(anchors)) if len(anchors) else None
        self._reset()
        return tally

    def _reset(self) -> None:
        self._objects = 0
        # Pairs of the number of positives and that of unmatched objects.
        self._counts: list[Tensor] = []
        # Objects, their labels on the CPU, and their numbers of positives.
        self._evidence: list[tuple[Tensor, ...]] = []
        # The latest fixed anchors, and which of them took part.
        self._anchors: tuple[Tensor, Tensor | None] | None = None

    def _count_image(self, result: Any, *args: Any, **kwargs: Any) -> None:
        matches, objects = getattr(result, "gt_inds", None), getattr(result, "num_gts", None)
        if not isinstance(matches, Tensor) or objects is None:
            return
        # Every assigner takes its candidates first and the objects next, among other arguments.
        groups = [one for one in (*args, *kwargs.values()) if isinstance(one, InstanceData)]
        if len(groups) < 2:
            self._count(matches, objects)
            return
        candidates, truth = groups[:2]
        # Priors that come with scores or boxes are proposals or points, and not fixed anchors.
        fixed = "scores" not in candidates and "bboxes" not in candidates
        priors = box_tensor(candidates.get("priors")) if fixed else None
        self._count(matches, objects, box_tensor(truth.get("bboxes")), priors)

    def _count_batch(
        self,
        result: tuple[Tensor, Tensor],
        anchors: Tensor,
        objects: Sequence[Any],
        ignored: Any = None,
        usable: Tensor | None = None,
    ) -> None:
        for image, boxes in enumerate(objects):
            mask = None if usable is None else usable[image]
            self._count(result[0][image], len(boxes), box_tensor(boxes), anchors[image], mask)

    def _count_fits(
        self,
        result: tuple[Tensor, Tensor],
        points: Tensor,
        logits: Tensor,
        boxes: Tensor,
        objects: Sequence[InstanceData],
        usable: Tensor | None = None,
    ) -> None:
        for matches, image in zip(result[0], objects, strict=True):
            self._count(matches, len(image.bboxes), box_tensor(image.bboxes))

    def _count(
        self,
        matches: Tensor,
        objects: int,
        boxes: Tensor | None = None,
        anchors: Tensor | None = None,
        usable: Tensor | None = None,
    ) -> None:
        self._first_calls.setdefault(self._name, self)
        if not objects:
            return
        # Objects are numbered from 1. The first and last bins take all other matches.
        numbers = matches.flatten().long().clamp(0, objects + 1)
        ones = numbers.new_ones(1).expand_as(numbers)
        positives = numbers.new_zeros(objects + 2).scatter_add_(0, numbers, ones)[1:-1]
        self._objects += objects
        self._counts.append(torch.stack([numbers.count_nonzero(), (positives == 0).sum()]))
        if boxes is not None and len(boxes) == objects and boxes.size(-1) in BOX_COLUMNS:
            self._evidence.append((boxes, self._next_labels(objects), positives))
            if anchors is not None and len(anchors) and anchors.size(-1) in (4, 5):
                self._anchors = anchors, usable
        if len(self._counts) >= _PENDING:
            self._sum_up()

    def _sum_up(self) -> None:
        if self._counts:
            self._counts = [torch.stack(self._counts).sum(dim=0)]
        if self._evidence:
            columns = zip(*self._evidence, strict=True)
            self._evidence = [tuple(torch.cat(column)[-_ROWS:] for column in columns)]

    def _next_labels(self, objects: int) -> Tensor:
        """Heads go through the images in order, perhaps many times, and may skip some."""
        for _ in range(len(self._labels)):
            self._labels.rotate(-1)
            if len(self._labels[-1]) == objects:
                return self._labels[-1]
        return torch.full([objects], -1)


def _followed_by(assign: Callable[..., Any], count: Callable[..., None]) -> Callable[..., Any]:
    """Wrap ``assign``. torch.compile still compiles it, and neither the wrapper nor ``count``."""
    count = torch.compiler.disable(count)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        result = assign(*args, **kwargs)
        count(result, *args, **kwargs)
        return result

    return torch.compiler.disable(wrapped, recursive=False)


def find_assigners(model: torch.nn.Module) -> Iterator[tuple[str, Any, torch.nn.Module]]:
    """Yield each assigner with its path in the model and the module that holds it."""
    for path, module in model.named_modules():
        for attribute, value in vars(module).items():
            name = f"{path}.{attribute}".lstrip(".")
            listed = isinstance(value, list | tuple)
            for index, item in enumerate(value if listed else [value]):
                is_assigner = any(base.__name__.endswith("Assigner") for base in type(item).__mro__)
                if is_assigner and hasattr(item, "assign"):
                    yield f"{name}.{index}" if listed else name, item, module


def _adds_objects(module: torch.nn.Module) -> bool:
    """Whether this is an RoI head whose samplers add the objects to the proposals."""
    samplers = getattr(module, "bbox_sampler", None)
    listed = samplers if isinstance(samplers, list | tuple) else [samplers]
    return all(getattr(sampler, "add_gt_as_proposals", False) for sampler in listed)


def anchor_range(anchors: Tensor) -> AnchorRange:
    short, long = anchors[:, 2:4].aminmax(dim=1)
    sizes = (short * long).sqrt()
    return AnchorRange(
        float(sizes.min()),
        float(sizes.max()),
        float((long / short).max()),
        *anchors[:, :2].amax(dim=0).tolist(),
    )
