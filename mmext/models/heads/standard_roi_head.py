"""MMDetection's RoI head, sampling a whole batch's RoIs at once."""

from collections.abc import Sequence

import torch
from mmdet.models import roi_heads
from mmdet.models.task_modules import SamplingResult
from mmdet.models.utils import unpack_gt_instances
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor

from mmext.registry import MODELS

from ..task_modules.sampling import draw_samples, is_random_sampler


@MODELS.register_module()
class StandardRoIHead(roi_heads.StandardRoIHead):
    """MMDetection's ``StandardRoIHead``, with the same arguments, parameters and results.

    With a ``RandomSampler`` and no mask head, sampling makes the host wait for a GPU once a batch.
    """

    def loss(
        self,
        x: Sequence[Tensor],
        rpn_results_list: Sequence[InstanceData],
        batch_data_samples: Sequence[DetDataSample],
    ) -> dict[str, Tensor]:
        """Compute the losses on a sample of each image's proposals.

        Args:
            x: ``[B, C, H, W]`` for each level.
            rpn_results_list: Each image's proposals, in ``bboxes``.
            batch_data_samples: Each image's meta information and, for training, its
                ``gt_instances``.

        Returns:
            The box head's ``loss_cls``, ``acc`` and ``loss_bbox``, and a mask head's loss if there
            is one.
        """
        if self.with_mask or not is_random_sampler(self.bbox_sampler):
            return super().loss(x, rpn_results_list, batch_data_samples)
        all_objects, all_ignored, _ = unpack_gt_instances(batch_data_samples)
        images = []
        for proposals, objects, ignored in zip(
            rpn_results_list, all_objects, all_ignored, strict=True
        ):
            proposals.priors = proposals.pop("bboxes")
            assigned = self.bbox_assigner.assign(proposals, objects, ignored)
            priors, boxes = get_box_tensor(proposals.priors), get_box_tensor(objects.bboxes)
            is_object = priors.new_zeros(len(priors), dtype=torch.uint8)
            if self.bbox_sampler.add_gt_as_proposals and len(boxes):
                assigned.add_gt_(objects.labels)
                priors = torch.cat([boxes, priors])
                is_object = torch.cat([is_object.new_ones(len(boxes)), is_object])
            images.append((priors, boxes, assigned, is_object))
        picks = draw_samples(self.bbox_sampler, [assigned.gt_inds for *_, assigned, _ in images])
        samples = [SamplingResult(*pick, *image) for pick, image in zip(picks, images, strict=True)]
        return self.bbox_loss(x, samples)["loss_bbox"]
