"""The lock that keeps a second training run out of a work folder.

filelock does not serve. Before 3.30 a forked loader worker keeps its lock after a kill, and it may
take a file system without locks for another holder. Later it falls back to a file that stays.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mmengine.dist import is_main_process

from mmext.utils import UserError

from .dist import first_message

LOCK_FILE = ".train.lock"


@contextmanager
def folder_lock(work_dir: str) -> Iterator[str | None]:
    """Have rank 0 hold the folder's lock in this block, or raise on every rank.

    The system frees the lock when its holder dies.

    Yields:
        A warning, if the file system has no locks.
    """
    with ExitStack() as held:
        path, refusal, warning = Path(work_dir, LOCK_FILE).absolute(), None, None
        try:
            if is_main_process():
                held.enter_context(_locked(path))
                held.callback(_remove, path)  # While it is held, so that it is nobody else's.
        except BlockingIOError:
            refusal = (
                f"Another `mmext train` is running in {path.parent}. Wait for it or stop it, or "
                "name another folder with --work-dir."
            )
        except (OSError, ImportError) as error:
            warning = f"Cannot lock {path} ({error}), so a second run here would not be refused."
        if refusal := first_message(refusal):
            raise UserError(refusal)
        yield warning


def _locked(path: Path) -> BinaryIO:
    import fcntl  # Windows has none.

    while True:
        with ExitStack() as opened:
            file = opened.enter_context(path.open("ab", buffering=0))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with suppress(FileNotFoundError):  # A run that has just ended removed it.
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    os.register_at_fork(after_in_child=file.close)
                    opened.pop_all()
                    return file


def _remove(path: Path) -> None:
    with suppress(OSError):  # In a shared folder, another user's killed run may have made it.
        path.unlink()
