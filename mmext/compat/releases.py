"""The releases of MMEngine and MMCV that mmext runs on, which pip sees only with ``[lite]``."""

from mmext.utils import UserError

MMENGINE = "mmengine>=0.10.7,<0.11"
MMCV_LITE = "mmcv-lite>=2.1,<2.2"


def check_mmengine(version: str) -> None:
    from packaging.requirements import Requirement  # `mmext --help` imports this module.

    if not Requirement(MMENGINE).specifier.contains(version, prereleases=True):
        raise UserError(
            f"mmext does not run on MMEngine {version}. Run `pip install --no-deps '{MMENGINE}'`, "
            "or ask conda for that if your MMEngine came from there."
        )
