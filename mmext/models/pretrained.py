"""Pretrained weights from the Hugging Face Hub or a local file, without pickle."""

import logging
from pathlib import Path

from mmengine.logging import print_log
from mmengine.model import update_init_info
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from mmext.registry import WEIGHT_INITIALIZERS
from mmext.utils import UserError
from mmext.utils.model_files import download, is_on_hub

from .multiband import widen_first_layer


@WEIGHT_INITIALIZERS.register_module()
class Pretrained:
    """An ``init_cfg`` that loads a safetensors file into a module.

    ``init_cfg=dict(type='mmext.Pretrained', checkpoint='hf://timm/resnet18.a1_in1k')`` suits
    MMDetection's ResNet, whose parameters have timm's names. The file must supply more than half
    of the module's tensors, and none in a wrong shape. Whatever it lacks is logged. A first layer
    for RGB is widened for a module that takes more channels.

    Args:
        checkpoint: ``hf://OWNER/NAME[@REVISION][/FILE]``, where the file is ``model.safetensors``
            by default, or the path of a safetensors file.
        prefix: The part of a larger model to take, such as ``'backbone'``.
    """

    def __init__(self, checkpoint: str, prefix: str | None = None) -> None:
        self.checkpoint = str(checkpoint)
        self.prefix = f"{prefix.rstrip('.')}." if prefix else ""

    def __call__(self, module: nn.Module) -> None:
        """Load the weights into ``module``, or raise a ``UserError`` and leave it unchanged.

        Args:
            module: The module to load them into.
        """
        weights = self._matching(self._read(), module)
        # MMEngine defers only its own 'Pretrained' until the children have initialised themselves.
        # Here they do so first, or they would overwrite what is loaded.
        for child in module.children():
            if hasattr(child, "init_weights") and not getattr(child, "is_init", False):
                child.init_weights()  # type: ignore[operator]
                child.is_init = True  # type: ignore[assignment]
        module.load_state_dict(weights, strict=False)
        if hasattr(module, "_params_init_info"):
            update_init_info(module, init_info=f"mmext.Pretrained: loaded from {self.checkpoint}")

    def _read(self) -> dict[str, Tensor]:
        path = Path(self.checkpoint).expanduser()
        if is_on_hub(self.checkpoint):
            path = download(self.checkpoint, "set init_cfg.checkpoint to its path")
        if not path.is_file():
            raise UserError(
                f"There is no file of pretrained weights at {self.checkpoint}. Set "
                "init_cfg.checkpoint to a .safetensors file or to hf://OWNER/NAME."
            )
        try:
            return load_file(path)
        except (SafetensorError, OSError) as error:
            raise UserError(
                f"{path} cannot be read as a safetensors file ({error}). If it is damaged, fetch "
                "it again. For a .pth file, set init_cfg.type='Pretrained'."
            ) from error

    def _matching(self, stored: dict[str, Tensor], module: nn.Module) -> dict[str, Tensor]:
        name, own = type(module).__name__, module.state_dict()
        weights = {key: stored[self.prefix + key] for key in own if self.prefix + key in stored}
        # Batch norm's step counters are not weights, and many files leave them out.
        wanted = [key for key in own if not key.endswith("num_batches_tracked")]
        missing = [key for key in wanted if key not in weights]
        remedy = "Name the weights of this architecture and depth in init_cfg.checkpoint."
        if missing and 2 * len(missing) >= len(wanted):
            raise UserError(
                f"{self.checkpoint} does not fit {name}: it lacks {len(missing)} of {len(wanted)} "
                f"tensors, such as {self.prefix + missing[0]!r}, and has names such as "
                f"{sorted(stored)[:2]}. {remedy} For a part of a larger model, set init_cfg.prefix."
            )
        widen_first_layer(module, weights)
        for key, value in weights.items():
            if value.shape != own[key].shape:
                raise UserError(
                    f"{self.checkpoint} does not fit {name}: its {key!r} is {list(value.shape)}, "
                    f"not {list(own[key].shape)}. {remedy}"
                )
        found = len(wanted) - len(missing)
        message = f"{name} takes {found} of its {len(wanted)} tensors from {self.checkpoint}."
        if missing:
            print_log(f"{message} Not found: {', '.join(missing)}", "current", logging.WARNING)
        else:
            print_log(message, "current")
        return weights
