# MMDetection's Faster R-CNN with ResNet-50, on the original paper's RoI max pooling.

_base_ = ["mmdet::_base_/models/faster-rcnn_r50_fpn.py"]

model = dict(
    # timm's copy of the torchvision weights that MMDetection's config names.
    backbone=dict(
        zero_init_residual=False,
        init_cfg=dict(type="mmext.Pretrained", checkpoint="hf://timm/resnet50.tv_in1k"),
    ),
    roi_head=dict(
        bbox_roi_extractor=dict(
            type="mmext.RoIExtractor",
            roi_layer=dict(_delete_=True, type="RoIPool", output_size=7),
        )
    ),
    train_cfg=dict(
        rpn=dict(assigner=dict(type="mmext.MaxIoUAssigner")),
        rcnn=dict(assigner=dict(type="mmext.MaxIoUAssigner")),
    ),
)
