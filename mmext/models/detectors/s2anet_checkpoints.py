"""What differs between the S2ANet checkpoints of mmext, MMRotate 1.x and MMRotate 0.x."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

_REFINE = "bbox_head_refine.0."
# MMRotate 0.x's names and mmext's, which are those of 1.x. The first that matches counts.
_NAMES = (
    ("fam_head.", "bbox_head_init."),
    ("odm_head.odm_cls.", _REFINE + "retina_cls."),
    ("odm_head.odm_reg.", _REFINE + "retina_reg."),
    ("odm_head.", _REFINE),
)
_ALIGN_0X = "align_conv.ac.{}.deform_conv.weight"
_ALIGN_OF_LEVEL = _REFINE + "feat_refine_module.deform_convs.{}.weight"
_ALIGN_SHARED = _REFINE + "feat_refine_module.deform_conv.weight"

# With their defaults, which all three have in common.
_DECODING = {
    "target_means": [0.0] * 5,
    "target_stds": [1.0] * 5,
    "norm_factor": None,
    "proj_xy": False,
}
# These only choose how a box is written. That matters where AlignConv orders its taps by it.
_WRITING = {"angle_version": "oc", "edge_swap": False}


def is_0x_name(name: str) -> bool:
    """Whether a tensor's name is one that only MMRotate 0.x uses."""
    return name.startswith(("fam_head.", "align_conv.ac.", "odm_head."))


def name_from_0x(name: str) -> str:
    """Give mmext's name for a tensor of MMRotate 0.x."""
    if level := _level(name, _ALIGN_0X):
        return _ALIGN_OF_LEVEL.format(level)
    return next((new + name[len(old) :] for old, new in _NAMES if name.startswith(old)), name)


def names_in_0x(name: str, levels: int) -> list[str]:
    """Give MMRotate 0.x's names for a tensor of mmext: one a level if the levels share it."""
    if name == _ALIGN_SHARED:
        return [_ALIGN_0X.format(level) for level in range(levels)]
    if level := _level(name, _ALIGN_OF_LEVEL):
        return [_ALIGN_0X.format(level)]
    return [next((old + name[len(new) :] for old, new in _NAMES if name.startswith(new)), name)]


def box_settings(model: Mapping[str, Any]) -> dict[tuple[int, str], Any]:
    """Pick the settings that give the weights their meaning but do not show in their shapes.

    Args:
        model: An S2ANet's config, in any of the three forms.

    Returns:
        Values by the head's place, from 0, and mmext's name for the setting. Nothing for the
        config of another detector.
    """
    heads = _heads(model)
    settings: dict[tuple[int, str], Any] = {}
    for place, head in enumerate(heads):
        if place == 0:
            anchors = _part(head, "anchor_generator")
            settings[0, "anchor_generator.angle_version"] = anchors.get("angle_version")
            if anchors.get("scales") is not None:
                settings[0, "anchor_generator.scales"] = anchors["scales"]
        else:
            shared = _part(head, "frm_cfg").get("share_weights", "odm_head" not in model)
            settings[place, "frm_cfg.share_weights"] = shared
            settings[place, "frm_cfg.align"] = _part(head, "frm_cfg").get("align", True)
        coder = dict(_part(head, "bbox_coder"))
        if "angle_range" in coder:
            coder["angle_version"] = coder["angle_range"]
        defaults = _DECODING if place == len(heads) - 1 else {**_DECODING, **_WRITING}
        for name, default in defaults.items():
            settings[place, f"bbox_coder.{name}"] = coder.get(name, default)
    return {key: list(v) if isinstance(v, tuple) else v for key, v in settings.items()}


def _heads(model: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    later = model.get("bbox_head_refine", model.get("odm_head"))
    heads: list[Any] = [model.get("bbox_head_init", model.get("fam_head"))]
    heads += later if isinstance(later, Sequence) else [later]
    return heads if all(isinstance(head, Mapping) for head in heads) else []


def _part(head: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    part = head.get(name)
    return part if isinstance(part, Mapping) else {}


def _level(name: str, form: str) -> str | None:
    match = re.fullmatch(r"(\d+)".join(map(re.escape, form.split("{}"))), name)
    return match[1] if match else None
