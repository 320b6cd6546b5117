"""Images that a data set lists and that are not there, as when it assumes another suffix."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from mmext.datasets import Problem

from .problems import error


def all_missing(name: str, paths: Sequence[Path]) -> Problem | None:
    """One error for a split if none of these images of it is there."""
    if not paths or any(map(os.path.exists, paths)):
        return None
    first = paths[0]
    others = sorted(first.parent.glob(f"{glob.escape(first.stem)}.*"))
    found = next((path for path in others if path.suffix.lower() not in (".txt", ".xml")), None)
    remedy = "Check the data set's data_root and data_prefix, and the images' suffix."
    if found is not None:
        remedy = (
            f"The data set asks for {first.suffix} files, and that folder has {found.name}. "
            f"Convert the images to {first.suffix}, or read them with mmext.OrientedDataset, "
            "which takes any suffix."
        )
    return error("image", f"{name}: the images are missing, such as {first}. {remedy}")
