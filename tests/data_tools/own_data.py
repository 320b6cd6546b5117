"""Small folders of roLabelImg files, and a model small enough to train on them in a test."""

from xml.sax.saxutils import escape

import cv2
import numpy as np

TINY_MODEL = {
    "model.backbone.init_cfg": None,
    "model.backbone.stem_channels": 16,
    "model.backbone.base_channels": 16,
    "model.backbone.frozen_stages": -1,
    "model.backbone.out_indices": [1, 2],
    "model.neck.in_channels": [32, 64],
    "model.bbox_head.strides": [8, 16],
}
_OBJECT = (
    "<object><type>robndbox</type><name>{}</name><robndbox><cx>{}</cx><cy>{}</cy><w>{}</w>"
    "<h>{}</h><angle>{}</angle></robndbox></object>\n"
)


def write_image(path, objects, size=(128, 96), stated=None):
    """Draw ``(class, cx, cy, w, h, degrees)`` objects, and label them: one a line, from line 2."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.full(size[::-1], 40, np.uint8)
    for _, x, y, w, h, degrees in objects:
        cv2.fillConvexPoly(pixels, cv2.boxPoints(((x, y), (w, h), degrees)).astype(np.int32), 220)
    path.write_bytes(cv2.imencode(path.suffix, pixels)[1])
    head = "<annotation><size><width>{}</width><height>{}</height></size>\n".format(*stated or size)
    body = [_OBJECT.format(escape(name), *box, np.radians(turn)) for name, *box, turn in objects]
    path.with_suffix(".xml").write_text("".join([head, *body, "</annotation>"]), encoding="utf-8")


def write_folder(folder, count, names=("car", "ship"), *, scale=1.0, stated=None):
    """Images of 128x96 with an object of each class, whose labels are ``scale`` times too large."""
    random = np.random.default_rng(0)
    for index in range(count):
        places = random.uniform((20, 20, 36, 16, 0), (108, 76, 44, 24, 180), (len(names), 5))
        places[:, :4] *= scale
        objects = [(name, *box) for name, box in zip(names, places.tolist(), strict=True)]
        write_image(folder / f"{index:02}.png", objects, stated=stated)
    return folder
