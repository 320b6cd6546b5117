"""One turned box, as each labelling tool or data set saves it."""

import json
import math

import numpy as np

from tests.datasets.label_files import SIZE, coco, tags, voc

X, Y, LENGTH, WIDTH, DEGREES = 90, 50, 60, 20, 200
ANGLE = math.radians(DEGREES)
_TURN = np.array([[math.cos(ANGLE), math.sin(ANGLE)], [-math.sin(ANGLE), math.cos(ANGLE)]])
# The unrotated box's top left, top right, bottom right and bottom left.
CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * (LENGTH / 2, WIDTH / 2) @ _TURN + (X, Y)


def joined(values, separator=" "):
    return separator.join(map(str, np.ravel(values).tolist()))


def labelme(*shapes, **more):
    shapes = [{"label": "ship", "group_id": None, "flags": {}, **shape} for shape in shapes]
    about = {"imagePath": "a.png", "imageData": None, "imageWidth": SIZE[0], "imageHeight": SIZE[1]}
    return json.dumps({"version": "5.4.1", "shapes": shapes, **about, **more}, indent=2)


def cvat(body, meta="<labels><label><name>ship</name></label></labels>"):
    head = f"<version>1.1</version>\n<meta><task>{meta}</task></meta>"
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n{head}\n{body}\n</annotations>'


def cvat_image(shapes, name="a.png", more=""):
    return f'<image name="{name}" width="{SIZE[0]}" height="{SIZE[1]}" {more}>\n{shapes}\n</image>'


CVAT_BOX = f'xtl="60" ytl="40" xbr="120" ybr="60" rotation="{DEGREES}"'
PERCENT = 100 / np.array(SIZE)
STUDIO_BOX = {
    **dict(zip(("x", "y"), (CORNERS[0] * PERCENT).tolist(), strict=True)),
    **{"width": LENGTH * PERCENT[0], "height": WIDTH * PERCENT[1], "rotation": DEGREES},
}
STUDIO_SIZE = {"original_width": SIZE[0], "original_height": SIZE[1]}


def studio_task(*values, image="/data/upload/1/a.png", **more):
    results = [{"value": value, "type": list(value)[-1], **STUDIO_SIZE} for value in values]
    annotation = {"result": results, **more}
    return {"id": 1, "annotations": [annotation], "predictions": [], "data": {"image": image}}


def fair1m(points, unit="pixel"):
    ring = "".join(tags(point=joined(point, ",")) for point in points)
    one = tags(coordinate=unit, possibleresult=tags(name="ship"), points=ring)
    return tags(annotation=tags(objects=tags(object=one)))


def soda(*annotations):
    categories = [{"id": 0, "name": "ship"}, {"id": 9, "name": "ignore"}]
    image = {"file_name": "a.png", "width": SIZE[0], "height": SIZE[1], "id": 1}
    return json.dumps({"images": image, "annotations": annotations, "categories": categories})


def with_corners(corners):
    """The files of the formats that list corners, by the format's name and perhaps a remark."""
    ring, flat = [*corners, corners[0]], corners.ravel().tolist()
    names = [
        f"{a}_{c}" for c in ("left_top", "right_top", "right_bottom", "left_bottom") for a in "xy"
    ]
    upright = joined([corners.min(axis=0), np.ptp(corners, axis=0)], "\t")
    points = ";".join(joined(point, ",") for point in corners)
    region = {"points": (corners * PERCENT).tolist(), "polygonlabels": ["ship"]}
    shape = {"points": corners.tolist(), "shape_type": "polygon"}
    return {
        "dota": {"a.txt": f"{joined(corners)} ship 0\n"},
        "yolo": {"a.txt": f"0 {joined(corners / SIZE)}\n", "classes.txt": "ship"},
        "yolo ring": {"a.txt": f"0 {joined(np.divide(ring, SIZE))}\n", "classes.txt": "ship"},
        "dior": {
            "a.xml": voc([("ship", tags(robndbox=tags(**dict(zip(names, flat, strict=True)))))])
        },
        "coco": {"coco.json": coco([{"segmentation": [flat]}])},
        "labelme": {"a.json": labelme(shape)},
        "x-anylabeling": {
            "a.json": labelme(shape | {"shape_type": "rotation", "direction": ANGLE})
        },
        "cvat": {"a_task.xml": cvat(cvat_image(f'<polygon label="ship" points="{points}"/>'))},
        "label-studio": {"export.json": json.dumps([studio_task(region)], indent=1)},
        "fair1m": {"a.xml": fair1m(ring)},
        "soda": {"a.json": soda({"poly": flat, "category_id": 0})},
        "ucas-aod": {"a.txt": joined(corners, "\t") + f"\t20\t{upright}\t\n"},
        "icdar": {"gt_a.txt": f"{joined(corners, ',')},1,000 m\n"},
    }


_CENTRE = {"cx": X, "cy": Y, "angle": ANGLE}
_SHIP = tags(mbox_cx=X, mbox_cy=Y, mbox_w=LENGTH, mbox_h=WIDTH, mbox_ang=ANGLE)
_LABELLED = STUDIO_BOX | {"rectanglelabels": ["ship"]}
_MINIMAL = {"image": "/data/upload/1/a.png", "id": 1, "label": [_LABELLED | STUDIO_SIZE]}
WITH_ANGLE = {
    "rolabelimg": {"a.xml": voc([("ship", tags(robndbox=tags(w=LENGTH, h=WIDTH, **_CENTRE)))])},
    "rsdd": {
        "a.xml": voc([("ship", tags(robndbox=tags(h=LENGTH, w=WIDTH, **_CENTRE)))]).replace(
            "<size>", tags(polarization="HH", resolution=3) + "<size>"
        )
    },
    "hrsc": {"a.xml": tags(HRSC_Image=tags(HRSC_Object=_SHIP))},
    "coco detectron2": {
        "coco.json": coco([{"bbox": [X, Y, LENGTH, WIDTH, -DEGREES], "bbox_mode": 4}])
    },
    "cvat box": {"annotations.xml": cvat(cvat_image(f'<box label="ship" {CVAT_BOX}/>'))},
    "label-studio box": {"export.json": json.dumps([studio_task(_LABELLED)], indent=1)},
    "label-studio minimal": {"export.json": json.dumps([_MINIMAL | {"annotation_id": 1}])},
}
