"""The likely cause of a model's failure to learn, from the evidence, with the remedy."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from mmext import ops
from mmext.structures import regularize_boxes

from .positives import PositiveCounts
from .sample_scores import Outcome, score

# A change to the detections explains a failure if it finds this share of the objects, and this
# many times as many as before.
_EXPLAINS, _GAIN = 0.3, 3


def diagnose_no_positives(tally: PositiveCounts) -> str:
    """Why an assigner matched no anchor to so many objects."""
    thresholds = "lower the assigner's pos_iou_thr and min_pos_iou, with match_low_quality=True"
    if not tally.examples:
        return "Check the boxes of the training pipeline, and the assigner's settings."
    boxes, anchors = np.array(tally.examples), tally.anchors
    short, long = np.median(np.sort(boxes[:, 2:4], axis=1), axis=0)
    typical = f"They are typically {long:.3g} x {short:.3g} pixels in the network's input"
    if not short > 0:
        return f"{typical}, and so have no area. Check the order of the labels' coordinates."
    if np.median(boxes[:, :2]) < 4 and long < 2:
        return (
            f"{typical}, and lie in its top left corner, so the labels seem to be fractions of "
            "the image. Write them in pixels."
        )
    if anchors is None:
        return f"{typical}. Train on larger images if that is small, or loosen the assigner."
    beyond = boxes[:, :2] - boxes[:, 2:4].max(axis=1, keepdims=True) / 2
    if np.mean((beyond > (anchors.right, anchors.bottom)).any(axis=1)) > 0.5:
        return (
            "Most of them lie outside the image. Check that the labels are for images of this "
            "size, and that the training pipeline loads them before it resizes."
        )
    size = np.sqrt(short * long)
    if size < 0.7 * anchors.smallest and long < anchors.smallest:
        return (
            f"{typical}: too small for the anchors, of which the smallest is "
            f"{anchors.smallest:.3g} pixels across. Lower the anchor generator's scales, add a "
            "finer level, or train on larger images."
        )
    if size > 1.4 * anchors.largest:
        return (
            f"{typical}: too large for the anchors, of which the largest is {anchors.largest:.3g} "
            "pixels across. Raise the anchor generator's scales, or train on smaller images."
        )
    if long / short > 2 * anchors.elongation:
        return (
            f"{typical}: too thin for the anchors, whose sides are at most "
            f"{anchors.elongation:.3g} to 1. Add ratios to the anchor generator where the head "
            f"allows it, or {thresholds}."
        )
    return f"{typical}, which the anchors cover, so the assigner is too strict: {thresholds}."


def diagnose_class_lists(training: Sequence[str], sample: Sequence[str]) -> str | None:
    """A diagnosis if a label means one class in training and another in the sample."""
    for label, (taught, asked) in enumerate(zip(training, sample, strict=False)):
        if taught != asked:
            return (
                f"The class names do not match: label {label} is {taught!r} in the training set "
                f"and {asked!r} in the validation set. Give both the same metainfo."
            )
    return None


def diagnose_threshold(outcomes: Sequence[Outcome], unfiltered: Sequence[Outcome]) -> str | None:
    """A diagnosis if ``unfiltered``, predicted with no score threshold, is much better."""
    shown, hidden = score(outcomes).mean_ap, score(unfiltered).mean_ap
    if hidden < max(0.1, _GAIN * shown):
        return None
    return (
        f"The scores are under the threshold: without test_cfg's score_thr the mAP is "
        f"{hidden:.3f}, and the best score is {best_score(unfiltered):.2g}. Lower score_thr, or "
        "give the classification loss more weight or more time."
    )


def diagnose_boxes(outcomes: Sequence[Outcome], classes: Sequence[str]) -> str | None:
    """A diagnosis if the best detections would be right with another class, angle or scale."""
    outcomes = [_best_detections(outcome) for outcome in outcomes]
    objects = max(sum(len(outcome.truth.labels) for outcome in outcomes), 1)

    def found(change: Callable[[np.ndarray, Outcome], np.ndarray]) -> float:
        changed = (_matches(change(o.found.boxes, o), o.truth.boxes) for o in outcomes)
        return sum(int((matches >= 0).sum()) for matches in changed) / objects

    pairs = label_pairs(outcomes)
    located = pairs.total() / objects
    confused = Counter({pair: count for pair, count in pairs.items() if pair[0] != pair[1]})
    if located >= max(_EXPLAINS, _GAIN * (pairs.total() - confused.total()) / objects):
        true, given = (
            repr(classes[label]) if label < len(classes) else f"label {label}"
            for label in confused.most_common(1)[0][0]
        )
        return (
            f"The boxes are right but their classes are wrong: {located:.0%} of the objects are "
            f"found, and {true} is most often taken for {given}. Check the order of the classes "
            "in the labels, and the classification loss."
        )

    needed = max(_EXPLAINS, _GAIN * located)
    angles = "Check that the coder, the anchors and the labels share one angle convention."
    for fault, remedy, change in [
        ("angles have the wrong sign", angles, lambda boxes, _: boxes * (1, 1, 1, 1, -1)),
        ("angles are a quarter turn off", angles, lambda boxes, _: boxes[:, [0, 1, 3, 2, 4]]),
        (
            "boxes are in the pixels of the resized image",
            "Check that the model's predict divides them by scale_factor.",
            lambda boxes, outcome: boxes / ([outcome.scale] * 4 + [1]),
        ),
        ("angles are off, though centres and sizes are right", angles, _with_true_angles),
    ]:
        if (share := found(change)) >= needed:
            return (
                f"The {fault}: {located:.0%} of the objects are found, and {share:.0%} with that "
                f"put right. {remedy}"
            )
    return None


def diagnose_training(losses: Sequence[float], lr: float, lr_at_best: float | None) -> str:
    """What the loss and the learning rate suggest. ``lr_at_best`` is given after a collapse."""
    if lr_at_best and lr > 2 * lr_at_best:
        return (
            f"The learning rate has risen from {lr_at_best:.2g} to {lr:.2g} since then. Lower it, "
            "or check param_scheduler."
        )
    if not len(losses):
        return f"Check the learning rate, which is {lr:.2g}, and the labels."
    window = min(max(len(losses) // 10, 1), 50)
    means = [np.mean(losses[at : at + window]) for at in range(0, len(losses) - window + 1, window)]
    first, least, last = means[0], min(means), np.mean(losses[-window:])
    if not last < 2 * least:
        return (
            f"The loss has risen from {least:.3g} to {last:.3g}, so the learning rate, {lr:.2g}, "
            "is probably too high. Lower it, lengthen the warm-up, or clip the gradients."
        )
    course = f"from {first:.3g} to {last:.3g}"
    if lr_at_best is not None:
        return (
            f"The loss has not jumped (it went {course}), so look for what differs between "
            "training and inference, such as batch-norm statistics from very small batches."
        )
    if last > 0.8 * first:
        return (
            f"The loss has hardly fallen ({course}) at a learning rate of {lr:.2g}. Try one ten "
            "times higher or lower, and check that the labels fit the images."
        )
    return (
        f"The loss has fallen ({course}). Check that the test pipeline gives objects the size and "
        f"colours that training does, and the learning rate, {lr:.2g}. If this model is just slow "
        "to start, raise the hook's patience."
    )


def label_pairs(outcomes: Sequence[Outcome]) -> Counter[tuple[int, int]]:
    """Count the objects that a good detection covers, by their label and the detection's."""
    return Counter(
        (int(label), int(found.labels[match]))
        for found, truth, _ in map(_best_detections, outcomes)
        for label, match in zip(truth.labels, _matches(found.boxes, truth.boxes), strict=True)
        if match >= 0
    )


