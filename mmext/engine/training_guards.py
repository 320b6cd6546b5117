"""What ``mmext train`` puts round a runner, so that the run loses no work and no earlier one's."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from mmengine.config import Config
from mmengine.dist import init_dist, is_distributed
from mmengine.runner import Runner

from mmext.utils import UserError
from mmext.utils.files import full_disk, full_disk_message
from mmext.utils.signals import interruption

from .checkpoint.earlier_runs import EarlierRunsHook
from .checkpoint.resume import where_to_resume
from .components import runner_class
from .divergence import DivergenceHook
from .folder_lock import folder_lock
from .run_files import earlier_config_kept
from .termination import checkpoint_on_sigterm


@contextmanager
def guarded_training(cfg: Config, build: Callable[[Config], Any]) -> Iterator[Any]:
    """Build the runner and yield it, with the work folder locked and the guards' hooks on."""
    with _clear_endings(cfg.work_dir), ExitStack() as stack:
        # The ranks must hear of a refusal, and best before a second model takes the GPU's memory.
        early = _join_ranks(cfg)
        warning = stack.enter_context(folder_lock(cfg.work_dir)) if early else None
        with earlier_config_kept():
            runner = build(cfg)
        if not early:
            warning = stack.enter_context(folder_lock(cfg.work_dir))
        if warning:
            runner.logger.warning(warning)
        runner.register_hook(EarlierRunsHook())
        runner.register_hook(DivergenceHook())
        with checkpoint_on_sigterm(runner):
            yield runner


def _join_ranks(cfg: Config) -> bool:
    """Make the process group as ``Runner`` would. False if that must be left to a strategy."""
    if (launcher := cfg.get("launcher", "none")) == "none" or is_distributed():
        return True
    if not issubclass(runner_class(cfg), Runner):
        return False
    init_dist(launcher, **(cfg.get("env_cfg") or {}).get("dist_cfg", {}))
    return True


@contextmanager
def _clear_endings(work_dir: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # MMEngine reports whatever stops its formatting of the config as a SyntaxError.
        if isinstance(error, SyntaxError) and (stop := interruption(error)):
            raise stop from None
        if (full := full_disk(error)) and not isinstance(error, UserError):
            message = f"{full_disk_message(full, f'in {work_dir}')} {where_to_resume(work_dir)}"
            raise UserError(message) from error
        raise
