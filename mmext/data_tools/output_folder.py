"""The folder into which a command writes a whole data set."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mmext.datasets.io.image_files import writing_to
from mmext.utils import UserError
from mmext.utils.files import make_writable_folder
from mmext.utils.signals import uninterrupted
from mmext.utils.text import format_names


def require_empty(folder: Path, what: str) -> None:
    """Refuse a folder that has entries. ``what`` names the files that would be written."""
    with writing_to(folder):
        names = sorted(os.listdir(folder)) if folder.is_dir() else []
    if taken := [name for name in names if not name.startswith(".")]:
        raise UserError(
            f"{folder} already holds {format_names(taken)}, and old {what} must not mix with new "
            "ones. Empty it, or name another folder with --out."
        )


@contextmanager
def staging_folder(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder inside ``folder``, whose entries move up if the block succeeds."""
    make_writable_folder(folder, "the output folder", "--out")
    with writing_to(folder), tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as stage:
        yield Path(stage)
        # Move the images last. If this is killed, a folder without images is refused later,
        # whereas one without labels would pass for unlabelled data. Likewise the training split.
        entries = sorted(Path(stage).iterdir(), key=lambda path: path.name in ("images", "train"))
        with uninterrupted():
            for entry in entries:
                entry.rename(folder / entry.name)
