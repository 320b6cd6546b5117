"""Planting a fault in an operator's CPU kernel."""

import warnings
from contextlib import contextmanager

import torch

from mmext.ops.observers import as_tuple
from mmext.ops.spec import registered_ops


@contextmanager
def planted(name, direction, spoil):
    """Replace a kernel by ``spoil(right answer, args)``, output by output."""
    spec = next(s for s in registered_ops() if (s.name, s.direction) == (name, direction))
    defaults = [argument.default_value for argument in spec.kernel._schema.arguments]

    def kernel(*args):
        args = (*args, *defaults[len(args) :])
        right = as_tuple(spec.reference(*args))
        wrong = tuple(spoil(output, args).to(args[0].dtype).contiguous() for output in right)
        return wrong[0] if len(wrong) == 1 else wrong

    with torch.library._scoped_library("mmext", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of any override.
            library.impl(spec.kernel, kernel, "CPU")
        yield


def slightly_off(output, args):
    return output * 1.001
