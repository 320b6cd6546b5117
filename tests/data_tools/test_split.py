import importlib.util
import os
import re
import runpy
from pathlib import Path

import cv2
import numpy as np
import pytest
import rasterio
from rasterio.enums import ColorInterp

from mmext.apis import split
from mmext.cli.main import main
from mmext.datasets import Split, find_splits, read_image, read_split
from mmext.datasets.formats.label_format import ImageObjects
from mmext.datasets.formats.writing import LabelWriter
from mmext.utils import UserError
from tests.datasets import label_files
from tests.datasets.label_files import CLASSES, OBJECTS, SUFFIXES, label_text, write
from tests.datasets.places import write_raster

SMALL = {"tile_size": 128, "overlap": 32}
BOX = "10 10 30 10 30 20 10 20"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def warnings(monkeypatch):
    told = []
    monkeypatch.setattr("mmext.data_tools.split.splitter.warn", told.append)
    return told


def files_in(folder):
    return sorted(str(p.relative_to(folder)) for p in Path(folder).rglob("*") if p.is_file())


def rows(path):
    fields = [line.split() for line in Path(path).read_text().splitlines()]
    return np.array([row[:8] for row in fields], float), [row[8:] for row in fields]


@pytest.mark.skipif(not importlib.util.find_spec("mmrotate"), reason="MMRotate is not installed")
@pytest.mark.parametrize(
    ("rates", "padding"), [((1.0,), (104, 116, 124)), ((0.5, 1.0, 1.5), (1, 2, 3)), ((0.8,), None)]
)
def test_tiles_and_labels_equal_those_of_mmrotates_script(rates, padding):
    package = Path(importlib.util.find_spec("mmrotate").origin).parent
    script = runpy.run_path(str(package / ".mim/tools/data/dota/split/img_split.py"))
    rng = np.random.default_rng(0)
    for name, size in enumerate([(300, 260), (224, 128), (129, 90), (40, 400), (50, 30)]):
        boxes = rng.uniform((0, 0, 0, 8, 4, -2), (0, *size, 90, 30, 2), (30, 6))
        # Whole numbers, as DOTA has, of shapes that are no rectangles, in either winding.
        lines = [
            f"{' '.join(map(str, (label_files.corners(box).round().astype(int)[::way]).ravel()))} "
            f"{rng.choice(CLASSES)} {rng.integers(2)}\n"
            for box, way in zip(boxes, rng.choice([1, -1], 30), strict=True)
        ]
        pixels = cv2.imencode(".png", rng.integers(256, size=(*size[::-1], 3), dtype=np.uint8))[1]
        files = {f"images/P{name}.png": pixels.tobytes(), f"labelTxt/P{name}.txt": "".join(lines)}
        write(Path("in"), files)

    result = split("in", "ours", rates=rates, padding=padding, **SMALL)
    folders = ("theirs/images", "theirs/labelTxt")
    for folder in folders:
        os.makedirs(folder)
    for info in script["load_dota"]("in/images", "in/labelTxt", nproc=1):
        sizes, gaps = ([int(length / rate) for rate in rates] for length in SMALL.values())
        windows = script["get_sliding_window"](info, sizes, gaps, 0.6)
        objects = script["get_window_obj"](info, windows, 0.7)
        script["crop_and_save_img"](
            info, windows, objects, "in/images", padding is None, padding, *folders, ".png"
        )

    assert files_in("ours") == ["classes.txt", *files_in("theirs")]
    assert (result.images, result.tiles, result.objects) == (5, len(files_in(folders[0])), 150)
    levels = set()
    for name in files_in("theirs"):
        if name.endswith(".png"):
            np.testing.assert_array_equal(cv2.imread(f"ours/{name}"), cv2.imread(f"theirs/{name}"))
        else:
            (corners, words), expected = rows(f"ours/{name}"), rows(f"theirs/{name}")
            assert (corners.tolist(), words) == (expected[0].tolist(), expected[1]), name
            levels |= {level for _, level in words}
    assert levels == {"0", "1", "2"}


