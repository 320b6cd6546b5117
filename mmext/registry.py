"""mmext's registries: children of MMEngine's, with the scope ``mmext``.

A config names an entry as ``type='mmext.ORConv2d'`` and needs no import line, because a registry
imports its ``locations`` at the first lookup. Importing this module also lets configs inherit
from mmext's, as in ``_base_ = 'mmext::s2anet/s2anet_r50_dota.py'``.
"""

import mmengine
from mmengine import registry as _root
from mmengine.registry import Registry

from mmext.compat.mmengine_patches.find_loader import patch_find_loader
from mmext.compat.mmengine_patches.package_configs import allow_mmext_bases
from mmext.compat.releases import check_version

check_version("mmengine", mmengine.__version__)
allow_mmext_bases()
patch_find_loader()


def _child(parent: Registry, *locations: str) -> Registry:
    return Registry(parent.name, parent=parent, scope="mmext", locations=list(locations))


MODELS = _child(_root.MODELS, "mmext.models")
TASK_UTILS = _child(_root.TASK_UTILS, "mmext.models")
WEIGHT_INITIALIZERS = _child(_root.WEIGHT_INITIALIZERS, "mmext.models")
DATASETS = _child(_root.DATASETS, "mmext.datasets")
TRANSFORMS = _child(_root.TRANSFORMS, "mmext.datasets")
METRICS = _child(_root.METRICS, "mmext.evaluation")
VISUALIZERS = _child(_root.VISUALIZERS, "mmext.visualization.visualizer")
HOOKS = _child(
    _root.HOOKS, "mmext.hooks", "mmext.engine.checkpoint.hook", "mmext.engine.visualization_hook"
)
LOOPS = _child(_root.LOOPS, "mmext.engine.train_loops", "mmext.engine.eval_loops")
RUNNERS = _child(_root.RUNNERS, "mmext.engine.runner")
# MMEngine has no registry of this kind to be the parent.
LABEL_FORMATS = Registry("label format", scope="mmext", locations=["mmext.datasets"])
