"""A user's formats, of both kinds."""

import csv
import sys

import numpy as np
import pytest

from mmext.apis import check_data, convert, split
from mmext.datasets import BadObject, LabelFormat, find_splits, read_split
from mmext.registry import LABEL_FORMATS
from mmext.utils import UserError
from tests.datasets.label_files import write

BOX = "10,20,50,20,50,30,10,30"
MODULE = """
from mmext.datasets import LabelFormat

class Quads(LabelFormat):
    suffixes = (".quad",)

    def recognise(self, sample):
        return True

    def read(self, file):
        for number, line in enumerate(file.path.read_text().splitlines(), start=1):
            with file.at(number):
                name, *corners = line.split(",")
                file.add(corners, name, number)
"""


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(LABEL_FORMATS, "_module_dict", dict(LABEL_FORMATS.module_dict))


def test_a_registered_format_is_found(tmp_path):
    @LABEL_FORMATS.register_module("survey")
    class Survey(LabelFormat):
        suffixes = (".csv",)
        per_image = False

        def recognise(self, sample):
            return sample.start.startswith("photo,")

        def read(self, file):
            rows = list(csv.reader(file.path.read_text().splitlines()))
            for number, (photo, name, *corners) in enumerate(rows[1:], start=2):
                with file.at(number):
                    if name == "?":
                        raise BadObject("the class is open. Decide")
                    file.image(photo).add(corners, name, number)

    rows = f"photo,kind\na.png,ship,{BOX}\na.png,?,{BOX}\na.png,ship,nan,{BOX[3:]}"
    write(tmp_path, {"images/a.png": None, "survey.csv": rows, "other.csv": "1,2"})
    found = read_split(find_splits(tmp_path)["train"])
    assert (found.format, found.classes) == ("survey", ("ship",))
    assert np.ravel(found.images[0].labels.corners).tolist() == list(map(int, BOX.split(",")))
    first, second = map(str, found.problems)
    assert first.endswith("survey.csv, line 3: the class is open. Decide.")
    assert "line 4: a coordinate is 'nan'" in second


@pytest.mark.parametrize("command", ["check-data", "convert", "split"])
def test_a_command_imports_a_format_by_its_path(tmp_path, monkeypatch, command):
    files = {
        f"data/{n}{end}": text
        for n in "abc"
        for end, text in ((".png", None), (".quad", f"tug,{BOX}"))
    }
    write(tmp_path, {"my_formats.py": MODULE, **files})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_formats", raising=False)
    monkeypatch.chdir(tmp_path)
    if command == "split":
        assert split("data", "tiles", format="my_formats.Quads", progress=False).objects == 3
        with pytest.raises(UserError, match=r"Unknown label format 'my_formats\.Other'"):
            split("data", "more", format="my_formats.Other", progress=False)
    elif command == "convert":
        convert("data", "dota", "out", format="my_formats.Quads")
        assert (tmp_path / "out/labelTxt/a.txt").read_text().endswith(" 30.00 tug 0\n")
    else:
        assert check_data("data", format="my_formats.Quads", write_config="model.py").passed
        assert "my_formats.Quads" in (tmp_path / "model.py").read_text()
