"""A disk that fills up, as the system itself reports one."""

import resource
from contextlib import contextmanager


@contextmanager
def room_for(size):
    """Let no file grow past ``size`` bytes in this block. It yields a function to set another."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, before if size is None else (size, before[1]))

    limit(size)
    try:
        yield limit
    finally:
        limit(None)
