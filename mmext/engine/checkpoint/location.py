"""From what a user names, a file or a work folder, to a checkpoint. This must not import torch."""

import os
import re
from pathlib import Path, PureWindowsPath

from mmext.utils import UserError
from mmext.utils.config_files import require_config_file
from mmext.utils.files import PathLike
from mmext.utils.model_files import is_config, is_on_hub, is_onnx, is_safetensors

POINTER = "last_checkpoint"
_MODEL_SUFFIXES = (".pth", ".pt", ".onnx", ".safetensors")


def is_local(location: str) -> bool:
    """Whether a checkpoint's location is a path, and not a URL or a model zoo's name."""
    return "://" not in location


def require_model_files(config: PathLike, checkpoint: PathLike | None) -> str:
    """Check that the two are a config and a model, or a model and None, and give that model."""
    name = os.fspath(config)
    if checkpoint is not None:
        if name.endswith(_MODEL_SUFFIXES) or is_on_hub(name) or is_work_folder(name):
            raise UserError(
                f"{name} is a model, so {checkpoint} cannot follow it. Name a model by itself, or "
                "a config and then a model."
            )
        require_config_file(config)
        name = os.fspath(checkpoint)
    elif is_config(config):
        raise UserError(f"{name} is a config. Name a checkpoint after it, or a model in its place.")
    elif is_local(name) and not (
        os.path.exists(os.path.expanduser(name)) or moved_checkpoint(name)
    ):
        raise UserError(
            f"There is no model at {name}. Name a work folder, a checkpoint, an .onnx or "
            ".safetensors file, or hf://OWNER/NAME; or a config and a checkpoint."
        )
    if name.lower().endswith(".pt2"):
        raise UserError(
            f"mmext does not load {name}, since torch.export.load can run code from such a file. "
            "Export the model to an .onnx or a .safetensors file."
        )
    if (is_onnx(name) or is_safetensors(name)) and not (is_local(name) or is_on_hub(name)):
        raise UserError(
            f"An exported file is fetched only from hf://. Download {name}, and name that."
        )
    return name


def require_checkpoint(location: PathLike, *, folders: bool = False) -> str:
    """The checkpoint that ``location`` stands for: itself, or a work folder's latest.

    Args:
        location: A file, a work folder, or an address, which is not checked.
        folders: Take any other folder for a checkpoint, as DeepSpeed and ColossalAI write them.

    Raises:
        UserError: If there is none.
    """
    name = os.fspath(location)
    if not is_local(name):
        return name
    path = os.path.expanduser(name)
    if is_work_folder(path):
        return str(latest_checkpoint(path)[0])
    if os.path.isfile(path) or (folders and os.path.isdir(path)):
        return path
    if moved := moved_checkpoint(path):
        raise UserError(
            f"There is no checkpoint file at {name}. A later run in that folder moved it aside. "
            f"Name {moved}."
        )
    if os.path.isdir(path):
        raise UserError(
            f"There is no checkpoint file at {name}: it is a folder with no {POINTER}, "
            "epoch_N.pth or iter_N.pth. Name a checkpoint, or the work folder of a training run."
        )
    raise UserError(
        f"There is no checkpoint file at {name}. Name one, or the work folder that training "
        "wrote it to, as epoch_N.pth or iter_N.pth."
    )


def is_work_folder(location: PathLike) -> bool:
    """Whether this is a folder in which training has saved a checkpoint."""
    folder = os.path.expanduser(location)
    return os.path.isdir(folder) and (
        os.path.isfile(Path(folder, POINTER)) or bool(numbered_checkpoints(folder))
    )


def latest_checkpoint(work_dir: PathLike) -> tuple[str | None, str | None]:
    """The checkpoint that ``last_checkpoint`` names, or else the folder's newest and a warning.

    A kill can come before the first ``last_checkpoint``, and can leave it empty where MMEngine
    wrote it. The path in it also goes stale when the folder is moved.
    """
    folder = Path(os.path.expanduser(work_dir)).absolute()
    pointer = folder / POINTER
    named = os.fsdecode(pointer.read_bytes()).strip() if os.path.isfile(pointer) else None
    if named and not is_local(named):
        return named, None
    # The folder may come from either kind of system, and Windows' paths take both separators.
    if named and (name := PureWindowsPath(named).name):
        own, there = folder / name, Path(named).parent
        # In a copy, or after a move, the old place may hold another run.
        another_run = os.path.exists(there / POINTER)
        if os.path.exists(named) and not (another_run and os.path.exists(own)):
            return named, None
        if os.path.exists(own):
            return str(own), None
    if named is None:
        fault = f"{pointer} is missing"
    else:
        fault = f"{pointer} " + (f"names {named}, which is not there" if named else "is empty")
    if saved := numbered_checkpoints(folder):
        return saved[0], f"{fault}. Using {saved[0]}."
    if named is None:
        return None, None
    raise UserError(
        f"{fault}, and its folder has no epoch_N.pth or iter_N.pth. Name the checkpoint itself, "
        "as in --resume CHECKPOINT, or train without --resume to start afresh."
    )


def earlier_folders(folder: Path) -> dict[int, Path]:
    """The ``earlier_N`` in a folder, by their numbers."""
    found = {path: re.fullmatch(r"earlier_(\d+)", path.name) for path in folder.glob("earlier_*")}
    return {int(match[1]): path for path, match in found.items() if match}


def moved_checkpoint(location: str) -> str | None:
    """Where a missing checkpoint, or those of an emptied work folder, were last moved to."""
    path = Path(os.path.expanduser(location))
    if not is_local(location) or os.path.isfile(path) or is_work_folder(path):
        return None
    folder, name = (path, "") if os.path.isdir(path) else (path.parent, path.name)
    if not os.path.isdir(folder):
        return None
    places = (place / name for _, place in sorted(earlier_folders(folder).items(), reverse=True))
    return next(map(str, filter(os.path.exists if name else is_work_folder, places)), None)


def earlier_checkpoints(checkpoint: str) -> list[str]:
    """The files beside this one whose names differ only by a lower number, the highest first."""
    path = Path(checkpoint)
    if not (name := re.fullmatch(r"(.*?)(\d+)(\D*)", path.name)):
        return []
    form = re.compile(rf"{re.escape(name[1])}(\d+){re.escape(name[3])}")
    steps = [
        (int(m[1]), str(one)) for one in path.parent.iterdir() if (m := form.fullmatch(one.name))
    ]
    return [one for step, one in sorted(steps, reverse=True) if step < int(name[2])]


def numbered_checkpoints(folder: PathLike) -> list[str]:
    """The folder's ``epoch_N.pth`` and ``iter_N.pth``, from the newest to the oldest.

    The numbers order each kind, since a copy's times say only in which order it was made. Between
    epochs and iterations, the kind that was written last comes first.
    """
    saved = [
        (match[1], int(match[2]), path)
        for path in Path(folder).glob("*.pth")
        if (match := re.fullmatch(r"(epoch|iter)_(\d+)\.pth", path.name)) and path.exists()
    ]
    written = {kind: path.stat().st_mtime_ns for kind, _, path in sorted(saved)}
    saved.sort(key=lambda item: (written[item[0]], item), reverse=True)
    return [str(path) for _, _, path in saved]
