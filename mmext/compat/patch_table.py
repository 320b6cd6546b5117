"""Everything that mmext alters in another package. ``docs/reference/patches.md`` shows this table.

:mod:`.patching` applies a row, and :mod:`.import_hooks` a :class:`SourcePatch`. Programs import
this module before MMEngine, so it needs only the standard library.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from .releases import mmcv_is_2_2, mmcv_is_lite


class Scope(Enum):
    """When a patch is applied, and what undoes it."""

    AUTOLOAD = "The first import of an OpenMMLab package", "`uninstall_mmcv_ext()`"
    REGISTRY = "`import mmext.registry`", "`undo_patch(name)`"
    MEND = "`mend()`", "`unmend()`"
    MEND_OR_REGISTRY = "`mend()` or `import mmext.registry`", "`unmend()`"
    SOURCE = "The module's import, after `mend()`", "`unmend()`, for later imports"
    CONFIG = "The read of a config's base", "The end of the read"
    CHECKPOINT = "The read of a checkpoint", "The end of the read"
    SAVE = "`mmext.Runner`'s write of a checkpoint", "The end of the write"
    RUN = "A command, or a call of its function", "Its end"
    SAFE_CHECKPOINTS = "`safe_checkpoints()`", "The end of its block"
    ACCELERATE = "`accelerate()`", "`undo_accelerate()`"
    BFLOAT16 = "A step of `--amp` in bfloat16, or a command with `fp16=True`", "`undo_patch(name)`"
    HOOK_RUN = "A run with mmext's hooks", "The end of the run"
    HOOK_STEP = "A step that a hook watches or repeats", "The end of the step"
    RUNTIME = "mmext's import of ONNX Runtime or OpenVINO", "The end of the process"
    COMPARED_STEP = "A step of `mmext compare`", "The end of that step"


@dataclass(frozen=True)
class Patch:
    """A row of the table. ``targets`` has dotted names, with spaces between them."""

    scope: Scope
    targets: str
    why: str


@dataclass(frozen=True)
class SourcePatch(Patch):
    """A regular expression in the source of the module ``targets``, and its replacement.

    A release or fork that lacks the text is left as it is. The replacement keeps the number of
    lines, so that tracebacks still point at the right place. :func:`mend` reports ``why``.
    """

    pattern: str
    replacement: str
    needed: Callable[[], bool] = lambda: True


_PACKAGE_LOOKUPS = "mmengine.config.config.is_installed mmengine.config.config.get_installed_path"
_IS_LOAD_IMAGE = "__import__('mmext.compat.load_image').compat.load_image.is_load_image"
_PLAIN_ATTENTION = "mmcv.ops.multi_scale_deform_attn.multi_scale_deformable_attn_pytorch"

PATCHES: dict[str, Patch] = {
    "import_hooks": Patch(
        Scope.AUTOLOAD, "sys.meta_path", "Supplies a missing `mmcv._ext`, and patches sources"
    ),
    "lite_attention": Patch(
        Scope.AUTOLOAD,
        _PLAIN_ATTENTION,
        "On a CPU, mmcv-lite's deformable attention passes `mmcv._ext` by",
    ),
    "mmext_bases": Patch(
        Scope.REGISTRY,
        "mmengine.Config._get_cfg_path mmengine.Config._parse_lazy_import",
        "MMEngine takes bases from a fixed list of packages, and in one style",
    ),
    "package_bases": Patch(
        Scope.CONFIG, _PACKAGE_LOOKUPS, "Finds a base's package without `pkg_resources`"
    ),
    "pkg_resources": Patch(
        Scope.MEND, _PACKAGE_LOOKUPS, "MMEngine's need of pkg_resources for `package::` configs"
    ),
    "find_loader": Patch(
        Scope.MEND_OR_REGISTRY,
        "mmengine.utils.dl_utils.misc.pkgutil mmcv.utils.ext_loader.pkgutil",
        "MMEngine's and MMCV's calls of pkgutil.find_loader",
    ),
    "checkpoint_classes": Patch(
        Scope.MEND,
        "mmengine.runner.CheckpointLoader.load_checkpoint",
        "MMEngine's reading of its own checkpoints",
    ),
    # The version limits move only as far as the releases that mmext is tested with.
    "mmdet_mmcv_limit": SourcePatch(
        Scope.SOURCE,
        "mmdet",
        "MMDetection's refusal of MMCV 2.2",
        r"(?<=mmcv_maximum_version = )'2\.2\.0'",
        "'2.3.0'",
        mmcv_is_2_2,
    ),
    "ssd_prediction": SourcePatch(
        Scope.SOURCE,
        "mmdet.models.dense_heads.base_dense_head",
        "MMDetection's SSD prediction",
        r"getattr\(self\.loss_cls, (?='custom_cls_channels')",
        "getattr(getattr(self, 'loss_cls', None), ",
    ),
    "bfloat16_anchors": SourcePatch(
        Scope.SOURCE,
        "mmdet.models.dense_heads.base_dense_head",
        "MMDetection's anchors in bfloat16 (now float32)",
        r"dtype=(cls_scores\[0\]\.dtype)",
        r"dtype=torch.float32 if \1 == torch.bfloat16 else \1",
    ),
    "ragged_recall": SourcePatch(
        Scope.SOURCE,
        "mmdet.evaluation.functional.recall",
        "MMDetection's recall of proposals on NumPy 1.24 and later",
        r"np\.array\(all_ious\)",
        "np.fromiter(all_ious, object)",
    ),
    "mask_outside": SourcePatch(
        Scope.SOURCE,
        "mmdet.models.roi_heads.mask_heads.fcn_mask_head",
        "MMDetection's pasting of a mask outside its image on a CPU",
        r"(?=x0, y0, x1, y1 = torch\.split\(boxes)",
        "x1_int, y1_int = max(x0_int, x1_int), max(y0_int, y1_int); ",
    ),
    "inferencer_search": SourcePatch(
        Scope.SOURCE,
        "mmdet.apis.det_inferencer",
        "DetInferencer's search for the loading step",
        r"if (transform\['type'\]) in name:",
        rf"if \1 in name or {_IS_LOAD_IMAGE}(\1):",
    ),
    "inferencer_loader": SourcePatch(
        Scope.SOURCE,
        "mmdet.apis.det_inferencer",
        "DetInferencer's replacement of mmext.LoadImage",
        r"(pipeline_cfg\[load_img_idx\]\['type'\]) = 'mmdet\.InferencerLoader'",
        rf"\g<0> if not {_IS_LOAD_IMAGE}(\1) else \1",
    ),
    "array_loader": SourcePatch(
        Scope.SOURCE,
        "mmdet.apis.inference",
        "inference_detector's replacement of mmext.LoadImage",
        r"(\S+\[0\]\.type) = '(mmdet\.)?LoadImageFromNDArray'",
        rf"\g<0> if not {_IS_LOAD_IMAGE}(\1) else \1",
    ),
    # mmext's kernel takes any batch, and ignores the step.
    "im2col_step": SourcePatch(
        Scope.SOURCE,
        "mmcv.ops.deform_conv",
        "DeformConv2d's need of a batch that im2col_step divides",
        r"min\(\w+\.im2col_step, \w+\.size\(0\)\)",
        "1",
        mmcv_is_lite,
    ),
    "sync_bn_group": SourcePatch(
        Scope.SOURCE,
        "mmcv.ops.sync_bn",
        "MMSyncBN's need of a process group",
        r"dist\.get_world_size\(group\)",
        r"\g<0> if dist.is_initialized() else 1",
        mmcv_is_lite,
    ),
    "sync_bn_bfloat16": SourcePatch(
        Scope.SOURCE,
        "mmcv.ops.sync_bn",
        "MMSyncBN's refusal of bfloat16",
        r"(?=torch\.HalfTensor, )",
        "torch.BFloat16Tensor, torch.cuda.BFloat16Tensor, ",
        mmcv_is_lite,
    ),
    "mmrotate_mmcv_limit": SourcePatch(
        Scope.SOURCE,
        "mmrotate",
        "MMRotate's refusal of MMCV 2.2",
        r"(?<=mmcv_maximum_version = )'2\.[12]\.0'",
        "'2.2.99'",
        mmcv_is_2_2,
    ),
    "mmrotate_mmdet_limit": SourcePatch(
        Scope.SOURCE,
        "mmrotate",
        "MMRotate's refusal of MMDetection 3.3",
        r"(?<=mmdet_maximum_version = )'3\.[12]\.0'",
        "'3.3.99'",
    ),
    "sequence_import": SourcePatch(
        Scope.SOURCE,
        "mmrotate.models.detectors.refine_single_stage",
        "MMRotate's import of collections.Sequence",
        r"from collections import Sequence",
        "from collections.abc import Sequence",
    ),
    # A spawned worker imports torch and MMRotate anew at each evaluation. If it cannot, the pool
    # starts another without end.
    "map_threads": SourcePatch(
        Scope.SOURCE,
        "mmrotate.evaluation.functional.mean_ap",
        "MMRotate's mAP workers (now threads)",
        r"get_context\('spawn'\)\.Pool\(",
        "__import__('multiprocessing.pool').pool.ThreadPool(",
    ),
    "convex_giou_device": SourcePatch(
        Scope.SOURCE,
        "mmrotate.models.losses.convex_giou_loss",
        "the .cuda() in MMRotate's BCConvexGIoULoss",
        r"(?<=_loss\.reshape\(-1, 1\))\.cuda\(\)",
        "",
    ),
    # MMCV computes this in Python, so mmcv._ext cannot bring it to mmext's kernel and hooks.
    "rotated_iou_loss": SourcePatch(
        Scope.SOURCE,
        "mmrotate.models.losses.rotated_iou_loss",
        "MMRotate's RotatedIoULoss (now on mmext's kernel)",
        r"(?<=ious = )diff_iou_rotated_2d\(",
        "__import__('mmext.ops').ops.diff_iou_rotated_2d(",
        mmcv_is_lite,
    ),
    # MMRotate's ConvNeXt backbone is this package's.
    "mmcls_mmcv_limit": SourcePatch(
        Scope.SOURCE,
        "mmcls",
        "MMClassification's refusal of MMCV 2.1 and 2.2",
        r"(?<=mmcv_maximum_version = )'2\.1\.0'",
        "'2.3.0'",
    ),
    "mmyolo_mmcv_limit": SourcePatch(
        Scope.SOURCE,
        "mmyolo",
        "MMYOLO's refusal of MMCV 2.1 and 2.2",
        r"(?<=mmcv_maximum_version = )'2\.1\.0'",
        "'2.3.0'",
    ),
    "safe_globals": Patch(
        Scope.CHECKPOINT,
        "torch.serialization.get_safe_globals()",
        "`weights_only` refuses log histories, configs and NumPy's numbers",
    ),
    "legacy_format": Patch(
        Scope.CHECKPOINT, "torch.load", "torch 2.16 cannot safely read files from before 1.6"
    ),
    "checksums": Patch(Scope.CHECKPOINT, "torch.load", "It does not verify an archive's checksums"),
    "weights_only": Patch(
        Scope.CHECKPOINT,
        "TORCH_FORCE_*WEIGHTS_ONLY_LOAD mmengine.runner.checkpoint._safe_torch_load "
        "torch.serialization._is_torchscript_zip torch.serialization._should_read_directly",
        "MMEngine's loaders, and torch before 2.6, can run a file's code",
    ),
    "checkpoint_readers": Patch(
        Scope.RUN,
        "mmengine.runner.checkpoint._load_checkpoint "
        "mmengine.runner.CheckpointLoader._get_checkpoint_loader",
        "Reads pretrained weights with `weights_only`, also in `safe_checkpoints()`",
    ),
    "checkpoint_writer": Patch(
        Scope.SAVE,
        "mmengine.runner.runner.save_checkpoint mmengine.runner.checkpoint.save_checkpoint "
        "mmengine.runner.save_checkpoint",
        "MMEngine builds the whole file in memory, and writes it in place",
    ),
    "stock_runner": Patch(
        Scope.SAFE_CHECKPOINTS,
        "mmengine.runner.runner.save_checkpoint mmengine.runner.runner._load_checkpoint "
        "mmengine.runner.runner.find_latest_checkpoint",
        "Gives MMEngine's own `Runner` mmext's checkpoint files",
    ),
    "device": Patch(
        Scope.RUN,
        "mmengine.device.utils.DEVICE mmengine.device.utils.IS_*_AVAILABLE torch.cuda.is_available",
        "`--device`: MMEngine chooses its device at import",
    ),
    "resume_on_cpu": Patch(
        Scope.RUN, "mmengine.runner.Runner.resume", "A device may lack float64 for the log history"
    ),
    "index_types": Patch(
        Scope.RUN,
        "mmengine.structures.instance_data.IndexType "
        "mmengine.structures.instance_data.BoolTypeTensor",
        "`InstanceData` refuses indices on MPS and XPU",
    ),
    "brief_console": Patch(
        Scope.RUN,
        "mmengine.logging.MMLogger.callHandlers",
        "A runner prints its whole config as it is built, through a handler of its own",
    ),
    "export": Patch(
        Scope.RUN,
        "torch.fx.config.do_not_emit_stack_traces torch.export.ExportedProgram._example_inputs",
        "`mmext export` stores neither stack traces nor example images",
    ),
    "mmcv_operators": Patch(
        Scope.ACCELERATE, "mmcv._ext.*", "Runs a compiled MMCV's operators on mmext's kernels"
    ),
    "float32_boxes": Patch(
        Scope.BFLOAT16,
        "Head.loss_by_feat Head.loss_and_target Head.predict_by_feat Head.filter_bboxes "
        "Head.refine_bboxes RoIExtractor.forward",
        "A stock model would compute boxes in bfloat16, or fail to",
    ),
    "mmcv_attention": Patch(
        Scope.ACCELERATE,
        _PLAIN_ATTENTION,
        "On a CPU, a compiled MMCV's deformable attention passes `mmcv._ext` by",
    ),
    "mmcv_watch": Patch(
        Scope.HOOK_STEP, "mmcv._ext.*", "Shows a compiled MMCV's calls to the observers"
    ),
    "data_time": Patch(
        Scope.HOOK_RUN, "runner.call_hook", "MMEngine's `data_time` includes the hooks' time"
    ),
    "metric_step": Patch(
        Scope.HOOK_RUN,
        "logger_hook.log_metric_by_epoch",
        "A loop by iteration logs every validation at step 0",
    ),
    "telemetry": Patch(
        Scope.RUNTIME,
        "ORT_DISABLE_TELEMETRY openvino_telemetry",
        "Each would report its use to its makers",
    ),
    "transform_times": Patch(
        Scope.HOOK_RUN,
        "dataset.pipeline dataset.pipeline.transforms",
        "Times each transform, in the loader's workers too",
    ),
    "optimizer_stages": Patch(
        Scope.HOOK_RUN,
        "optim_wrapper.backward optim_wrapper.step optim_wrapper.zero_grad",
        "MMEngine calls no hook between these",
    ),
    "watched_step": Patch(
        Scope.HOOK_STEP,
        "model.train_step model.val_step model.test_step",
        "MMEngine calls no hook after a step that raises",
    ),
    "layer_scopes": Patch(
        Scope.HOOK_STEP,
        "layer.* assigner.assign assigner.assign_batch sampler.sample",
        "Times each layer's methods; module hooks would turn fused paths off",
    ),
    "layer_backward": Patch(
        Scope.HOOK_STEP, "torch.autograd.backward", "Finds the graph, to time its nodes by layer"
    ),
    "layer_transforms": Patch(
        Scope.HOOK_STEP,
        "torch.autograd.graph.disable_saved_tensors_hooks",
        "`torch.func.grad` refuses to run while kept tensors are counted",
    ),
    "out_of_memory": Patch(
        Scope.HOOK_RUN, "loop.run_iter", "MMEngine calls no hook when memory runs out"
    ),
    "assigners": Patch(
        Scope.HOOK_STEP,
        "assigner.assign assigner.assign_batch",
        "Counts positive anchors; an assigner takes no hook",
    ),
    "compared_choices": Patch(
        Scope.COMPARED_STEP,
        "assigner.assign assigner.assign_batch rpn_head.predict_by_feat model.pre_decoder "
        "torch.topk",
        "Records assignments and proposals, and repeats them in the other set-up",
    ),
    "dry_run": Patch(
        Scope.HOOK_STEP,
        "optim_wrapper.backward optim_wrapper.step optim_wrapper.zero_grad",
        "A repeated step must update nothing",
    ),
    "single_process": Patch(
        Scope.HOOK_STEP,
        "torch.distributed.is_initialized",
        "One rank repeats a step alone, to trace a NaN",
    ),
    "force_eager": Patch(
        Scope.HOOK_STEP,
        "torch._dynamo.eval_frame.*set_eval_frame",
        "torch before 2.6 has no `set_stance`",
    ),
}
