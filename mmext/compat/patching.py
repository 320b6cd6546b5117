"""Applying and undoing the rows of :data:`~mmext.compat.patch_table.PATCHES`."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from weakref import WeakValueDictionary

from .patch_table import PATCHES

_INHERITED = object()
_lock = threading.RLock()
_applied: list[str] = []
_lasting: dict[tuple[str, int], ExitStack] = {}
# By owner's id and attribute. Weak, so that a patched model or runner can still be freed.
_histories: WeakValueDictionary[tuple[int, str], "_History"] = WeakValueDictionary()


def patch(key: str, owner: object, /, **attributes: object) -> ExitStack:
    """Replace attributes of another package's module, class or object, until the result is closed.

    Patches of one attribute may overlap and end in any order. The latest one is in force.

    Args:
        key: The row of the table that lists these attributes.
        owner: What has them.
        **attributes: Their new values.

    Returns:
        A handle for a ``with`` block. Its ``close()`` undoes the patch too, and may be repeated.

    Example:
        >>> with patch("single_process", torch.distributed, is_initialized=lambda: False):
        ...     model.train_step(batch, optim_wrapper)
    """
    listed = [target.rpartition(".")[2] for target in PATCHES[key].targets.split()]
    with _lock, ExitStack() as undo:
        for name, value in attributes.items():
            if not any(fnmatchcase(name, pattern) for pattern in listed):
                raise KeyError(f"Add {name} to the row {key!r} of mmext.compat.patch_table.")
            history = _histories.setdefault((id(owner), name), _History(owner, name))
            undo.callback(history.remove, history.add(value))
        log_patch(key)
        return undo.pop_all()


def apply_patch(key: str, owner: object, /, **attributes: object) -> None:
    """Like :func:`patch`, until :func:`undo_patch`. A second call for an owner changes nothing."""
    with _lock:
        if (key, id(owner)) not in _lasting:
            _lasting[key, id(owner)] = patch(key, owner, **attributes)


def undo_patch(key: str) -> None:
    """Undo every :func:`apply_patch` of a row."""
    with _lock:
        for entry in [entry for entry in _lasting if entry[0] == key]:
            _lasting.pop(entry).close()


def log_patch(key: str) -> None:
    """Log a row's first use. A patch that sets no attribute, such as an import hook, calls this."""
    if key not in _applied:
        logging.getLogger("mmext.compat").info("Patch %s: %s", key, PATCHES[key].targets)
        _applied.append(key)


def applied_patches() -> list[str]:
    """The rows that this process has used so far, undone or not."""
    return list(_applied)


class _History:
    """The values that patches have given to one attribute, each with the value that it hid."""

    def __init__(self, owner: object, name: str) -> None:
        getattr(owner, name)  # A release that has renamed it must not be patched in vain.
        self._owner, self._name = owner, name
        self._entries: dict[object, list[object]] = {}

    def add(self, value: object) -> object:
        token = object()
        self._entries[token] = [value, vars(self._owner).get(self._name, _INHERITED)]
        setattr(self._owner, self._name, value)
        return token

    def remove(self, token: object) -> None:
        with _lock:
            later = list(self._entries.values())[list(self._entries).index(token) + 1 :]
            value, hidden = self._entries.pop(token)
            if later:
                if later[0][1] is value:
                    later[0][1] = hidden
            elif vars(self._owner).get(self._name, _INHERITED) is not value:
                return  # Another library has replaced it since.
            elif hidden is _INHERITED:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, hidden)


@contextmanager
def environment(**values: str | None) -> Iterator[None]:
    """Set environment variables, or unset those given as ``None``, and restore them afterwards."""
    before = {name: os.environ.get(name) for name in values}
    _assign(values)
    try:
        yield
    finally:
        _assign(before)


def _assign(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