@pytest.mark.parametrize("format", SUFFIXES)
def test_every_format_gives_the_same_tiles(format):
    write(Path("in"), {"a.png": None, f"a{SUFFIXES[format]}": label_text(format)})
    result = split("in", "out", classes=CLASSES, **SMALL)
    assert (result.tiles, result.objects, result.left_out) == (2, 2, 0)
    tiles = read_split(find_splits("out")["train"])
    assert (tiles.format, tiles.classes, tiles.problems) == ("dota", CLASSES, [])
    for tile, one, left in zip(tiles.images, OBJECTS, (0, 72), strict=True):
        assert tile.path.name == f"a__128__{left}___0.png"
        assert (tile.labels.class_ids.tolist(), tile.labels.difficulty.tolist()) == ([one[0]], [0])
        gaps = tile.labels.corners[0, :, None] + (left, 0) - label_files.corners(one)
        assert np.abs(gaps).max(axis=2).min(axis=0).max() < 0.011


@pytest.mark.parametrize("classes", [("0", "1"), ("oil tank", "boeing 737"), ("船", "car 1")])
def test_any_class_name_reads_back(classes):
    write(Path("in"), {"a.png": None, "a.txt": label_text("yolo")})
    split("in", "out", classes=classes)
    tiles = read_split(find_splits("out")["train"])
    assert (tiles.classes, tiles.images[0].labels.class_ids.tolist()) == (classes, [1, 0])


def test_folders_go_together_by_class_name():
    line = label_text("yolo", OBJECTS[1:])
    write(Path("x"), {"a.png": None, "a.txt": line, "classes.txt": "Ship\ncar"})
    write(Path("y"), {"a.png": None, "a.txt": line, "classes.txt": "van\nship"})
    write(Path("z"), {"b.png": None, "b.txt": f"{BOX} SHIP 1"})
    result = split(["x", "y", "z", "y/../x"], "out")
    assert (result.images, result.classes) == (3, ("Ship", "car", "van"))
    found = {name: rows(f"out/labelTxt/{name}")[1] for name in files_in("out/labelTxt")}
    assert found == {
        "b__1024__0___0.txt": [["Ship", "1"]],
        "x_a__1024__0___0.txt": [["Ship", "0"]],
        "y_a__1024__0___0.txt": [["van", "0"]],
    }


def test_splits_stay_apart_and_one_without_labels_gets_none():
    for folder in ("set/train", "more/val"):
        write(Path(folder), {"images/a.png": None, "labelTxt/a.txt": f"{BOX} ship 0"})
    write(Path("set/test"), {"images/a.png": None})
    assert main(["split", "set", "more/val", "--out", "out", "--image-format", "jpg"]) == 0
    image, labels = "images/a__1024__0___0.jpg", "labelTxt/a__1024__0___0.txt"
    labelled = [f"{key}/{file}" for key in ("train", "val") for file in (image, labels)]
    assert files_in("out") == ["classes.txt", f"test/{image}", *labelled]
    with pytest.raises(UserError, match="has labels and set/test/images has none"):
        split(["set/train", "set/test"], "mixed")


def test_a_file_or_images_without_their_labels_are_named():
    write(Path("in"), {"images/a.png": None, "labelTxt/a.txt": f"{BOX} ship 0"})
    with pytest.raises(UserError, match=r"a\.png is not a folder"):
        split("in/images/a.png", "out")
    assert "with no labelled object" in str(split("in/images", "out"))


def test_a_split_may_be_given_in_place_of_a_folder():
    write(Path("in"), {"a.png": None, "b.png": None, "list.txt": "b.png"})
    split(Split(Path("in"), image_list=Path("in/list.txt")), "out")
    assert files_in("out") == ["images/b__1024__0___0.png"]


