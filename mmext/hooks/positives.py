"""Counting the positive anchors that a model's assigners give to each object in training."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from mmengine.structures import InstanceData
from torch import Tensor

from .any_boxes import BOX_COLUMNS, box_tensor, rotated

# The most objects without positives that are kept as evidence, for each assigner.
_EXAMPLES = 200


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
class Tally:
    """One assigner's work over some iterations, in plain numbers.

    Attributes:
        unmatched: The objects that got no positive.
        examples: Some of those, as ``(cx, cy, w, h, angle)``.
        anchors: The range of the anchors that they failed to match, where these are fixed boxes.
        backed_up: Whether a sampler then adds each object itself as a positive.
    """

    objects: int = 0
    positives: int = 0
    unmatched: int = 0
    examples: list[list[float]] = field(default_factory=list)
    anchors: AnchorRange | None = None
    backed_up: bool = False

    def add(self, other: "Tally") -> None:
        self.objects += other.objects
        self.positives += other.positives
        self.unmatched += other.unmatched
        self.examples = (self.examples + other.examples)[-_EXAMPLES:]
        self.anchors = other.anchors or self.anchors
        self.backed_up |= other.backed_up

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
        self._first_calls: dict[str, _Tap] = {}
        taps: dict[int, _Tap] = {}
        for name, assigner, owner in _assigners(model):
            if id(assigner) not in taps:
                taps[id(assigner)] = _Tap(name, assigner, _adds_objects(owner), self._first_calls)
        self._taps = list(taps.values())

    def attach(self) -> None:
        """Begin to count. Between steps the model should be as it was, to be copied or pickled."""
        for tap in self._taps:
            tap.attach()

    def detach(self) -> None:
        for tap in self._taps:
            tap.detach()

    def take(self) -> dict[str, Tally]:
        """Hand over the counts since the last time, by assigner, in the order of their calls."""
        return {name: tap.take() for name, tap in self._first_calls.items()}


class _Tap:
    def __init__(
        self, name: str, assigner: Any, backed_up: bool, first_calls: dict[str, "_Tap"]
    ) -> None:
        self._name, self._assigner, self._first_calls = name, assigner, first_calls
        self._own = vars(assigner).get("assign")
        self._tally = Tally(backed_up=backed_up)
        self._missed: deque[tuple[Tensor, list[int]]] = deque(maxlen=_EXAMPLES)
        self._anchors: Tensor | None = None
        # One function for the whole run, or a compiled step would be compiled again.
        self._stand_in = _followed_by(assigner.assign, self._count)

    def attach(self) -> None:
        self._assigner.assign = self._stand_in

    def detach(self) -> None:
        if self._own is None:
            vars(self._assigner).pop("assign", None)
        else:
            self._assigner.assign = self._own

    def take(self) -> Tally:
        tally, self._tally = self._tally, Tally(backed_up=self._tally.backed_up)
        if self._missed:
            boxes = torch.cat([boxes[rows] for boxes, rows in self._missed])
            tally.examples = rotated(boxes[-_EXAMPLES:]).tolist()
        if self._anchors is not None:
            tally.anchors = anchor_range(rotated(self._anchors))
        self._missed.clear()
        self._anchors = None
        return tally

    def _count(self, result: Any, arguments: Sequence[Any]) -> None:
        matches, objects = getattr(result, "gt_inds", None), getattr(result, "num_gts", None)
        if not isinstance(matches, Tensor) or objects is None:
            return
        self._first_calls.setdefault(self._name, self)
        if not objects:
            return
        # Objects are numbered from 1. Positives are few, so Python counts them fastest.
        positives = matches[matches > 0].tolist()
        missed = set(range(1, objects + 1)).difference(positives)
        self._tally.objects += objects
        self._tally.positives += len(positives)
        self._tally.unmatched += len(missed)
        if missed:
            self._keep_evidence([number - 1 for number in missed], objects, arguments)

    def _keep_evidence(self, rows: list[int], objects: int, arguments: Sequence[Any]) -> None:
        # Every assigner takes its candidates first and the objects next, among other arguments.
        groups = [argument for argument in arguments if isinstance(argument, InstanceData)]
        if len(groups) < 2:
            return
        candidates, truth = groups[:2]
        boxes, priors = box_tensor(truth.get("bboxes")), box_tensor(candidates.get("priors"))
        if boxes is None or len(boxes) != objects or boxes.size(-1) not in BOX_COLUMNS:
            return
        self._missed.append((boxes, rows))
        # Beside predictions, the priors are proposals, or points with their strides.
        fixed = "scores" not in candidates and "bboxes" not in candidates
        if fixed and priors is not None and len(priors) and priors.size(-1) in (4, 5):
            self._anchors = priors


def _followed_by(
    assign: Callable[..., Any], count: Callable[[Any, Sequence[Any]], None]
) -> Callable[..., Any]:
    """Wrap ``assign``. torch.compile still compiles it, and neither the wrapper nor ``count``."""
    count = torch.compiler.disable(count)

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        result = assign(*args, **kwargs)
        count(result, (*args, *kwargs.values()))
        return result

    return torch.compiler.disable(stand_in, recursive=False)


def _assigners(model: torch.nn.Module) -> Iterator[tuple[str, Any, torch.nn.Module]]:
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
