"""What a detector reads from its config's test pipeline."""

import pytest
from mmengine.config import Config

from mmext.inference.pipeline import ImagePipeline
from mmext.inference.tiling import make_tiling


def pipeline_of(*factors):
    resizes = [dict(type="Resize", scale_factor=factor, keep_ratio=True) for factor in factors]
    steps = [dict(type="mmext.LoadImage"), *resizes, dict(type="PackDetInputs")]
    loader = dict(dataset=dict(type="mmext.DOTADataset", pipeline=steps))
    return ImagePipeline(Config(dict(default_scope="mmdet", test_dataloader=loader)))


@pytest.mark.parametrize("factors", [(0.2083,), (0.5, 0.4166), (1 / 3,), ()])
def test_a_files_tile_holds_the_frame_that_it_was_sized_for_and_fits_its_input(factors):
    pipeline, frame = pipeline_of(*factors), (3840, 2160)
    size = pipeline.resized(frame)
    tile = make_tiling(pipeline, size).tile
    assert tile[0] >= frame[0]
    assert tile[1] >= frame[1]
    assert pipeline.resized(tile) == size
