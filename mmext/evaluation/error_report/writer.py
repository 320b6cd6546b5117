"""From a metric's scored images to the report's files."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmext.datasets import LoadImage
from mmext.utils import UserError, atomic_write

from ..analysis import analyse_errors
from ..dota_metric import DOTAMetric, EvalImage
from .page import render
from .pictures import draw_errors
from .stats import collect_stats, summary

WORST_IMAGES = 12


def write_error_report(
    metric: DOTAMetric, folder: Path, score_thr: float | None, loader: LoadImage, title: str
) -> str:
    """Write ``errors.html``, ``errors.json`` and ``worst_NN.jpg``, and return lines for the log."""
    images, classes = metric.scored, metric.dataset_meta["classes"]
    pairs = [(image.found, image.truth) for image in images if image.truth is not None]
    analysis = analyse_errors(pairs, len(classes), metric.iou_thrs[0], metric.eval_mode, score_thr)
    rotated = not any(image.horizontal for image in images)
    notes = _notes(metric, images, rotated)

    worst: list[dict[str, Any]] = []
    pictures: dict[str, bytes] = {}
    failures = []
    for rank, (index, misses, alarms) in enumerate(analysis.worst_images(WORST_IMAGES)):
        image, file = images[index], _picture_name(rank)
        try:
            if not image.path:
                raise UserError("PackDetInputs' meta_keys lack 'img_path'. Add it.")
            pixels = loader.transform({"img_path": image.path})["img"][..., :3]
            pictures[file] = draw_errors(pixels, *pairs[index], analysis.outcomes[index], classes)
        except UserError as error:
            failures.append(error)
        worst.append(
            {
                "image": image.path or image.name or f"image {index + 1}",
                "misses": misses,
                "false_alarms": alarms,
                "picture": file if file in pictures else None,
            }
        )
    if failures:
        notes.append(f"{len(failures)} of the worst images cannot be drawn. {failures[0]}")

    stats = collect_stats(analysis, classes, rotated)
    stats |= {"eval_mode": metric.eval_mode, "worst_images": worst, "notes": notes}
    page = render(title, analysis, stats, pictures, chosen=score_thr is None)
    files = {
        **pictures,
        "errors.json": json.dumps(stats, indent=1, allow_nan=False).encode(),
        # A file name that is not UTF-8 reaches Python with surrogates in it.
        "errors.html": page.encode(errors="backslashreplace"),
    }
    for name, content in files.items():
        with atomic_write(folder / name) as partial:
            partial.write_bytes(content)
    # An earlier report's pictures would pass for this one's.
    for name in set(map(_picture_name, range(WORST_IMAGES))) - set(pictures):
        (folder / name).unlink(missing_ok=True)
    return "\n  ".join([summary(stats), *notes, f"The error report is {folder / 'errors.html'}"])


def _picture_name(rank: int) -> str:
    return f"worst_{rank + 1:02}.jpg"


def _notes(metric: DOTAMetric, images: Sequence[EvalImage], rotated: bool) -> list[str]:
    notes = []
    if metric.merge_patches:
        notes.append(
            "These figures are of the tiles before they are merged, as the labels and the mAP are."
        )
    if not rotated:
        notes.append("The boxes are horizontal, so there is no angle error.")
    if not any(len(image.found.labels) for image in images):
        notes.append(
            "The model detected nothing. Check the checkpoint, and score_thr in its test_cfg."
        )
    return notes
