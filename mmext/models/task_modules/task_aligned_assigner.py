"""TOOD's task-aligned assignment, for rotated boxes."""

from collections.abc import Sequence

import torch
from mmdet.models.task_modules import AssignResult, BaseAssigner
from mmdet.structures.bbox import BaseBoxes, get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from mmext import ops
from mmext.ops.kernels.task_aligned_assign import MOST_EXPONENT, MOST_PICKS
from mmext.registry import TASK_UTILS
from mmext.utils import UserError
from mmext.utils.arguments import Arguments


@TASK_UTILS.register_module()
class TaskAlignedRotatedAssigner(BaseAssigner):
    """Gives each object the anchors that already predict it best (TOOD, Feng et al. 2021).

    It is :func:`mmext.ops.task_aligned_assign`, which has the rule. Boxes overlap by ProbIoU, and
    an object that lies between the anchors' centres gets positives too.

    Args:
        topk: The most positives of one object, up to 256.
        alpha: The exponent of the score.
        beta: The exponent of the overlap.
        min_size: In finding its candidates, an object's sides count as at least this many pixels.
            About twice the finest stride gives the tiniest object four.
    """

    def __init__(
        self, topk: int = 13, alpha: float = 1.0, beta: float = 6.0, min_size: float = 16.0
    ) -> None:
        check = Arguments(self)
        self.topk = check.integer("topk", topk, 1, MOST_PICKS)
        self.alpha = check.number("alpha", alpha, 0, MOST_EXPONENT)
        self.beta = check.number("beta", beta, 0, MOST_EXPONENT)
        self.min_size = check.number("min_size", min_size)

    def assign(
        self,
        pred_instances: InstanceData,
        gt_instances: InstanceData,
        gt_instances_ignore: InstanceData | None = None,
    ) -> AssignResult:
        """Match one image's anchors to its objects, as MMRotate's RTMDet head asks.

        Args:
            pred_instances: ``priors``, which are boxes or a tensor whose first two columns are the
                centres; the logits in ``scores``, ``[N, C]``; and the decoded ``bboxes``.
            gt_instances: The objects' ``bboxes`` and ``labels``.
            gt_instances_ignore: Unused, as in MMDetection's ``TaskAlignedAssigner``.

        Returns:
            For each anchor, ``gt_inds`` holds its object's number, counted from 1, or 0 for
            background. ``max_overlaps`` holds the soft targets.

        Raises:
            UserError: If the head gives no predictions.
        """
        if "scores" not in pred_instances or "bboxes" not in pred_instances:
            raise UserError(
                f"{type(self).__name__} needs the predicted scores and bboxes, and this head gives "
                "its assigner only the anchors. Use mmext.MaxIoUAssigner, or another head."
            )
        priors, labels = pred_instances.priors, gt_instances.labels.long()
        (match,), (quality,) = self.assign_batch(
            priors.centers if isinstance(priors, BaseBoxes) else priors[:, :2],
            pred_instances.scores[None],
            get_box_tensor(pred_instances.bboxes)[None],
            [gt_instances],
        )
        matched_labels = torch.cat([labels.new_full((1,), -1), labels])[match]
        return AssignResult(len(labels), match, quality, matched_labels)

    def assign_batch(
        self,
        points: Tensor,
        logits: Tensor,
        boxes: Tensor,
        objects: Sequence[InstanceData],
        usable: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Match the anchors of a whole batch at once, with no wait for a GPU.

        Args:
            points: The anchors' centres, ``[B, N, 2]``, or ``[N, 2]`` for every image.
            logits: ``[B, N, C]`` class scores, before the sigmoid.
            boxes: ``[B, N, 5]`` decoded predictions.
            objects: Each image's ``bboxes`` and ``labels``.
            usable: Bool ``[B, N]``. The other anchors are left out, as if they were not there.

        Returns:
            ``[B, N]`` matches as :meth:`assign` numbers them, with -1 for left out, and ``[B, N]``
            soft targets in [0, 1], which are 0 for all but the positives. Neither has a gradient.
        """
        truth = [get_box_tensor(one.bboxes) for one in objects]
        # An image without objects may have boxes of any empty shape.
        truth = [one if len(one) else one.new_empty(0, 5) for one in truth]
        labels = [one.labels.long() for one in objects]
        rule = (self.topk, self.alpha, self.beta, self.min_size)
        return ops.task_aligned_assign(points, logits, boxes, truth, labels, *rule, usable)
