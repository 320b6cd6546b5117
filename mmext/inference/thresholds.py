"""Score thresholds: one for all classes, one for each, or those that an error report found best."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config

from mmext.datasets.messages import warn
from mmext.engine.config import dicts_in
from mmext.evaluation.error_report.stats import VERSION
from mmext.models.heads.postprocess import Postprocess
from mmext.utils import UserError
from mmext.utils.arguments import Arguments
from mmext.utils.files import PathLike
from mmext.utils.model_files import DEFAULT_SCORE_THR
from mmext.utils.text import format_names

ScoreThr = float | Mapping[str, float] | PathLike

_FORMS = "--score-thr takes a number, a score for each class, or the errors.json of mmext test."


def read_thresholds(score_thr: ScoreThr) -> float | dict[str, float]:
    """Check a threshold or a mapping of them, or read an error report's."""
    if isinstance(score_thr, str | os.PathLike):
        score_thr = _recommended(Path(score_thr).expanduser())
    if isinstance(score_thr, Mapping):
        return {
            name: Arguments().number(f"--score-thr of {name!r}", value, 0, 1)
            for name, value in score_thr.items()
        }
    return Arguments().number("--score-thr", score_thr, 0, 1)


def by_label(
    score_thr: float | Mapping[str, float],
    classes: Sequence[str],
    others: float | np.ndarray = DEFAULT_SCORE_THR,
) -> np.ndarray:
    """Return each class's threshold. One that a mapping does not name gets that of ``others``."""
    count = max(len(classes), 1)
    if not isinstance(score_thr, Mapping):
        return np.full(count, float(score_thr))
    if unknown := [repr(name) for name in score_thr if name not in classes]:
        raise UserError(
            f"--score-thr names {format_names(unknown)}, but the model's classes are "
            f"{format_names([repr(name) for name in classes], 30)}. Use those names, or the error "
            "report of this model."
        )
    thresholds = np.full(count, others)
    for label, name in enumerate(classes):
        thresholds[label] = score_thr.get(name, thresholds[label])
    return thresholds


def over_stored(
    score_thr: float | dict[str, float],
    stored: float | Mapping[str, float] | None,
    classes: Sequence[str],
) -> float | dict[str, float]:
    """Check a mapping's names, and give the other classes a model's stored thresholds."""
    by_label(score_thr, classes)
    if stored is None or not isinstance(score_thr, Mapping):
        return score_thr
    return {
        **(stored if isinstance(stored, Mapping) else dict.fromkeys(classes, stored)),
        **score_thr,
    }


def _recommended(path: Path) -> dict[str, float]:
    """Each class's threshold of best F1. A class that was never found gets that of all classes."""
    path = path / "errors.json" if path.is_dir() else path
    try:
        report = json.loads(path.read_bytes())
        if report["version"] > VERSION:
            raise UserError(f"{path} is from a newer mmext. Upgrade, or run mmext test again.")
        common = report["all"]["best_score_thr"]
        best = {one["name"]: one["best_score_thr"] for one in report["classes"]}
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}). {_FORMS}") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UserError(f"{path} is not an error report. {_FORMS}") from None
    if common is None:
        raise UserError(f"{path} has no thresholds, since its model found nothing. Give a number.")
    return {name: common if value is None else value for name, value in best.items()}


class ModelThreshold:
    """The ``score_thr`` in a model's ``test_cfg``, under which it reports nothing."""

    def __init__(self, model: Any, cfg: Config) -> None:
        self._stages = _with_threshold([getattr(one, "test_cfg", None) for one in model.modules()])
        self._fixed = 0.0
        if not self._stages:
            usual = Postprocess.score_thr if type(model).__module__.startswith("mmext.") else 0
            stated = [stage["score_thr"] for stage in _with_threshold(cfg.model.get("test_cfg"))]
            self._fixed = max(stated, default=usual)

    @contextmanager
    def at_most(self, score: float) -> Iterator[None]:
        """Lower it for this block, or warn once that it cannot be."""
        if score < self._fixed:
            warn(
                f"This model reports no score under {self._fixed:g}, so a threshold of {score:g} "
                "adds nothing. State a lower model.test_cfg.score_thr in its config, and write "
                "any ONNX file again."
            )
            self._fixed = 0.0
        higher = [
            (stage, stage["score_thr"]) for stage in self._stages if stage["score_thr"] > score
        ]
        try:
            for stage, _ in higher:
                stage["score_thr"] = score
            yield
        finally:
            for stage, own in higher:
                stage["score_thr"] = own


def _with_threshold(settings: Any) -> list[dict[str, Any]]:
    stages = [stage for stage in dicts_in(settings) if stage.get("score_thr") is not None]
    for stage in stages:
        if not isinstance(stage["score_thr"], Real):
            raise Arguments().error("score_thr in model.test_cfg", "a number", stage["score_thr"])
    return stages