def test_what_the_tiles_lose_is_told(warnings):
    crowd = {"segmentation": {"counts": [0, 20000], "size": [100, 200]}, "iscrowd": 1}
    boxes = [{"bbox": [0, 0, 200, 20]}, {"bbox": [5, 5, 9, 9]}, {"bbox": [5, 5, 40, 40], **crowd}]
    text = label_files.coco(boxes).replace('"width": 200', '"width": 400')
    write(Path("in"), {"a.png": None, "a.json": text})
    result = split("in", "out", **SMALL)
    assert "with 1 of their 3 object(s)" in str(result)
    assert [len(rows(f"out/labelTxt/{name}")[1]) for name in files_in("out/labelTxt")] == [1, 0]
    starts = ("1 object(s) are left out", "1 crowd region(s)", "1 image(s) have another size")
    for message, start in zip(warnings, starts, strict=True):
        assert message.startswith(start)
        assert "a.png" in message


def test_the_value_range_and_the_padding():
    write(
        Path("in"), {"a.png": cv2.imencode(".png", np.full((40, 50), 600, np.uint16))[1].tobytes()}
    )
    flags = ["split", "in", "--tile-size", "64", "--overlap", "0", "--value-range", "0", "1000"]
    assert main([*flags, "--out", "padded", "--padding", "1", "2", "3"]) == 0
    tile = cv2.imread("padded/images/a__64__0___0.png")
    assert (tile[39, 49].tolist(), tile[63, 63].tolist()) == ([153] * 3, [1, 2, 3])
    assert main([*flags, "--out", "bare", "--no-padding"]) == 0
    assert cv2.imread("bare/images/a__64__0___0.png").shape == (40, 50, 3)


def test_it_goes_on_past_an_unreadable_image(capsys):
    write(Path("in"), {"a.png": "not an image", "b.png": None})
    assert main(["split", "in", "--out", "out"]) == 1
    assert "skipped: in/a.png" in capsys.readouterr().err
    assert files_in("out") == ["images/b__1024__0___0.png"]
    os.remove("in/b.png")
    with pytest.raises(UserError, match="No image could be read"):
        split("in", "none")


def test_a_run_that_fails_leaves_no_tiles_and_can_be_repeated(monkeypatch):
    write(Path("in"), {"a.png": None, "a.txt": f"{BOX} ship", "b.png": None, "b.txt": "1 2 ship"})
    with pytest.raises(UserError, match=r"b\.txt, line 1"):
        split("in", "out")
    assert not Path("out").exists()
    Path("in/b.txt").write_text("")

    def interrupt(*_):
        assert any(name.endswith(".png") for name in files_in("out"))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("mmext.data_tools.split.splitter.write_dota_labels", interrupt)
        assert main(["split", "in", "--out", "out"]) == 130
    assert os.listdir("out") == []
    os.mkdir("out/.partial-of-a-killed-run")
    assert split("in", "out").tiles == 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--overlap 1024", "--overlap must be a whole number from 0 to 1023"),
        ("--tile-size 31 --overlap 0", "--tile-size must be"),
        ("--rates 0", "--rates must be a number from 0.0625 to 32"),
        ("--rates 1 1", "as another rate does"),
        ("--overlap 1023 --rates 3", "that overlap entirely"),
        ("--iof-thr 0", "--iof-thr must be"),
        ("--image-rate-thr nan", "--image-rate-thr must be"),
        ("--padding 0 0 256", "--padding must be"),
        ("--image-format gif", "--image-format must be"),
        ("--format voc", "Unknown label format"),
        ("--value-range 5", "--value-range must be"),
        ("--bands 0", "each of bands must be"),
        ("--bands 4 1 2 --image-format jpg", "cannot hold a band after the third"),
        ("--percentiles 98 2", "percentiles must be"),
        ("--out in", "in already holds a.png"),
        ("--out in/a.png", "Cannot make the output folder"),
    ],
)
def test_bad_settings(capsys, flags, words):
    write(Path("in"), {"a.png": None})
    assert main(["split", "in", "--out", "out", *flags.split()]) == 1
    assert words in capsys.readouterr().err
    assert os.listdir() == ["in"]


