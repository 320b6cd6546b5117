"""MMDetection's ``RandomSampler`` for a whole batch, with one GPU synchronisation."""

from collections.abc import Sequence

import torch
from mmdet.models.task_modules.samplers import RandomSampler
from torch import Tensor

from mmext.utils.devices import to_device


def is_random_sampler(sampler: object) -> bool:
    """Whether :func:`draw_samples` gives this sampler's results."""
    return type(sampler) is RandomSampler


def draw_samples(sampler: RandomSampler, matches: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Pick what ``sampler.sample`` would pick for each image in turn, from the same seed.

    Its draws come from the CPU's generator and depend on the number of candidates, so the host has
    to see the matches.

    Args:
        sampler: Its ``add_gt_as_proposals`` is for the caller to follow.
        matches: Each image's ``[N]`` matches: positive for an object, and 0 for background.

    Returns:
        Each image's rising indices of positives and of negatives, on the matches' device.
    """
    signs = torch.cat(list(matches)).sign().to(torch.int8)
    picks = []
    for image in signs.cpu().split([len(match) for match in matches]):
        positives = _draw(sampler, image > 0, int(sampler.num * sampler.pos_fraction))
        room = sampler.num - len(positives)
        if sampler.neg_pos_ub >= 0:
            room = min(room, int(sampler.neg_pos_ub * max(len(positives), 1)))
        picks += [positives, _draw(sampler, image == 0, room)]
    moved = to_device(torch.cat(picks), signs.device).split([len(pick) for pick in picks])
    return list(zip(moved[::2], moved[1::2], strict=True))


def _draw(sampler: RandomSampler, candidates: Tensor, most: int) -> Tensor:
    rows = candidates.nonzero().squeeze(1)
    return rows if len(rows) <= most else sampler.random_choice(rows, most).sort().values
