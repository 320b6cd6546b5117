"""The first release's trained run, as a model that really finds things."""

import shutil
from pathlib import Path

RELEASE = Path(__file__).parents[1] / "data" / "released" / "a740b08"
CHECKPOINT = "run/iter_290.pth"
IMAGES = "data/scenes/train/images"
IMAGE = f"{IMAGES}/scene_00000.png"


def copy_release(folder):
    """Its configs name a validation split by a relative path. The training scenes serve as that."""
    shutil.copytree(RELEASE, folder, dirs_exist_ok=True)
    shutil.copytree(folder / "data/scenes/train", folder / "data/scenes/val")
    return folder
