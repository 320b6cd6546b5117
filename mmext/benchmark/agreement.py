"""Whether a peer computes what mmext does, so that their times may be compared.

This is looser than the check against the reference: a peer has rounding errors of its own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_TOLERANCES = {"float64": 1e-4, "float32": 1e-4, "float16": 1e-2, "bfloat16": 3e-2}
# A decision at the threshold may go either way, and then changes the fate of a few neighbours.
_FLIPPED_SHARE = 0.005
_CHUNK = 1 << 20


def agreement(
    ours: Sequence[Tensor], theirs: Sequence[Tensor], dtype: str, suppresses: bool = False
) -> tuple[bool, str]:
    """Whether the results agree, and a note on any difference that is more than rounding.

    The summed error is bounded, so a few wrong elements among very many are only noted.
    """
    if len(ours) != len(theirs):
        return False, f"{len(theirs)} results for mmext's {len(ours)}"
    ours, notes = [tensor.detach().cpu() for tensor in ours], []
    if suppresses:
        sides = (ours, theirs[1]), (theirs, ours[1])
        shared = [torch.isin(own[1], other) for own, other in sides]
        if flipped := sum(int((~mask).sum()) for mask in shared):
            notes.append(f"{flipped} boxes are kept by one side only, of mmext's {len(ours[1])}")
            if flipped > _FLIPPED_SHARE * len(ours[1]):
                return False, notes[0]
        ours, theirs = (
            [own[0][mask][own[1][mask].argsort()]]
            for (own, _), mask in zip(sides, shared, strict=True)
        )
        if ours[0].shape == theirs[0].shape:  # Coordinates would drown the scores.
            ours, theirs = (rows[0].tensor_split([-1], 1) for rows in (ours, theirs))

    tolerance, outliers, count = _TOLERANCES[dtype], 0, 0
    for own, other in zip(ours, theirs, strict=True):
        if own.shape != other.shape:
            return False, f"a result of shape {list(other.shape)} for mmext's {list(own.shape)}"
        if not own.numel():
            continue
        error, size, far = 0.0, 0.0, 10 * tolerance * float(own.abs().max())
        for a, b in zip(own.flatten().split(_CHUNK), other.flatten().split(_CHUNK), strict=True):
            gaps = (a.double() - b.double()).abs()
            error, size = error + float(gaps.sum()), size + float(a.double().abs().sum())
            outliers += int((gaps > far).sum())
        if not error <= tolerance * size:
            return False, f"the mean error is {error / (size or 1):.2g} of the mean value"
        count += own.numel()
    if outliers:
        notes.append(f"{outliers} of {count} values differ")
    return True, "; ".join(notes)
