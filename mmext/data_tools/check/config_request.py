"""``--write-config`` and the flags that go with it."""

from dataclasses import replace
from pathlib import Path

import torch
from mmengine.device import get_device

from mmext.utils import UserError, atomic_write
from mmext.utils.arguments import Arguments
from mmext.utils.config_files import named_path
from mmext.utils.devices import usable_device
from mmext.utils.files import PathLike, make_writable_folder

from .problems import exception_text
from .recipe import SIZES, Recipe
from .report import DataReport
from .run_length import time_run
from .starter_config import StarterConfig
from .stock_recipe import StockRecipe
from .tiles import cut_tiles

_MOST_MINUTES = 10**6


class ConfigRequest:
    """Those arguments of ``check_data``, checked before the data is read.

    Attributes:
        target: The file to write, if any.
        on_gpu: Whether the config is for a GPU.
        recipe: Its model and schedule.
    """

    def __init__(
        self,
        file: PathLike | None,
        overwrite: bool,
        minutes: float | None,
        size: str | None,
        base: PathLike | None,
        device: str | torch.device | None,
    ) -> None:
        flags = {"--minutes": minutes, "--size": size, "--base": base, "--device": device}
        given = [flag for flag, value in flags.items() if value is not None]
        if file is None and given:
            raise UserError(f"{given[0]} changes the written config. Add --write-config FILE.")
        if minutes is not None:
            Arguments().number("--minutes", minutes, 0, _MOST_MINUTES)
        self._minutes = minutes
        self._device = torch.device(get_device()) if device is None else usable_device(device)
        self.on_gpu = self._device.type != "cpu"
        self.target = None if file is None else _config_path(file, overwrite)
        if self.target and base is not None and self.target.resolve() == named_path(base).resolve():
            raise UserError(f"{file} is the base itself. Give --write-config another file.")
        self.recipe = _recipe(size, base, self.on_gpu)

    def write(self, starter: StarterConfig, report: DataReport) -> None:
        """Write the config, after cutting any tiles and timing its steps, and tell the report."""
        assert self.target is not None
        if starter.settings.tiles is not None:
            starter = cut_tiles(starter, self.target)
            report.notes.append(f"The images are large, so the config reads tiles: {starter.root}")
        report.notes.append(starter.scoring)
        if starter.skip_empty:
            report.notes.append("Training leaves out the images without objects (filter_empty_gt).")
        if self._minutes is not None:
            starter = self._timed(starter, self._minutes, report)
        with atomic_write(self.target) as partial:
            partial.write_text(starter.text(), encoding="utf-8")
        report.config = self.target

    def _timed(self, starter: StarterConfig, minutes: float, report: DataReport) -> StarterConfig:
        try:
            seconds = time_run(starter.load(), self._device)
        except Exception as failure:  # Another package's model can fail in any way.
            raise UserError(
                f"{self.target} is not written, since its steps cannot be timed: "
                f"{exception_text(failure)}. Leave out --minutes, and correct the written config."
            ) from failure
        steps = seconds.iterations(minutes)
        report.notes.append(f"{seconds} So {minutes:g} minutes are {steps} steps.")
        return replace(starter, settings=replace(starter.settings, iterations=steps))


def _recipe(size: str | None, base: PathLike | None, on_gpu: bool) -> Recipe | StockRecipe:
    if base is None:
        default = "medium" if on_gpu else "small"
        return Recipe(default if size is None else Arguments().choice("--size", size, *SIZES))
    if size is not None:
        raise UserError("--size and --base each choose the model. Give one of them.")
    return StockRecipe(base)


def _config_path(name: PathLike, overwrite: bool) -> Path:
    path = Path(name).expanduser()
    if path.suffix != ".py" or path.is_dir():
        raise UserError(f"--write-config needs the name of a .py file, got {name}.")
    if path.exists() and not overwrite:
        raise UserError(f"{name} exists. Name another file, or add --overwrite to replace it.")
    make_writable_folder(path.parent, "the config's folder", "--write-config")
    return path
