"""Telling an error that the user can mend from a bug, which keeps its traceback."""

import re
import traceback

from mmext.compat.releases import LITE, install_advice
from mmext.utils import UserError
from mmext.utils.files import full_disk, full_disk_message

# A loader worker hands over its exception as the text of a traceback.
_IN_WORKER = re.compile(
    rf"^{re.escape(UserError.__module__)}\.UserError: (.*?)"
    r"(?=\n\n(?:During handling of|The above exception)|\Z)",
    re.MULTILINE | re.DOTALL,
)
_LOST_PEER = re.compile(r"gloo.*Connection (closed|reset) by peer", re.DOTALL)
_WRONG_CHANNELS = re.compile(r"channels|running_mean should contain|must match the size of tensor")
_UNKNOWN_TYPE = re.compile(r"([\w.]+) is not in the (\S+) registry")


def user_message(error: BaseException) -> str | None:
    """Return the one message to print for ``error``, or ``None`` if it looks like a bug."""
    text = str(error)
    if "DataLoader worker" in text and (found := _IN_WORKER.findall(text)):
        return str(found[-1]).strip()
    if isinstance(error, UserError):
        return text
    if full := full_disk(error):
        return full_disk_message(full)
    if isinstance(error, RuntimeError) and _LOST_PEER.search(text):
        return "Another process of this run has ended. Its message, or the launcher's, says why."
    if isinstance(error, RuntimeError) and _WRONG_CHANNELS.search(text) and _counts_filters(error):
        return (
            f"{text.rstrip('.')}. As a conv_cfg, ORConv2d gives a channel for each rotation of "
            "each filter, and so more than it is asked for. Add count_channels=True to it."
        )
    if isinstance(error, ImportError):
        return _install_advice(error)
    if isinstance(error, KeyError) and (unknown := _UNKNOWN_TYPE.search(text)):
        return (
            f"The config names the type {unknown[1]}, which is not in the {unknown[2]} registry. "
            "Check its spelling. mmext's own types begin with `mmext.`, and those of other "
            "packages need `custom_imports`."
        )
    if isinstance(error, TypeError) and "argument" in text and _raised_by_a_builder(error):
        return f"The config's settings do not fit their type: {text}. Check their names."
    if isinstance(error, ValueError) and "at least one array" in text and _in_serializing(error):
        return (
            "A data set has no images. Check its data_root, ann_file, data_prefix and classes, and "
            "the images' suffix: MMRotate's DOTADataset lists only .png files."
        )
    # A wrapper names its cause or repeats its words. Any other error that arose while the first
    # was being handled is a second failure, and must not be hidden.
    inner = error.__cause__
    if inner is None and error.__context__ is not None and str(error.__context__) in text:
        inner = error.__context__
    return None if inner is None else user_message(inner)


def _raised_by_a_builder(error: BaseException) -> bool:
    """Whether MMEngine's own call of a constructor failed, and not the code inside it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames:
        return False
    module, function = frames[-1].f_globals.get("__name__"), frames[-1].f_code.co_name
    # The runner makes its loaders and its untyped loops, and seeds itself, with no registry.
    in_runner = module == "mmengine.runner.runner" and function.startswith(("build_", "__init__"))
    return in_runner or module == "mmengine.registry.build_functions"


def _counts_filters(error: BaseException) -> bool:
    """Whether it arose in a model with an ``ORConv2d`` as ``conv_cfg`` that counts filters."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    model = next((one for one in owners if hasattr(type(one), "named_modules")), None)
    parts = () if model is None else model.modules()
    return any(
        "ORConv2d" in str(settings.get("type")) and not settings.get("count_channels")
        for settings in (getattr(part, "conv_cfg", None) or {} for part in parts)
    )


def _in_serializing(error: BaseException) -> bool:
    """Whether it arose as MMEngine packed a data set's items, which fails if there are none."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name == "_serialize_data" for frame, _ in frames)


def _install_advice(error: ImportError) -> str | None:
    if re.search(r"lib(GL|glib|gthread|xcb)\S*\.so", str(error)):
        return (
            f"OpenCV needs a desktop library that this machine lacks ({error}). Run `pip uninstall "
            "-y opencv-python && pip install --force-reinstall --no-deps opencv-python-headless`."
        )
    if isinstance(error, ModuleNotFoundError) and error.name in LITE:
        return install_advice(error.name)
    if isinstance(error, ModuleNotFoundError) and error.name == "torchvision":
        return (
            "The config needs torchvision, as `torchvision://` weights do. Install the release for "
            "your torch, or set model.backbone.init_cfg.checkpoint to a file of those weights."
        )
    return None
