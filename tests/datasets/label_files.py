"""The same objects, written as each tool writes them."""

import json
import math

import cv2
import numpy as np

SIZE = (200, 100)
CLASSES = ("submarine", "warcraft")
# Class, centre, size, and radians clockwise.
OBJECTS = [(1, 60.0, 40.0, 50.0, 12.0, 0.5), (0, 150.5, 60.25, 40.0, 10.0, -1.1)]
SUFFIXES = {"dota": ".txt", "yolo": ".txt", "yolo-pixels": ".txt"}
SUFFIXES |= {"rolabelimg": ".xml", "hrsc": ".xml", "dior": ".xml", "coco": ".json"}
_DIOR = ("left_top", "right_top", "right_bottom", "left_bottom")


def corners(one):
    _, x, y, width, height, angle = one
    return cv2.boxPoints(((x, y), (width, height), math.degrees(angle))).astype(float).round(4)


def tags(**fields):
    return "".join(f"<{tag}>{value}</{tag}>\n" for tag, value in fields.items())


def voc(boxes):
    """``boxes`` has pairs of a name and the XML of a box."""
    size = tags(size=tags(width=SIZE[0], height=SIZE[1]))
    objects = "".join(tags(object=tags(name=name, difficult=0) + box) for name, box in boxes)
    return tags(annotation="\n" + size + objects)


def coco(annotations, names=("a.png",), categories=None):
    images = [
        {"id": 10 + n, "file_name": name, "width": SIZE[0], "height": SIZE[1]}
        for n, name in enumerate(names)
    ]
    categories = categories or [{"id": 90, "name": CLASSES[1]}, {"id": 7, "name": CLASSES[0]}]
    annotations = [
        {"id": n, "image_id": 10, "category_id": 7, **one} for n, one in enumerate(annotations)
    ]
    return json.dumps(
        {"images": images, "annotations": annotations, "categories": categories}, indent=1
    )


def label_text(format, objects=OBJECTS, name="a.png"):
    def flat(one, scale=(1, 1)):
        return " ".join(map(str, (corners(one) / scale).ravel()))

    if format == "dota":
        return "".join(f"{flat(one)} {CLASSES[one[0]]} 0\n" for one in objects)
    if format.startswith("yolo"):
        scale = SIZE if format == "yolo" else (1, 1)
        return "".join(f"{one[0]} {flat(one, scale)}\n" for one in objects)
    if format == "rolabelimg":
        return voc(
            (CLASSES[n], tags(robndbox=tags(cx=x, cy=y, w=w, h=h, angle=angle % math.pi)))
            for n, x, y, w, h, angle in objects
        )
    if format == "dior":
        keys = [f"{axis}_{corner}" for corner in _DIOR for axis in "xy"]
        boxes = [dict(zip(keys, corners(one).ravel(), strict=True)) for one in objects]
        return voc(
            (CLASSES[one[0]], tags(robndbox=tags(**box)))
            for one, box in zip(objects, boxes, strict=True)
        )
    if format == "hrsc":
        ships = [
            tags(Class_ID=(100000027, 100000009)[n], difficult=0)
            + tags(mbox_cx=x, mbox_cy=y, mbox_w=w, mbox_h=h, mbox_ang=angle)
            for n, x, y, w, h, angle in objects
        ]
        size = tags(Img_SizeWidth=SIZE[0], Img_SizeHeight=SIZE[1])
        return tags(
            HRSC_Image=size + tags(HRSC_Objects="".join(tags(HRSC_Object=s) for s in ships))
        )
    polygons = [
        {"category_id": (7, 90)[one[0]], "segmentation": [corners(one).ravel().tolist()]}
        for one in objects
    ]
    return coco(polygons, [name])


_PNG = cv2.imencode(".png", np.zeros(SIZE[::-1], np.uint8))[1].tobytes()


def write(root, files):
    """Write ``{path: text or bytes}``; None is an image."""
    for name, content in files.items():
        content = _PNG if content is None else content
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
