"""The speeds that mmext aims at: in float32, on contiguous input and two threads of a CPU."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .rows import Row

_EITHER = ("mmcv", "torchvision")
# (operator, the passes or a prefix of the workload's name): (peers, speed-up over the fastest of
# them). These are for the standard workloads.
_SPEED_UPS = {
    ("active_rotated_filter", ""): (("mmcv",), 20),
    ("box_iou_rotated", "assignment"): (("torchvision",), 120),
    ("box_iou_rotated", "dense"): (("torchvision",), 80),
    ("nms_rotated", "2000 "): (("mmcv",), 60),
    ("nms_rotated", "10000 "): (("mmcv",), 150),
    ("deform_conv2d", ""): (_EITHER, 8),
    ("roi_pool", ""): (("torchvision",), 6),
    ("roi_align", "forward"): (_EITHER, 6),
    ("roi_align", "both"): (_EITHER, 12),
    ("roi_align_rotated", "forward"): (("mmcv",), 4),
    ("roi_align_rotated", "both"): (("mmcv",), 15),
    ("prior_box", ""): (("paddle",), 1.5),
}
_TIMES_PLAIN = {"active_rotated_filter": ("copy", 2), "deform_conv2d": ("convolution", 1.5)}
_MEGABYTES = {("nms_rotated", "200000 boxes"): 200}


class Goal(NamedTuple):
    """``value`` is ``None`` if the run did not measure it."""

    row: Row
    measure: str
    value: float | None
    bound: float
    at_most: bool = False

    @property
    def met(self) -> bool | None:
        if self.value is None:
            return None
        return self.value <= self.bound if self.at_most else self.value >= self.bound


def goals(rows: Sequence[Row]) -> Iterator[Goal]:
    """Yield the goals that apply to the rows. With AVX2 alone, half of each speed-up is enough."""
    for row in rows:
        share = {"avx512": 1.0, "avx2": 0.5}.get(row.instruction_set)
        if share is None or (row.dtype, row.layout, row.threads) != ("float32", "contiguous", 2):
            continue
        if (most := _MEGABYTES.get((row.operator, row.workload))) is not None:
            peak = None if row.peak_bytes is None else row.peak_bytes / 1e6
            yield Goal(row, "peak MB", peak, most, at_most=True)
        if row.size != "standard":
            continue
        for (operator, key), (peers, least) in _SPEED_UPS.items():
            if operator == row.operator and (key == row.passes or row.workload.startswith(key)):
                ratios = [ratio for peer in peers if (ratio := row.speed_up(row.peers.get(peer)))]
                # Without both, the faster one is not known.
                value = min(ratios) if len(ratios) == len(peers) else None
                yield Goal(row, f"speed-up over {' and '.join(peers)}", value, least * share)
        if row.operator in _TIMES_PLAIN and share == 1:
            name, factor = _TIMES_PLAIN[row.operator]
            ratio = row.speed_up(row.plain.get(name))
            value = 1 / ratio if ratio else None
            yield Goal(row, f"time over a plain {name}", value, factor, at_most=True)
