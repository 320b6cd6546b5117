"""A step's discrete choices, assignments and proposals, in which rounding can flip a near tie."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from mmengine.structures import BaseDataElement
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from mmext.compat.patching import patch
from mmext.hooks.model_accuracy.positives import find_assigners

# A proposal is the same one if no coordinate has moved by more pixels than this.
_SAME_PROPOSAL = 1.0


class Call(NamedTuple):
    """A call of an assigner or of a proposal head. ``choices`` has a tensor for each image."""

    method: str
    arguments: Any
    result: Any
    choices: list[Tensor]


Calls = dict[str, list[Call]]


class Decisions:
    """Records a model's choices, and can make it go on with those of an earlier run."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._device = device
        owners = {id(one): (name, one) for name, one, _ in find_assigners(model)}
        self._patches: list[tuple[Any, dict[str, Any]]] = []
        for name, assigner in owners.values():
            methods = [one for one in ("assign", "assign_batch") if hasattr(assigner, one)]
            self._patches.append((assigner, self._wrap(name, assigner, methods)))
        for name, head in model.named_modules():
            if name.endswith("rpn_head") and hasattr(head, "predict_by_feat"):
                wrappers = self._wrap(f"{name}.proposals", head, ["predict_by_feat"])
                self._patches.append((head, wrappers))
        if hasattr(model, "pre_decoder"):
            choosing = self._with_topk(model.pre_decoder)
            self._patches.append((model, {"pre_decoder": choosing}))
        self._calls: Calls = {}
        self._earlier: Calls = {}
        self._same_arguments = False

    @contextmanager
    def recording(self, earlier: Calls | None, same_arguments: bool) -> Iterator[Calls]:
        """Yield the block's calls, whose results the model gets only if there are no ``earlier``.

        With ``same_arguments`` each call gets the earlier one's, free of this run's rounding.
        """
        self._calls, self._earlier, self._same_arguments = {}, earlier or {}, same_arguments
        with ExitStack() as stack:
            for owner, wrappers in self._patches:
                stack.enter_context(patch("compared_choices", owner, **wrappers))
            yield self._calls

    def _wrap(self, name: str, owner: Any, methods: list[str]) -> dict[str, Callable[..., Any]]:
        def wrap(method: str, original: Callable[..., Any]) -> Callable[..., Any]:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                args, kwargs = self._arguments(name, method, (args, kwargs))
                return self._result(name, method, (args, kwargs), original(*args, **kwargs))

            return wrapper

        return {method: wrap(method, getattr(owner, method)) for method in methods}

    def _with_topk(self, pre_decoder: Any) -> Callable[..., Any]:
        """A two-stage DETR's proposals are the cells with the best scores."""
        topk = self._wrap("pre_decoder.proposals", torch, ["topk"])

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with patch("compared_choices", torch, **topk):
                return pre_decoder(*args, **kwargs)

        return wrapper

    def _counterpart(self, name: str, method: str) -> Call | None:
        calls = self._earlier.get(name, [])[len(self._calls.get(name, [])) :]
        return calls[0] if calls and calls[0].method == method else None

    @torch.compiler.disable
    def _arguments(self, name: str, method: str, arguments: Any) -> Any:
        earlier = self._counterpart(name, method)
        if earlier is None or not self._same_arguments:
            return arguments
        args, kwargs = _copied(earlier.arguments, self._device)
        # A proposal head's settings are among its arguments, and must stay its own.
        return args, {**kwargs, **{key: one for key, one in arguments[1].items() if key == "cfg"}}

    @torch.compiler.disable
    def _result(self, name: str, method: str, arguments: Any, result: Any) -> Any:
        earlier, choices = self._counterpart(name, method), _choices(method, arguments[0], result)
        kept = _copied((arguments, result), torch.device("cpu"))
        self._calls.setdefault(name, []).append(Call(method, kept[0], kept[1], choices))
        if earlier is None:
            return result
        fits = [len(one) for one in choices] == [len(one) for one in earlier.choices]
        if fits or method == "predict_by_feat":
            return _copied(earlier.result, self._device)
        return result


def count_changes(first: Calls, second: Calls) -> dict[str, tuple[int, int]]:
    """By name, how many matches or proposals differ, and how many there are."""
    counts = {}
    for name in {**first, **second}:
        ours, theirs = (
            [image for call in calls.get(name, []) for image in call.choices]
            for calls in (first, second)
        )
        total: Counter[str] = Counter()
        for index in range(max(len(ours), len(theirs))):
            pair = [one[index] for one in (ours, theirs) if index < len(one)]
            changed, size = _changes(pair[0], pair[1] if len(pair) == 2 else pair[0][:0])
            total.update(changed=changed, size=size)
        counts[name] = total["changed"], total["size"]
    return counts


def _changes(first: Tensor, second: Tensor) -> tuple[int, int]:
    if first.is_floating_point():
        size, found = max(len(first), len(second)), 0
        if len(first) and len(second) and first.size(1) == second.size(1):
            near = torch.cdist(first, second, p=torch.inf) <= _SAME_PROPOSAL
            found = int(min(near.any(dim=0).sum(), near.any(dim=1).sum()))
        return size - found, size
    if len(first) == len(second):
        differs = first != second
        return int(differs.sum()), int((differs | (first > 0)).sum())
    # The anchors differ, or one side lists the unusable ones too: count each object's matches.
    ours, theirs = (Counter(one[one > 0].tolist()) for one in (first, second))
    return ((ours - theirs) + (theirs - ours)).total(), (ours | theirs).total()


def _choices(method: str, args: Any, result: Any) -> list[Tensor]:
    if method == "topk":  # The rank of each cell, from 1, or 0 if it was left out.
        chosen = result[1].cpu()
        ranks = torch.arange(1, chosen.size(-1) + 1).expand_as(chosen)
        return list(torch.zeros(args[0].shape, dtype=torch.long).scatter(-1, chosen, ranks))
    if method == "predict_by_feat":
        return [getattr(one.bboxes, "tensor", one.bboxes).detach().cpu().double() for one in result]
    if method == "assign_batch":
        return list(result[0].to("cpu", copy=True))
    return [result.gt_inds.to("cpu", torch.long, copy=True)]


def _copied(tree: Any, device: torch.device) -> Any:
    """A copy without a graph, since heads change their assigners' results in place."""

    def move(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().to(device, copy=True)
        if isinstance(value, BaseDataElement):
            return value.detach().to(device)
        if hasattr(value, "gt_inds") or hasattr(value, "tensor"):  # An AssignResult, or boxes.
            value = copy.copy(value)
            vars(value).update(tree_map(move, vars(value)))
        return value

    return tree_map(move, tree)
