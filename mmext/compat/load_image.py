"""What the patches of MMDetection's inferencers ask about a pipeline's step.

Those put a loader of their own first, which would read a deep or many-banded image differently from
training. ``mmext.LoadImage`` takes paths and arrays as theirs does, so it stays.
"""

import re


def is_load_image(kind: str | type) -> bool:
    """Whether a step's ``type`` names ``mmext.LoadImage``, in a config of either style."""
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    return re.fullmatch(r"(mmext\.(.+\.)?)?LoadImage", name) is not None
