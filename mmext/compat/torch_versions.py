"""What the older of the supported releases of torch lack."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from packaging.version import Version

from .patching import patch


def torch_before(release: str) -> bool:
    """Whether torch is older than a release such as ``"2.6"``, whose previews count as it."""
    return Version(torch.__version__).release < Version(release).release


if torch_before("2.4"):
    # This names the least release, before anything here or in MMEngine fails for want of it.
    import mmext.ops  # noqa: F401


def force_eager() -> AbstractContextManager[Any]:
    """A context in which compiled functions run their Python, and nothing is compiled."""
    if not torch_before("2.6"):
        return torch.compiler.set_stance("force_eager")
    from torch._dynamo import eval_frame

    # A compiled function hands Python's frames to the compiler by this call.
    name = "set_eval_frame" if torch_before("2.5") else "_maybe_set_eval_frame"
    set_callback = getattr(eval_frame, name)
    return patch("force_eager", eval_frame, **{name: lambda callback: set_callback(None)})


def without_stack_traces() -> AbstractContextManager[Any]:
    """A context in which the tracer records no stack for each node, where torch has that switch."""
    from torch.fx import config

    if not hasattr(config, "do_not_emit_stack_traces"):
        return nullcontext()
    return patch("export", config, do_not_emit_stack_traces=True)


def without_example_inputs(program: object) -> AbstractContextManager[Any]:
    """A context in which an exported program has no example inputs. Older torch has no setter."""
    return patch("export", program, _example_inputs=None)
