"""The sizes of SSD's default boxes, as fractions of the input."""

from collections.abc import Sequence

# The first level's size is no part of the progression: the published models each chose one. Keys
# are the input's side and the range's start, and values are percent of the side.
_FIRST_LEVEL = {(300, 0.15): 7, (300, 0.2): 10, (512, 0.1): 4, (512, 0.15): 7}


def ssd_sizes(
    levels: int, ratio_range: Sequence[float], input_size: int | Sequence[int]
) -> tuple[list[int], list[int]]:
    """Give each level's min and max size in pixels, as MMDetection's ``SSDAnchorGenerator`` does.

    From the second level on, the min sizes step evenly through ``ratio_range`` times the input's
    side, in whole percent. A level's max size is the next one's min size.
    """
    sides = set(input_size) if isinstance(input_size, Sequence) else {input_size}
    side = max(sides)
    if len(sides) != 1 or len(ratio_range) != 2 or (side, ratio_range[0]) not in _FIRST_LEVEL:
        raise ValueError(
            "PriorBoxGenerator: basesize_ratio_range must be a pair that starts at 0.15 or 0.2 for "
            f"an input_size of 300, or at 0.1 or 0.15 for 512, got {ratio_range} for {input_size}. "
            "For other sizes give min_sizes and max_sizes."
        )
    low, high = (int(ratio * 100) for ratio in ratio_range)
    step = (high - low) // (levels - 2) if levels > 2 else 0
    if step < 1:
        raise ValueError(
            f"PriorBoxGenerator: basesize_ratio_range={ratio_range} cannot be spread over {levels} "
            "strides. It needs three or more, and must rise by 0.01 or more for each. Otherwise "
            "give min_sizes and max_sizes."
        )
    percents = [_FIRST_LEVEL[side, ratio_range[0]], *range(low, low + levels * step, step)]
    sizes = [side * percent // 100 for percent in percents]
    return sizes[:-1], sizes[1:]
