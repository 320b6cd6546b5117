"""The lock that keeps a second training run out of a work folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from mmengine.dist import is_main_process

from mmext.utils import UserError

from .dist import first_message

LOCK_FILE = ".train.lock"


@contextmanager
def folder_lock(work_dir: str) -> Iterator[str | None]:
    """Have rank 0 hold the folder's lock in this block, or raise on every rank.

    The system frees the lock when its holder dies. filelock closes it in forked workers.

    Yields:
        A warning, if the file system has no locks.
    """
    with ExitStack() as held:
        path, refusal, warning = Path(work_dir, LOCK_FILE).absolute(), None, None
        try:
            if is_main_process():
                # A soft lock is a mere file, which a kill on another machine would leave for good.
                held.enter_context(FileLock(path, timeout=0, fallback_to_soft=False))
                held.callback(_remove, path)  # While it is held, so that it is nobody else's.
        except Timeout:
            refusal = (
                f"Another `mmext train` is running in {path.parent}. Wait for it or stop it, or "
                "name another folder with --work-dir."
            )
        except OSError as error:
            warning = f"Cannot lock {path} ({error}), so a second run here would not be refused."
        if refusal := first_message(refusal):
            raise UserError(refusal)
        yield warning


def _remove(path: Path) -> None:
    with suppress(OSError):  # Windows removes no open file, and filelock does it afterwards.
        path.unlink()
