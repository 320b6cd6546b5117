"""What a config says of heading, on which its model and its pipelines must agree."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.config import Config

from mmext.utils import UserError

from .config import dicts_in

_LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader")
_HEAD = "OBBHead"
_USE_THAT_HEAD = (
    f"Only mmext.{_HEAD} predicts one, with heading=True. `mmext check-data FOLDER --heading "
    "--write-config FILE` writes such a config."
)


def heading_head(cfg: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the settings of the head that predicts a heading, if the config's model has one."""
    heads = [one for one in dicts_in(cfg.get("model")) if one.get("heading")]
    return heads[0] if heads else None


def require_fitting_heading(cfg: Config, loaders: Sequence[str] = _LOADERS) -> None:
    """Raise :class:`UserError` unless the labels have a front just if the model predicts one.

    Labels that lost their front on loading would teach and score a heading that means nothing.
    """
    if _type_name(cfg.get("model") or {}) == "mmext.OnnxDetector":
        return  # Only its file says, so whoever opens that calls `require_fitting_fronts`.
    head = heading_head(cfg)
    kind = _type_name(head or {})
    ours = kind.rpartition(".")[2] == _HEAD
    # A user's own head may mean anything by that argument.
    if not ours and kind.startswith(("mmext.", "mmdet.", "mmrotate.")):
        raise UserError(f"{kind} predicts no heading. {_USE_THAT_HEAD}")
    if ours or head is None:
        require_fitting_fronts(cfg, loaders, heading=ours)


def require_fitting_fronts(cfg: Config, loaders: Sequence[str], *, heading: bool) -> None:
    """As :func:`require_fitting_heading`, for a model that is known to have a heading or none."""
    for name in loaders:
        for step in dicts_in(cfg.get(name)):
            if not _type_name(step).endswith("LoadRotatedAnnotations"):
                continue
            if not heading and step.get("front_side") is not None:
                raise UserError(
                    f"{name} loads the labels with a front_side, but the model predicts no "
                    f"heading. {_USE_THAT_HEAD}"
                )
            if heading and step.get("front_side") is None:
                raise UserError(
                    f"The model predicts a heading, but {name} loads the labels without theirs. "
                    "Give each mmext.LoadRotatedAnnotations a front_side, which is 1 if the "
                    "corners are in DOTA's order."
                )


def _type_name(settings: Mapping[str, Any]) -> str:
    kind = settings.get("type")
    return f"{kind.__module__}.{kind.__name__}" if isinstance(kind, type) else str(kind)
