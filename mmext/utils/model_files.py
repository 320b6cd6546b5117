"""Telling a config from a file that is a whole model, and fetching one from the Hub. No torch."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from .errors import UserError
from .files import PathLike

RUNTIMES = ("onnxruntime", "openvino")
_CONFIG_SUFFIXES = (".py", ".json", ".yaml", ".yml")  # All that MMEngine reads.
# The Hub's own revisions, such as a pull request's refs/pr/1, have slashes. A branch's are %2F.
_HUB_NAME = re.compile(
    r"hf://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>refs/[^/]+/[^/]+|[^/]+))?(?:/(?P<file>.+))?"
)


class _Default(float):
    """A default that can be told from the same number given on purpose."""


# A model's stored thresholds replace this one, and no other.
DEFAULT_SCORE_THR: float = _Default(0.3)


def is_config(path: PathLike) -> bool:
    """Whether a command's first argument names a config, and not a model."""
    name = os.fspath(path)
    if "://" in name or os.path.isdir(os.path.expanduser(name)):
        return False
    return name.lower().endswith(_CONFIG_SUFFIXES) or bool(re.match(r"\w+::", name))


def is_onnx(path: PathLike) -> bool:
    """Whether a model's name is that of an ONNX file."""
    return os.fspath(path).lower().endswith(".onnx")


def is_safetensors(path: PathLike) -> bool:
    """Whether a model's name is that of a safetensors file."""
    return os.fspath(path).lower().endswith(".safetensors")


def is_on_hub(location: str) -> bool:
    """Whether a location is for :func:`download`."""
    return location.startswith("hf://")


def download(location: str, remedy: str = "name its path") -> Path:
    """Fetch ``hf://OWNER/NAME[@REVISION][/FILE]`` into the Hub's cache, and give its path there."""
    # The Hub's client is slow to import, and only a download needs it.
    from huggingface_hub import hf_hub_download

    name = _HUB_NAME.fullmatch(location)
    if name is None:
        raise UserError(f"{location} is not of the form hf://OWNER/NAME[@REVISION][/FILE].")
    file = name["file"] or "model.safetensors"
    revision = name["revision"] and unquote(name["revision"])
    try:
        return Path(hf_hub_download(name["repo"], file, revision=revision))
    except Exception as error:
        # The errors of the client's HTTP library share no base, and the library has changed.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Could not download {file} of {name['repo']} from the Hugging Face Hub "
            f"({type(error).__name__}: {cause}). Check the name and the network, or copy the file "
            f"here and {remedy}."
        ) from error