def test_tiles_read_back_whatever_their_classes_are_called(tmp_path, monkeypatch):
    names = ("0 deg", "# 5", "car", "car_2")
    lines = "".join(f"{index} 40 20 70 20 70 30 40 30\n" for index in range(4))
    files = {"images/a.png": None, "labels/a.txt": lines, "data.yaml": f"names: {list(names)}"}
    write(tmp_path / "data", files | {"new/b.png": None, "new/b.txt": lines})
    warned = []
    monkeypatch.setattr("mmext.datasets.problems.warn", warned.append)
    split(tmp_path / "data", tmp_path / "out", tile_size=64, overlap=0, progress=False)
    assert ["new (1 file" in message for message in warned] == [True]
    found = read_split(find_splits(tmp_path / "out")["train"])
    assert (found.classes, found.problems) == (("0-deg", "#-5", "car", "car_2"), [])
    labels = found.images[0].labels
    assert (labels.class_ids.tolist(), labels.difficulty.tolist()) == ([0, 1, 2, 3], [2] * 4)


def test_the_help_states_the_functions_defaults(capsys):
    with pytest.raises(SystemExit):
        main(["split", "--help"])
    stated = re.findall(r"\(default: ([^)]*)\)", " ".join(capsys.readouterr().out.split()))
    names = ["tile_size", "overlap", "iof_thr", "image_rate_thr", "image_format", "rates"]
    defaults = [np.atleast_1d(split.__kwdefaults__[name]) for name in [*names, "padding"]]
    assert stated[:7] == [" ".join(str(x).removesuffix(".0") for x in one) for one in defaults]


@pytest.mark.parametrize(
    ("roles", "flags", "suffix", "count"),
    [
        ("red green blue", "--image-format tif", ".tif", 3),
        ("red green blue alpha", "", ".png", 3),
        ("blue green red undefined undefined", "", ".png", 3),
        ("gray undefined", "", ".png", 3),
        ("red green blue alpha", "--bands 1 2 3 4", ".tif", 4),
        ("blue green red undefined undefined", "--bands 5 1 2", ".tif", 5),
        ("gray undefined", "--bands 1 2 1", ".tif", 2),
        ("red green blue undefined undefined", "--bands 4 1 2", ".tif", 4),
        ("red green blue undefined", "--bands 1 2 3", ".png", 3),
        ("red green blue undefined", "--image-format bmp", ".bmp", 3),
    ],
)
def test_tiles_keep_the_bands_and_the_place(roles, flags, suffix, count):
    roles = [ColorInterp[role] for role in roles.split()]
    pixels = np.random.default_rng(0).integers(256, size=(160, 200, len(roles)), dtype=np.uint8)
    write_raster("in/a.tif", pixels, "sheared")
    with rasterio.open("in/a.tif", "r+") as file:
        file.colorinterp = roles
        corner, crs = file.xy(32 + 5, 72 + 9), file.crs
    command = f"split in --out out --tile-size 128 --overlap 32 {flags}"
    assert main(command.split()) == 0
    path = f"out/images/a__128__72___32{suffix}"
    np.testing.assert_array_equal(read_image(path), read_image("in/a.tif")[32:, 72:])
    if suffix == ".tif":
        with rasterio.open(path) as tile:
            np.testing.assert_array_equal(tile.read().transpose(1, 2, 0), pixels[32:, 72:, :count])
            assert (tile.xy(5, 9), tile.crs) == (pytest.approx(corner, abs=1e-6), crs)
            assert ColorInterp.alpha not in tile.colorinterp


def test_a_true_alpha_band_is_no_data_and_geojson_is_cut_too():
    pixels = np.full((100, 300, 4), 255, np.uint8)
    pixels[:, 150:] = 0
    write_raster("in/a.tif", pixels)
    box = np.array([[[110.0, 10], [140, 10], [140, 20], [110, 20]]])
    objects = ImageObjects(Path("in/a.tif"), "a", (300, 100), box, [0], [0])
    LabelWriter("geojson", Path("in"), ["ship"]).add(objects)
    split("in", "out", **SMALL)
    assert files_in("out/images") == ["a__128__0___0.png", "a__128__96___0.png"]
    corners, words = rows("out/labelTxt/a__128__96___0.txt")
    assert (corners.tolist(), words) == ([[14, 10, 44, 10, 44, 20, 14, 20]], [["ship", "0"]])
