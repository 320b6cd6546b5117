"""One side of ``s2anet_parity.py``: an S2ANet's losses, gradients and detections on a batch.

As a script it runs MMRotate's model on the trial in a folder, with whichever MMCV is installed.
"""

import argparse
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Record = dict[str, Any]


class BranchRecorder(TorchFunctionMode):
    """Records the branch that each ReLU and each maximum over rotations takes, or forces it.

    Rounding can tip an input at a non-differentiable point to either side. The output hardly
    changes, but the gradient jumps.
    """

    def __init__(self, model: Any, dictated: list[Tensor] | None = None) -> None:
        super().__init__()
        self._relus = [layer for layer in model.modules() if isinstance(layer, torch.nn.ReLU)]
        self.dictated = dictated
        self.taken: list[Tensor] = []
        self.largest_change = 0.0

    def __enter__(self) -> "BranchRecorder":
        # A ReLU with a hook is called, and not fused into the kernel before it.
        self._hooks = [relu.register_forward_hook(lambda *_: None) for relu in self._relus]
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        for hook in self._hooks:
            hook.remove()
        super().__exit__(*error)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "relu" and args[0].requires_grad:
            x = args[0]
            if (branch := self._note(x > 0)) is not None:
                return self._checked(x * branch, x.relu())
        elif name == "max" and args[0].dim() == 5:
            x, dim = args[0], kwargs["dim"]
            own = func(*args, **kwargs)
            # A channels-last map is pooled as [B, H, W, filters, rotations].
            last = dim == 4
            branch = self._note(own.indices.movedim(3, 1) if last else own.indices)
            if branch is not None:
                branch = branch.movedim(1, 3) if last else branch
                values = x.gather(dim, branch.unsqueeze(dim)).squeeze(dim)
                return type(own)((self._checked(values, own.values), branch))
        return func(*args, **kwargs)

    def _note(self, branch: Tensor) -> Tensor | None:
        self.taken.append(branch.flatten())
        if self.dictated is None:
            return None
        return self.dictated[len(self.taken) - 1].view(branch.shape)

    def _checked(self, dictated: Tensor, own: Tensor) -> Tensor:
        change = (dictated - own).abs().max() / own.abs().max().clamp(min=1)
        self.largest_change = max(self.largest_change, change.item())
        return dictated


@contextmanager
def assignments(model: Any, dictated: list[Record] | None) -> Iterator[list[Record]]:
    """Record each assigner's own matches and IoUs, and give it the forced matches if any."""
    from mmdet.structures.bbox import get_box_tensor

    noted: list[Record] = []

    def noting(assigner: Any) -> Callable[..., Any]:
        def assign(priors: Any, objects: Any, *args: Any) -> Any:
            result = type(assigner).assign(assigner, priors, objects, *args)
            ious = assigner.iou_calculator(objects.bboxes, priors.priors)
            anchors = get_box_tensor(priors.priors).clone()
            noted.append({"match": result.gt_inds, "ious": ious, "anchors": anchors})
            if dictated is not None:
                match = result.gt_inds = dictated[len(noted) - 1]["match"]
                result.labels = objects.labels[(match - 1).clamp(min=0)].where(match > 0, -1)
            return result

        return assign

    assigners = [head.assigner for head in (model.bbox_head_init, *model.bbox_head_refine)]
    for assigner in assigners:
        assigner.assign = noting(assigner)
    yield noted
    for assigner in assigners:
        del assigner.assign


def prepare(model: Any, images: list[Record], box_type: type) -> Record:
    """Pass ``pixels``, ``boxes`` and ``labels`` of each image through the model's preprocessor."""
    return model.data_preprocessor(samples_of(images, box_type))


def samples_of(images: list[Record], box_type: type) -> Record:
    """Give the images as a data loader would."""
    from mmdet.structures import DetDataSample
    from mmengine.structures import InstanceData

    samples = [
        DetDataSample(
            gt_instances=InstanceData(bboxes=box_type(image["boxes"]), labels=image["labels"]),
            metainfo={"img_shape": tuple(image["pixels"].shape[1:]), "scale_factor": (0.5, 0.5)},
        )
        for image in images
    ]
    return {"inputs": [image["pixels"] for image in images], "data_samples": samples}


def measure(model: Any, images: list[Record], box_type: type, lead: Record | None = None) -> Record:
    """Run a batch. With another side's result as ``lead``, train on that side's assignment.

    ``gradients`` come from this side's own ReLU and maximum branches, ``pinned_gradients`` from the
    lead's.
    """
    from mmdet.structures.bbox import get_box_tensor

    matches = None if lead is None else lead["assigned"]

    def step(branches: list[Tensor] | None) -> Record:
        model.train().zero_grad()
        data = prepare(model, images, box_type)
        with assignments(model, matches) as assigned, BranchRecorder(model, branches) as recorder:
            total, losses = model.parse_losses(model(**data, mode="loss"))
        total.backward()
        return {
            "losses": {name: loss.detach() for name, loss in losses.items()},
            "gradients": {n: p.grad for n, p in model.named_parameters() if p.requires_grad},
            "assigned": assigned,
            "branches": recorder.taken,
            "pinning_change": recorder.largest_change,
        }

    result = step(None)
    pinned = result if lead is None else step(lead["branches"])
    with torch.no_grad():
        samples = model.eval()(**prepare(model, images, box_type), mode="predict")
    found = [sample.pred_instances for sample in samples]
    return {
        **result,
        "pinned_gradients": pinned["gradients"],
        "pinning_change": pinned["pinning_change"],
        "detections": [(get_box_tensor(d.bboxes), d.scores, d.labels) for d in found],
    }


def run_mmrotate(folder: Path, output: Path) -> None:
    """Load mmext's checkpoint into a stock config's model, as MMRotate would, and measure it."""
    from mmext.compat import mend

    mend()
    import mmcv.ops
    from mmengine import Config, MessageHub, init_default_scope
    from mmengine.runner import load_checkpoint
    from mmrotate.registry import MODELS
    from mmrotate.structures import RotatedBoxes

    trial = torch.load(folder / "trial.pth")
    package = Path(importlib.util.find_spec("mmrotate").origin).parent  # type: ignore[arg-type, union-attr]
    config = Config.fromfile(package / ".mim/configs/s2anet" / trial["config"])
    config.merge_from_dict(trial["options"])
    init_default_scope("mmrotate")
    text = config.pretty_text
    model = MODELS.build(config.model)
    load_checkpoint(model, str(folder / "mmext.pth"), strict=True)
    result = measure(model, trial["images"], RotatedBoxes, trial["lead"])
    result["versions"] = f"torch {torch.__version__}, MMCV {mmcv.__version__}"
    result["compiled"] = "mmext" not in mmcv.ops.get_compiler_version()
    torch.save(result, output)

    hub = MessageHub.get_current_instance()
    hub.update_scalar("train/loss", result["losses"]["loss"])
    state = {"state_dict": model.state_dict(), "message_hub": hub.state_dict()}
    torch.save({"meta": {"cfg": text}, **state}, folder / "mmrotate.pth")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", type=Path)
    run_mmrotate(**vars(parser.parse_args()))
