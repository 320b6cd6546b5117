"""MMDetection's SSD head, made able to predict."""

from mmdet.models import dense_heads

from mmext.registry import MODELS


@MODELS.register_module()
class SSDHead(dense_heads.SSDHead):
    """MMDetection's ``SSDHead``, with the same arguments, parameters and results.

    In MMDetection 3.3.0 that head trains, and then fails at its first prediction: the shared
    post-processing reads ``loss_cls``, which SSD does not have.
    """

    loss_cls = None
