"""What stops the releases of MMDetection and MMRotate on today's Python and packages.

A fault is known by its text, so a release or a fork that lacks that text is left as it is. A cure
keeps the number of lines, so that tracebacks still point at the right place in the installed file.
"""

import importlib.util
import re
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import NamedTuple


class Fault(NamedTuple):
    """A regular expression in a module's source, and the text that takes its place."""

    module: str
    pattern: str
    cure: str
    summary: str
    matters: Callable[[], bool] = lambda: True


def mmcv_is_lite() -> bool:
    """Whether MMCV is installed without its compiled extension. This does not import it."""
    spec = importlib.util.find_spec("mmcv")
    folders = spec.submodule_search_locations if spec else None
    return bool(folders) and PathFinder.find_spec("mmcv._ext", folders) is None


def _release(package: str) -> tuple[int, ...]:
    version = importlib.import_module(package).__version__
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


def _mmcv_is_2_2() -> bool:
    return _release("mmcv")[:2] == (2, 2)


FAULTS = (
    # The limits move only as far as the releases that mmext is tested with.
    Fault(
        "mmdet",
        r"(?<=mmcv_maximum_version = )'2\.2\.0'",
        "'2.3.0'",
        "MMDetection's refusal of MMCV 2.2",
        _mmcv_is_2_2,
    ),
    Fault(
        "mmdet.models.dense_heads.base_dense_head",
        r"getattr\(self\.loss_cls, (?='custom_cls_channels')",
        "getattr(getattr(self, 'loss_cls', None), ",
        "MMDetection's SSD prediction",
    ),
    Fault(
        "mmrotate",
        r"(?<=mmcv_maximum_version = )'2\.[12]\.0'",
        "'2.2.99'",
        "MMRotate's refusal of MMCV 2.2",
        _mmcv_is_2_2,
    ),
    Fault(
        "mmrotate",
        r"(?<=mmdet_maximum_version = )'3\.[12]\.0'",
        "'3.3.99'",
        "MMRotate's refusal of MMDetection 3.3",
    ),
    Fault(
        "mmrotate.models.detectors.refine_single_stage",
        r"from collections import Sequence",
        "from collections.abc import Sequence",
        "MMRotate's import of collections.Sequence",
    ),
    # A spawned worker imports torch and MMRotate anew at each evaluation. If it cannot, the pool
    # starts another without end.
    Fault(
        "mmrotate.evaluation.functional.mean_ap",
        r"get_context\('spawn'\)\.Pool\(",
        "__import__('multiprocessing.pool').pool.ThreadPool(",
        "MMRotate's mAP workers (now threads)",
    ),
    Fault(
        "mmrotate.models.losses.convex_giou_loss",
        r"(?<=_loss\.reshape\(-1, 1\))\.cuda\(\)",
        "",
        "the .cuda() in MMRotate's BCConvexGIoULoss",
    ),
    # MMCV computes this in Python, so mmcv._ext cannot bring it to mmext's kernel and hooks.
    Fault(
        "mmrotate.models.losses.rotated_iou_loss",
        r"(?<=ious = )diff_iou_rotated_2d\(",
        "__import__('mmext.ops').ops.diff_iou_rotated_2d(",
        "MMRotate's RotatedIoULoss (now on mmext's kernel)",
        mmcv_is_lite,
    ),
    # MMRotate's ConvNeXt backbone is this package's.
    Fault(
        "mmcls",
        r"(?<=mmcv_maximum_version = )'2\.1\.0'",
        "'2.3.0'",
        "MMClassification's refusal of MMCV 2.1 and 2.2",
    ),
)