def best_score(outcomes: Sequence[Outcome]) -> float:
    return max((float(outcome.found.scores.max(initial=0)) for outcome in outcomes), default=0.0)


def _best_detections(outcome: Outcome) -> Outcome:
    """Keep two detections for each object: among thousands, some match by chance."""
    found, truth = outcome.found, outcome.truth
    rows = np.argsort(-found.scores)[: 2 * len(truth.labels)]
    counted = ~truth.ignored
    return Outcome(
        found.select(rows),
        replace(truth, **{name: values[counted] for name, values in vars(truth).items()}),
        outcome.scale,
    )


def _matches(boxes: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """For each object, the first box with an IoU of 0.5 or more, or -1."""
    if not len(boxes):
        return np.full(len(objects), -1)
    close = ops.box_iou_rotated(torch.tensor(objects), torch.tensor(boxes).float()).numpy() >= 0.5
    return np.where(close.any(axis=1), close.argmax(axis=1), -1)


def _with_true_angles(boxes: np.ndarray, outcome: Outcome) -> np.ndarray:
    """Turn each box's long side along that of the nearest object."""
    if not len(boxes) or not len(outcome.truth.boxes):
        return boxes
    turned, objects = (
        regularize_boxes(torch.tensor(part), "le90") for part in (boxes, outcome.truth.boxes)
    )
    turned[:, 4] = objects[torch.cdist(turned[:, :2], objects[:, :2]).argmin(dim=1), 4]
    return turned.numpy()
