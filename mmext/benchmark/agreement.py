"""Whether a peer computes what mmext does, so that their times may be compared.

This is looser than the check against the reference: a peer has rounding errors of its own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_TOLERANCES = {"float64": 1e-4, "float32": 1e-4, "float16": 1e-2, "bfloat16": 3e-2}
# An IoU at the NMS threshold may round either way, which changes a few of the kept boxes.
_FLIPPED_SHARE = 0.005
_CHUNK = 1 << 20


def agreement(
    ours: Sequence[Tensor], theirs: Sequence[Tensor], dtype: str, is_nms: bool = False
) -> tuple[bool, str]:
    """Whether the results agree, and a note on any difference that is more than rounding.

    The summed error is bounded, so a few wrong elements among very many are only noted.
    """
    if len(ours) != len(theirs):
        return False, f"{len(theirs)} results for mmext's {len(ours)}"
    ours, notes = [tensor.detach().cpu() for tensor in ours], []
    if is_nms:
        (our_rows, our_keep), (their_rows, their_keep) = ours, theirs
        in_theirs, in_ours = torch.isin(our_keep, their_keep), torch.isin(their_keep, our_keep)
        if flipped := int((~in_theirs).sum() + (~in_ours).sum()):
            notes.append(f"{flipped} boxes are kept by one side only, of mmext's {len(our_keep)}")
            if flipped > _FLIPPED_SHARE * len(our_keep):
                return False, notes[0]
        # Compare the rows that both kept, in the order of their indices.
        ours = [our_rows[in_theirs][our_keep[in_theirs].argsort()]]
        theirs = [their_rows[in_ours][their_keep[in_ours].argsort()]]
        if ours[0].shape == theirs[0].shape:  # Apart, or the coordinates would hide the scores.
            ours, theirs = ours[0].tensor_split([-1], 1), theirs[0].tensor_split([-1], 1)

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
