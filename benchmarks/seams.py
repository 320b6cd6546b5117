"""Print how a trained model scores on its test set whole, and cut into small tiles.

Tiles are joined by ``mmext detect``, and for comparison by the DOTA recipe's NMS. The counts are of
detections with a score of 0.3 or more. An extra box is one that is no hit, and lies mostly on an
object that another box has hit: a duplicate or a fragment.
"""

import argparse

import numpy as np
import torch

from mmext.apis import load_config
from mmext.datasets.tiling import tile_grid, tile_name
from mmext.datasets.transforms.loading import instance_boxes
from mmext.engine.config import scope_of
from mmext.evaluation import Detections, GroundTruth, merge_patches, score_detections
from mmext.inference.detector import Detector
from mmext.ops import box_iou_rotated
from mmext.registry import DATASETS
from mmext.utils import format_table


def count(found: Detections, truth: GroundTruth) -> np.ndarray:
    """The objects that are hit, the extra boxes on them, and the other false alarms."""
    sure = found.scores >= 0.3
    boxes, objects = torch.from_numpy(found.boxes[sure]), torch.from_numpy(truth.boxes)
    alike = found.labels[sure, None] == truth.labels
    iou, iof = (box_iou_rotated(boxes, objects, mode).numpy() * alike for mode in ("iou", "iof"))
    hit, spare = np.zeros(len(objects), bool), []
    for index, row in enumerate(iou):
        if row.max(initial=0) >= 0.5 and not hit[row.argmax()]:
            hit[row.argmax()] = True
        else:
            spare.append(index)
    extra = (iof[spare][:, hit] > 0.5).any(axis=1).sum()
    return np.array([hit.sum(), extra, len(spare) - extra])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("checkpoint")
    parser.add_argument("--cuts", nargs="+", default=["384/128", "256/32"], metavar="TILE/OVERLAP")
    parser.add_argument("--every", type=int, default=1, help="take one image in so many")
    args = parser.parse_args()
    cfg = load_config(args.config)
    with scope_of(cfg):
        dataset = DATASETS.build(cfg.test_dataloader.dataset)
    whole = Detector(args.config, args.checkpoint, score_thr=0, whole=True)
    cutters = {
        cut: Detector(args.config, args.checkpoint, score_thr=0, tile_size=side, overlap=overlap)
        for cut in args.cuts
        for side, overlap in [map(int, cut.split("/"))]
    }
    results: dict[str, list[tuple[Detections, GroundTruth]]] = {}
    for index in range(0, len(dataset), args.every):
        item = dataset.get_data_info(index)
        objects = item["instances"]
        truth = GroundTruth(
            instance_boxes(objects).tensor.numpy(),
            np.array([one["bbox_label"] for one in objects], np.int64),
            np.array([one["ignore_flag"] for one in objects], bool),
        )
        image = whole.pipeline.opener.read(item["img_path"])
        found: dict[str, Detections] = {"whole": whole(image)}
        for cut, detector in cutters.items():
            found[f"{cut}, mmext detect"] = detector(image)
            side, overlap = map(int, cut.split("/"))
            tiles = [
                (tile_name("image", w), whole(image[w[1] : w[3], w[0] : w[2]]))
                for w in tile_grid(image.shape[1::-1], (side, side), overlap)
            ]
            found[f"{cut}, NMS at 0.1"] = merge_patches(tiles)[0][1]
        for name, detections in found.items():
            results.setdefault(name, []).append((detections, truth))

    rows = []
    for name, images in results.items():
        scores = score_detections(images, len(whole.classes), eval_mode="area")[0]
        counts = np.sum([count(*pair) for pair in images], axis=0)
        rows.append([name, *(f"{score.ap:.3f}" for score in scores), *map(str, counts)])
    print(f"{len(images)} images, {sum(len(truth.boxes) for _, truth in images)} objects")
    header = ["tile/overlap", *(f"AP50 {name}" for name in whole.classes)]
    print(format_table([*header, "hit", "extra boxes", "other false alarms"], rows, labels=1))


if __name__ == "__main__":
    main()
