"""Appending NMS to an ONNX file, and checking it against the torch model's."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor

from mmext import ops
from mmext.inference.runtimes import level_sizes
from mmext.models.heads.postprocess import Postprocess
from mmext.structures.heading import regularize_headless

from . import onnx_graph
from .check import TIE, box_distances, generated_images, mismatch
from .formats import METADATA_KEY, open_onnx
from .network import HORIZONTAL
from .nms_graph import nms_graph

_CROWD = 400


def add_nms(path: Path, metadata: Mapping[str, Any], shape: Sequence[int]) -> None:
    """Make a file give final detections, or raise :class:`UserError`.

    Args:
        path: An ONNX file that gives every cell's box and scores. It is rewritten.
        metadata: What it is to hold.
        shape: ``[C, H, W]`` of the images to check it on.
    """
    nms = nms_model(metadata)
    run_nms = open_onnx(nms.SerializeToString())
    # A trained model finds nothing in generated images, so NMS gets generated boxes of its own.
    images = generated_images(2, shape)
    sizes = level_sizes(metadata, *shape[1:])
    cells = _crowds(metadata, sum(sizes))
    outputs = run_nms(images, *cells)
    for image in range(len(images)):
        expected = detections(metadata, cells[0][image], cells[1][image], sizes)
        if not _same([x[image] for x in outputs], expected):
            raise mismatch("its NMS keeps other boxes than the model's")

    cells = open_onnx(path)(images)
    model = onnx.load_from_string(path.read_bytes())
    graph = model.graph
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [f"cell_{name}" if name in ("boxes", "scores") else name for name in names]
    graph.node.extend(nms.graph.node)
    del graph.output[:]
    graph.output.extend(nms.graph.output)
    onnx_graph.save(model, {METADATA_KEY: json.dumps(metadata)}, path)
    # Only the best score, since rounding may change what NMS does with the others.
    joined, apart = open_onnx(path)(images)[1], run_nms(images, *cells)[1]
    if not torch.allclose(joined[:, 0], apart[:, 0], rtol=TIE):
        raise mismatch("its network gives other results with NMS than without")


def nms_model(metadata: Mapping[str, Any]) -> onnx.ModelProto:
    """Give the graph of a file's NMS as a model of its own."""
    opsets = [onnx.helper.make_opsetid("", metadata["opset"])]
    return onnx.helper.make_model_gen_version(nms_graph(metadata), opset_imports=opsets)


def detections(
    metadata: Mapping[str, Any], boxes: Tensor, scores: Tensor, sizes: Sequence[int]
) -> list[Tensor]:
    """Give the boxes, scores and labels that the torch model keeps of one image's cells."""
    postprocess = Postprocess(**metadata["test_cfg"])
    rows, labels = postprocess.candidates(scores, sizes)
    found = postprocess.detections(boxes[rows], scores[rows, labels], labels)
    if metadata["angle_version"] != HORIZONTAL:
        headed = torch.isin(found.labels, torch.tensor(metadata.get("heading_labels", [])))
        found.bboxes = regularize_headless(found.bboxes, "le90", headed)
    return [found.bboxes, found.scores, found.labels]


def _crowds(metadata: Mapping[str, Any], cells: int) -> Sequence[Tensor]:
    """Draw the cells of two images: overlapping boxes without ties, and nothing."""
    generator, settings = torch.Generator().manual_seed(0), metadata["test_cfg"]
    count, classes = min(cells, _CROWD), len(metadata["classes"])
    crowd = torch.rand(count, 5, generator=generator) * torch.tensor([150, 150, 40, 40, 6])
    crowd[:, 2:4] += 10
    crowd[:, 4] *= metadata["angle_version"] != HORIZONTAL
    ious = ops.box_iou_rotated(crowd, crowd).tril(-1)
    clear = ~((ious > 0) & ((ious - settings["iou_threshold"]).abs() < 1e-4)).any(dim=1)
    rows = torch.randperm(cells, generator=generator)[:count]
    labels = torch.randint(min(classes, 3), (count,), generator=generator)  # Few, so they compete.
    boxes, scores = torch.zeros(2, cells, 5), torch.zeros(2, cells, classes)
    boxes[0, rows] = crowd
    scores[0, rows, labels] = torch.linspace(1, 0.001, count) * clear
    return boxes, scores


def _same(outputs: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    (boxes, scores, labels), found = outputs, outputs[2] >= 0
    return (
        torch.equal(scores[found], expected[1])
        and torch.equal(labels[found], expected[2])
        and bool((box_distances(boxes[found], expected[0]) < TIE).all())
    )
