"""Seeded damage to each kind of file. ``MMEXT_FUZZ_ROUNDS`` makes the run longer."""

import os
import re

import numpy as np
import pytest

from mmext.datasets import find_splits, read_split
from mmext.utils import UserError
from tests.datasets.formats.tool_files import CORNERS, WITH_ANGLE, with_corners
from tests.datasets.label_files import CLASSES, SUFFIXES, coco, label_text, write

ROUNDS = int(os.environ.get("MMEXT_FUZZ_ROUNDS", 100))
PIECES = [
    *(b"", b"\n", b"\0", b"\xff", b" ", b"9" * 5000),
    *rb""", - " < > & [ ] {} [] null true NaN 1e999 -1 0 0.5 "x" [[1]] *a <object/>""".split(),
    *r""""\ud800" "\u0000" "\U99999999" ² ٣""".encode().split(),
]


def mutate(data, rng):
    """Return ``data`` with a few tokens replaced, and whether it is also cut short."""
    tokens = re.findall(rb'"[^"]*"|[\w.]+|\s+|.', data, re.S)
    words = [n for n, token in enumerate(tokens) if token[-1:].isalnum() or token[:1] == b'"']
    for _ in range(rng.integers(1, 4)):
        at = rng.choice(words) if rng.random() < 0.7 else rng.integers(len(tokens))
        options = PIECES[rng.integers(len(PIECES))], tokens[rng.choice(words)], rng.bytes(1)
        tokens[at] = options[rng.choice(3, p=[0.5, 0.4, 0.1])]
    cut = rng.random() < 0.1
    return b"".join(tokens[: rng.integers(len(tokens))] if cut else tokens), cut


SHAPES = [
    {"segmentation": [[1, 2, 30, 4, 50, 60], [7, 8, 9, 9, 7, 20]], "iscrowd": 0},
    {"segmentation": {"size": [4, 4], "counts": "522001"}},
    {"segmentation": {"size": [4, 4], "counts": [5, 6, 5]}},
    {"bbox": [1, 2, 30, 40], "attributes": {"rotation": 3}},
]
YOLO = {"labels/a.txt": label_text("yolo")}
LISTED = {"classes.txt": "0 submarine\n1 warcraft\n"}
YAML = "train: images\nnc: 2\nnames:\n  0: &a submarine\n  1: 'warcraft'\nx: [*a]\n"
# The first file of each is the one that is damaged.
FOLDERS = {
    **{kind: {f"labels/a{SUFFIXES[kind]}": label_text(kind), **LISTED} for kind in SUFFIXES},
    "dota, classes found": {"labels/a.txt": "gsd:0.1\n" + label_text("dota")},
    "dior, classes found": {"labels/a.xml": label_text("dior")},
    "coco, other shapes": {"coco.json": coco(SHAPES)},
    "data.yaml": {"data.yaml": YAML, **YOLO},
    "classes.txt": LISTED | YOLO,
    "image list": {"train.txt": "# all of them\n./images/a.png\n\n", **LISTED, **YOLO},
}
TOOLS = {
    kind: files
    for kind, files in (with_corners(CORNERS) | WITH_ANGLE).items()
    if kind not in FOLDERS
}
FOLDERS |= TOOLS


@pytest.mark.parametrize("kind", FOLDERS)
def test_damaged_labels_give_every_object_or_a_message(tmp_path, kind):
    def read(**options):
        return read_split(find_splits(tmp_path)["train"], **options)

    write(tmp_path, {"images/a.png": None, **FOLDERS[kind]})
    name, text = next(iter(FOLDERS[kind].items()))
    clean = read()
    assert clean.problems == []
    classes = clean.classes if kind in TOOLS else CLASSES
    rng = np.random.default_rng(0)
    outcomes = set()
    for round in range(ROUNDS // 3 if kind in TOOLS else ROUNDS):
        data, cut = mutate(text.encode(), rng)
        write(tmp_path, {name: data})
        try:
            found = read(classes=classes if round % 2 else None)
            messages = [str(problem) for problem in found.problems]
        except UserError as error:
            found, messages = None, [str(error)]
        outcomes.add(bool(messages))
        assert all(str(tmp_path).encode() in message.encode() for message in messages), data
        for image in found.images if found else []:
            assert np.isfinite(image.labels.corners).all(), data
            assert set(image.labels.class_ids) <= set(range(len(found.classes))), data
        if not (messages or cut or re.search(rb"(?m)^\s*#", data)):
            counts = [[len(image.labels) for image in one.images] for one in (found, clean)]
            # JSON without labels, such as a tool's settings, is not taken for a COCO file.
            assert counts[0] == counts[1] or found.format is None, data
    assert outcomes == {False, True}
