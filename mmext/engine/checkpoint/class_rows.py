"""Which rows of a model's tensors belong to which class.

The model is built once more with a class more, and the tensors that grow are those with rows for
classes. How the rows lie in one follows from its growth, and from its head's anchors or box coder.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmengine.registry import MODELS
from torch import Tensor, nn

from ..config import dicts_in
from ..random_state import RandomState


@dataclass(frozen=True)
class ClassRows:
    """A tensor's first axis as ``blocks`` times: ``before`` rows, ``width`` a class, ``after``."""

    blocks: int = 1
    before: int = 0
    width: int = 1
    after: int = 0

    def count(self, tensor: Tensor) -> int | None:
        """The number of classes in such a tensor, or ``None`` if it cannot be one."""
        rows = len(tensor) - self.blocks * (self.before + self.after)
        count, rest = divmod(rows, self.blocks * self.width)
        return count if count > 0 and not rest else None

    def take(self, source: Tensor, own: Tensor, labels: list[int | None]) -> Tensor:
        """A tensor like ``own`` whose class ``i`` is ``source``'s ``labels[i]``, or else its own.

        The rows of no class, such as the background's, are the source's.
        """
        old = source.unflatten(0, (self.blocks, -1))
        new = own.to(source, copy=True).unflatten(0, (self.blocks, -1))
        new[:, : self.before] = old[:, : self.before]
        new[:, new.size(1) - self.after :] = old[:, old.size(1) - self.after :]
        for label, old_label in enumerate(labels):
            if old_label is not None:
                new[:, self._rows(label)] = old[:, self._rows(old_label)]
        return new.flatten(0, 1)

    def _rows(self, label: int) -> slice:
        start = self.before + label * self.width
        return slice(start, start + self.width)


def class_count(settings: Any, at_least: int) -> int | None:
    """The ``num_classes`` in a model's config that is for a data set of so many classes.

    A head may have spare classes. An RPN has a count of 1, and HTC's semantic head one of 183.
    """
    counts = [one.get("num_classes") for one in dicts_in(settings)]
    return min((n for n in counts if isinstance(n, int) and n >= at_least), default=None)


def find_class_rows(
    model: nn.Module, settings: Mapping[str, Any], count: int
) -> dict[str, ClassRows | None]:
    """The tensors that depend on ``num_classes=count``, with ``None`` where the rows are unclear.

    ``settings`` is the model's config, and the default scope must be the config's. The result is
    empty if the model cannot be built with another count.
    """
    try:
        larger = _build_with(settings, count, count + 1).state_dict()
    except Exception:  # A model may refuse that count in any way, as for a list of class weights.
        return {}
    found: dict[str, ClassRows | None] = {}
    for name, tensor in model.state_dict().items():
        grown = larger.get(name, tensor)
        if not isinstance(tensor, Tensor) or grown.shape == tensor.shape:
            continue
        found[name] = None
        if grown.shape[1:] == tensor.shape[1:]:
            each = len(grown) - len(tensor)
            found[name] = _layout(_head_of(model, name), each, len(tensor) - each * count)
    return found


def _build_with(settings: Mapping[str, Any], count: int, new_count: int) -> nn.Module:
    changed: Any = copy.deepcopy(settings)
    proposing = [id(one) for one in dicts_in(changed.get("rpn_head"))]
    for one in dicts_in(changed):
        if one.get("num_classes") == count and id(one) not in proposing:
            one["num_classes"] = new_count
    state = RandomState()
    try:
        return build_without_downloads(changed)
    finally:
        state.restore()


def build_without_downloads(settings: Any) -> nn.Module:
    """Build a model whose weights are to come from elsewhere. This changes ``settings``."""
    for one in dicts_in(settings):
        # timm's backbones download as they are built. All others wait for `init_weights`.
        if one.get("pretrained") is True:
            one["pretrained"] = False
    model: nn.Module = MODELS.build(settings)
    return model


def _head_of(model: nn.Module, name: str) -> nn.Module:
    """The innermost module round a tensor that knows the number of classes."""
    parts = name.split(".")[:-1]
    owners = (model.get_submodule(".".join(parts[:end])) for end in range(len(parts), 0, -1))
    return next((owner for owner in owners if hasattr(owner, "num_classes")), model)


def _layout(head: Any, each: int, others: int) -> ClassRows | None:
    """The layout of a tensor with ``each`` rows for a class, and ``others`` for none."""
    anchors = getattr(getattr(head, "prior_generator", None), "num_base_priors", [])
    if each == 1 or each in anchors:
        spare, rest = divmod(others, each)
        # Since MMDetection 2, the background comes last. The seesaw loss has two such rows.
        if not rest and 0 <= spare <= 2:
            return ClassRows(blocks=each, after=spare)
        # YOLOv3 has a box and an objectness before each anchor's classes.
        if not rest and getattr(head, "num_attrib", None) == spare + head.num_classes:
            return ClassRows(blocks=each, before=spare)
    box_size = getattr(getattr(head, "bbox_coder", None), "encode_size", None)
    if not anchors and not others and each == box_size:
        return ClassRows(width=each)
    return None
