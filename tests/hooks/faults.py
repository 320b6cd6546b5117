"""Planting a fault in an operator's CPU kernel."""

from contextlib import contextmanager
from unittest import mock

from mmext.ops.runtime.dispatch import ROUTES
from mmext.ops.runtime.observers import as_tuple
from mmext.ops.runtime.registry import registered_ops


@contextmanager
def planted(name, direction, spoil):
    """Replace a kernel by ``spoil(right answer, args)``, output by output."""
    spec = next(s for s in registered_ops() if (s.name, s.direction) == (name, direction))

    def kernel(*args):
        right = as_tuple(spec.reference(*args))
        wrong = tuple(spoil(output, args).to(args[0].dtype).contiguous() for output in right)
        return wrong[0] if len(wrong) == 1 else wrong

    with mock.patch.object(ROUTES[spec.kernel], "kernel", kernel):
        yield


def slightly_off(output, args):
    return output * 1.001
