"""Data sets as labelling tools save them, each with the boxes that it must give."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from mmext.apis import check_data
from mmext.datasets import find_splits, read_split
from mmext.datasets.discovery.unread_labels import unread_labels

CASES = Path(__file__).parents[1] / "data/label_cases"
# This case takes a warning that names the cause in place of the boxes.
WARNED = {"exif-same-size": "EXIF"}


@pytest.mark.parametrize("name", sorted(path.name for path in CASES.iterdir()))
def test_each_case_gives_its_boxes(name):
    root = CASES / name / "data"
    expected = json.loads((CASES / name / "expected.json").read_text(encoding="utf-8"))
    splits = find_splits(root)
    assert list(splits) == list(expected["splits"])
    problems = unread_labels(root, splits.values())
    for role, images in expected["splits"].items():
        found = read_split(splits[role])
        assert found.errors == []
        problems += found.problems
        read = {one.path.relative_to(root).as_posix(): one.labels for one in found.images}
        assert read.keys() == images.keys()
        for path, objects in images.items():
            labels = read[path]
            assert [found.classes[n] for n in labels.class_ids] == [one["class"] for one in objects]
            for corners, one in zip(labels.corners, objects, strict=True):
                # The cases leave the order of the corners open.
                gaps = np.abs(corners[:, None] - one["corners"]).max(axis=2)
                gap = max(*gaps.min(axis=0), *gaps.min(axis=1))
                assert gap <= expected["tolerance_px"] or name in WARNED
    assert bool(problems) == (name in WARNED), problems
    assert all(WARNED[name] in problem.message for problem in problems)


def test_the_class_folders_of_ucas_aod_are_one_split(tmp_path):
    for name in "CAR", "PLANE":
        shutil.copytree(CASES / "ucas-aod/data/CAR", tmp_path / name)
    found = read_split(find_splits(tmp_path)["train"])
    assert (found.classes, found.problems) == (("CAR", "PLANE"), [])
    assert [one.labels.class_ids[0] for one in found.images] == [0] * 4 + [1] * 4


def test_large_centred_objects_get_no_warning(tmp_path):
    report = check_data(CASES / "false-warnings/data", sheet=tmp_path / "sheet.png")
    assert (report.splits["train"].images, report.errors, report.warnings) == (22, [], [])
