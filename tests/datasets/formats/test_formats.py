import re

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_masks

from mmext.datasets import Split, find_splits, read_dota_labels, read_split
from mmext.datasets.discovery import class_mapping, data_yaml
from mmext.datasets.formats import json_values, xml_elements
from mmext.datasets.io import text as text_module
from mmext.structures import corners_to_boxes
from mmext.utils import UserError
from tests.datasets.label_files import (
    CLASSES,
    OBJECTS,
    SIZE,
    SUFFIXES,
    coco,
    corners,
    label_text,
    tags,
    voc,
    write,
)
from tests.support.real_data import DATA

BOX = "10 20 50 20 50 30 10 30"
TURNED = tags(robndbox=tags(cx=30, cy=25, w=40, h=10, angle=0))
XML = ("rolabelimg", "dior", "hrsc")


@pytest.fixture
def read(tmp_path):
    def read(kind, content=None, beside=(), **options):
        name = "a" + SUFFIXES[kind]
        content = label_text(kind) if content is None else content
        write(tmp_path, {"a.png": None, name: content, **dict(beside)})
        return read_split(
            Split(tmp_path, tmp_path / name if kind == "coco" else tmp_path), **options
        )

    return read


def boxes(found):
    assert not found.errors
    return corners_to_boxes(torch.from_numpy(found.images[0].labels.corners)).numpy()


def assert_the_objects(found):
    assert found.problems == []
    np.testing.assert_allclose(boxes(found), [one[1:] for one in OBJECTS], atol=1e-3)
    assert found.images[0].labels.class_ids.tolist() == [1, 0]


def only_error(found):
    (error,) = found.errors
    return error.message


@pytest.mark.parametrize("kind", SUFFIXES)
def test_the_same_objects_give_the_same_boxes_in_each_format(read, kind):
    listed = {"classes.txt": "\n".join(CLASSES)} if kind.startswith(("yolo", "hrsc")) else {}
    found = read(kind, beside=listed)
    assert (found.format, found.classes) == (kind.removesuffix("-pixels"), CLASSES)
    assert found.images[0].stated_size == (None if SUFFIXES[kind] == ".txt" else SIZE)
    assert_the_objects(found)
    assert_the_objects(read(kind, format=kind, classes=CLASSES))
    empty = read(kind, label_text(kind, []), classes=CLASSES)
    assert (empty.problems, empty.images[0].labels.corners.shape) == ([], (0, 4, 2))


SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "tabs and spaces": lambda text: text.replace(" ", " \t "),
    "letter case": lambda text: text.replace("warcraft", "WarCraft"),
    "no difficulty": lambda text: re.sub(r" 0\n|<difficult>.*", "\n", text),
}


@pytest.mark.parametrize("kind", SUFFIXES)
def test_files_as_people_save_them(read, kind):
    for save in SAVED_AS.values():
        assert_the_objects(read(kind, save(label_text(kind)), classes=CLASSES))


@pytest.mark.parametrize("kind", SUFFIXES)
def test_the_unicode_encodings(read, kind):
    for encoding in "utf-8-sig", "utf-16", "utf-32":
        assert_the_objects(read(kind, label_text(kind).encode(encoding), classes=CLASSES))
    # Without a byte-order mark, XML needs its declaration.
    text = '<?xml version="1.0"?>' * (kind in XML) + label_text(kind)
    for encoding in "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be":
        assert_the_objects(read(kind, text.encode(encoding), classes=CLASSES))


@pytest.mark.parametrize(
    ("name", "code_page"),
    [("船", "gbk"), ("café", "cp1252"), ("Грузовик", "cp1251"), ("トラック", "shift_jis")],
)
def test_a_short_class_list_is_read_or_refused_and_never_garbled(read, name, code_page):
    for text in name, name + "\n", name + "\r\n":
        for encoding in "utf-8", "utf-8-sig", "utf-16", "utf-32":
            assert read("dota", "", {"classes.txt": text.encode(encoding)}).classes == (name,)
        found = read("dota", "", {"classes.txt": text.encode(code_page)})
        assert "line 1: not valid UTF-8 text" in only_error(found)


@pytest.mark.parametrize("kind", ["dota", "yolo"])
def test_header_lines(read, kind):
    for header in "imagesource:GoogleEarth\ngsd:0.1\n", "class x1 y1 x2 y2 x3 y3 x4 y4\n":
        assert_the_objects(read(kind, header + label_text(kind), classes=CLASSES))
    titled = read(kind, "Harbour survey 2024\n" + label_text(kind), classes=CLASSES)
    assert len(boxes(titled)) == 2
    assert "line 1: 'Harbour survey 2024' is not an object" in titled.warnings[0].message
    assert "line 1" in only_error(read(kind, "Harbour survey\n", classes=CLASSES))


@pytest.mark.parametrize("encoding", ["utf-8", "gbk"])
def test_xml_in_its_declared_encoding(read, encoding):
    text = f'\n<?xml version="1.0" encoding="{encoding}"?>\n' + voc([("货 船", TURNED)])
    found = read("rolabelimg", text.encode(encoding))
    assert (found.classes, found.images[0].labels.lines.tolist()) == (("货 船",), [7])


def test_the_other_boxes_of_voc_files(read):
    upright = tags(bndbox=tags(xmin=10, ymin=20, xmax=50, ymax=30))
    turn = tags(attributes=tags(attribute=tags(name="rotation", value=30)))
    keys = [f"{axis}{n}" for n in "1234" for axis in "xy"]
    polygon = tags(polygon=tags(**dict(zip(keys, corners(OBJECTS[0]).ravel(), strict=True))))
    found = read("rolabelimg", voc(("a", upright + more) for more in ("", turn, polygon)))
    expected = [[30, 25, 40, 10, 0], [30, 25, 40, 10, np.pi / 6], OBJECTS[0][1:]]
    np.testing.assert_allclose(boxes(found), expected, atol=1e-3)


@pytest.mark.parametrize("kind", XML)
def test_difficult_objects_in_xml(read, kind):
    text = label_text(kind).replace("<difficult>0", "<difficult>1", 1)
    assert read(kind, text).images[0].labels.difficulty.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("classes", "ids"),
    [
        (None, [0, 0]),
        (("ship", "warcraft"), [1, 0]),
        (("warcraft", "submarine", "perry"), [2, 1]),
        (("100000027", "100000009"), [1, 0]),
    ],
)
def test_an_hrsc_ship_gets_the_narrowest_class_on_offer(read, classes, ids):
    found = read("hrsc", classes=classes)
    assert (found.classes, found.images[0].labels.class_ids.tolist()) == (classes or ("ship",), ids)


def test_coco_outlines(read):
    a, b, c, d = corners(OBJECTS[0])
    outlines = [
        [np.ravel([d, c, b, a, d]).tolist()],
        np.ravel([a, (a + b) / 2, b, c, (a + c) / 2, d]).tolist(),
        [np.ravel([a, b, (a + c) / 2]).tolist(), np.ravel([c, d, (a + c) / 2]).tolist()],
    ]
    annotations = [{"segmentation": outline, "bbox": [0, 0, 9, 9]} for outline in outlines]
    annotations.append({"bbox": [35, 34, 50, 12], "attributes": {"rotation": np.degrees(0.5)}})
    found = read("coco", coco(annotations))
    assert found.problems == []
    np.testing.assert_allclose(boxes(found), [OBJECTS[0][1:]] * 4, atol=1e-3)
    found = read("coco", coco([{"segmentation": [], "bbox": [10, 20, 40, 10]}]))
    np.testing.assert_allclose(boxes(found), [[30, 25, 40, 10, 0]], atol=1e-9)
    assert "only a bbox and count as upright" in found.warnings[0].message


def test_coco_masks_agree_with_their_pixels(read):
    from shapely import MultiPoint

    rng = np.random.default_rng(0)
    masks = [rng.random((7, 40)) < share for share in (0.02, 0.05, 0.5, 0.97, 1)]
    masks.append(np.arange(280).reshape(40, 7).T // 100 == 1)
    packed = [coco_masks.encode(np.asfortranarray(mask, np.uint8)) for mask in masks]
    outlines = [{"size": one["size"], "counts": one["counts"].decode()} for one in packed]
    outlines.append({"size": [7, 40], "counts": [100, 100, 80]})
    annotations = [{"segmentation": one, "iscrowd": n % 2} for n, one in enumerate(outlines)]
    found = read("coco", coco(annotations))
    assert found.images[0].labels.crowd.tolist() == [False, True] * 3 + [False]
    for box, mask in zip(boxes(found), [*masks, masks[-1]], strict=True):
        points = np.argwhere(mask.T)[:, None] + [[0, 0], [0, 1], [1, 0], [1, 1]]
        least = MultiPoint(points.reshape(-1, 2)).minimum_rotated_rectangle
        assert box[2] * box[3] == pytest.approx(least.area, rel=1e-4)
        np.testing.assert_allclose(box[:2], least.centroid.coords[0], atol=1e-3)


def test_yolo_is_told_from_dota_with_numbers_for_classes(read):
    assert read("dota", f"{BOX} 3\n").format == "dota"
    assert read("dota", f"{BOX} 3 0\n").classes == ("3",)
    assert read("yolo", f"3 {BOX}\n").classes == ("0", "1", "2", "3")
    unclear = "5 5 9 5 9 9 5 9 5\n"
    assert "format='yolo' or format='dota'" in only_error(read("dota", unclear))
    assert read("dota", unclear, format="dota").classes == ("5",)


FRACTIONS = "0 .1 .1 .5 .1 .5 .2 .1 .2\n"
BROKEN = [
    ("yolo", FRACTIONS * 2 + f"0 {BOX}", "line 3: these coordinates look like pixels"),
    ("yolo", f"0 {BOX}\n" * 2 + FRACTIONS, "line 3: these coordinates look like fractions"),
    ("yolo", "0 .5 .5 .1 .1", "line 1: .*upright YOLO box"),
    ("yolo", FRACTIONS + FRACTIONS.strip() + " .9", "line 2: .*is a score"),
    ("yolo", FRACTIONS + "2" + FRACTIONS[1:], "line 2: class index 2 is not among the 2 classes"),
    ("yolo", FRACTIONS + "-1" + FRACTIONS[1:], "line 2: the class index is '-1'"),
    ("yolo", FRACTIONS.replace(".5", "0,5"), "line 1: coordinate 3 is '0,5'"),
    ("rolabelimg", voc([("tug", TURNED)]), "line 5: unknown class 'tug'"),
    ("rolabelimg", voc([("", TURNED)]), "line 5: the object has no <name>"),
    ("rolabelimg", voc([("warcraft", "")]), "line 5: .*no whole <robndbox>"),
    ("rolabelimg", voc([("a", TURNED.replace(">0<", ">45<"))]), "line 5: <angle> is 45.*degrees"),
    ("rolabelimg", voc([("a", TURNED.replace("40", "nan"))]), "line 5: <w> is 'nan'"),
    ("rolabelimg", voc([("a", TURNED.replace("40", "-4"))]), "line 5: the box is -4 wide"),
    ("rolabelimg", voc([("a", TURNED * 2)]), "line 5: <object> has 2 of <robndbox>"),
    ("rolabelimg", voc([("a", TURNED)]).replace("object", "objet"), "line 7: .*not inside"),
    ("rolabelimg", voc([("a & b", TURNED)]), "line 5: broken XML"),
    ("rolabelimg", "<svg/>", "line 1: expected <annotation>, got <svg>"),
    ("dior", label_text("dior", OBJECTS[:1]).replace("y_left_top", "y"), "line 5: .*<y_left_top>"),
    ("hrsc", label_text("hrsc").replace("100000027", "100000018"), "line 11: .*'Container'"),
    ("coco", coco([{"image_id": 3}]), r"annotation 1 \(id 0\): no image has the id '3'"),
    ("coco", coco([{"category_id": 3}]), "annotation 1.*no category has the id '3'"),
    ("coco", coco([{"bbox": [1, 2, 3, 4, 0.5]}]), "annotation 1.*bbox has 5 numbers"),
    ("coco", coco([{"segmentation": [[1, 2, 3, 4, 5, 6, 7]]}]), "annotation 1.*has 7 numbers"),
    ("coco", coco([{"segmentation": [[1, 2, 3, 4, 5, np.nan]]}]), "annotation 1.*is 'nan'"),
    *(
        ("coco", coco([{"segmentation": {"size": [2, 2], "counts": counts}}]), "annot.*add up")
        for counts in ([1, 9], [1, 2], [4], [5, -1], "19", "12", "4", "1S", "1é", None)
    ),
    ("coco", coco([{"segmentation": {"size": [10**6] * 2, "counts": "11"}}]), "annot.*the limit"),
    ("coco", coco([{"bbox": [0.1, 0.1, 0.3, 0.2]}]), "annotation 1: .*fractions of the image"),
    ("coco", coco([], ["a.png", "a.png"]), "image 2: .*used twice"),
    ("coco", coco([]).replace('"width":', '"width"'), "broken JSON .*line 6"),
    ("coco", '{"annotations": [{}],' + coco([])[1:], "broken JSON .*twice"),
    ("coco", "[]", "not a COCO file"),
]


@pytest.mark.parametrize(("kind", "content", "cause"), BROKEN, ids=[one[2] for one in BROKEN])
def test_what_is_broken_is_named_with_its_place(read, kind, content, cause):
    message = only_error(read(kind, content, classes=CLASSES))
    assert re.search(rf"a\{SUFFIXES[kind]}[,:] {cause}", message), message


def test_all_problems_are_collected_and_the_good_objects_kept(read):
    beside = {"b.png": None, "b.txt": b"\xff", "c.png": None, "d.txt": ""}
    lines = f"1 2 3\n{BOX} warcraft\n{BOX} tug\n5 5 9 9 9 9 5 5 warcraft\n"
    found = read("dota", lines, beside, classes=CLASSES)
    assert [one.kind for one in found.errors] == ["no-image", "label", "label", "label"]
    assert [one.kind for one in found.warnings] == ["no-label", "no-area"]
    assert found.images[0].labels.lines.tolist() == [2, 4]
    lone = found.images_without_labels + found.labels_without_images
    assert [path.name for path in lone] == ["c.png", "d.txt"]
    with pytest.raises(UserError, match=r"(?s)a\.txt, line 1.*a\.txt, line 3.*b\.txt, line 1"):
        found.raise_errors()
    with pytest.raises(UserError, match="Unknown label format 'kitti'"):
        read("dota", format="kitti")


@pytest.mark.parametrize(
    "doctype",
    [
        '<!DOCTYPE annotation [<!ENTITY a "warcraft">]>',
        '<!DOCTYPE annotation [<!ENTITY a SYSTEM "name.dtd">]>',
        '<!DOCTYPE annotation SYSTEM "name.dtd">',
    ],
)
def test_xml_entities_are_never_expanded(read, doctype):
    found = read("rolabelimg", doctype + voc([("&a;", TURNED)]), {"name.dtd": "warcraft"})
    assert "never expanded" in only_error(found)
    assert found.classes == ()


def test_xml_entities_that_multiply_are_refused(read):
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    text = f'<!DOCTYPE annotation [<!ENTITY e0 "a">{entities}]>' + voc([("&e9;", TURNED)])
    assert re.search("(?i)entit", only_error(read("rolabelimg", text)))


def test_namespaces_comments_and_letter_case_in_xml(read):
    text = label_text("rolabelimg").replace("<annotation>", '<annotation xmlns="urn:a"><?tool?>')
    text = text.replace("object>", "Object>").replace("warcraft", "war<!-- a -->craft\u200b")
    assert_the_objects(read("rolabelimg", text, classes=CLASSES))


@pytest.mark.parametrize("content", ["", "\r\n", "\ufeff"])
def test_a_blank_xml_file_has_no_objects(read, content):
    found = read("rolabelimg", content, classes=CLASSES)
    assert (found.problems, len(found.images[0].labels)) == ([], 0)


def test_a_coco_object_is_named_by_its_place_among_the_annotations(read):
    outlines = [[10, 20, 50, 20, 50, 30, 10, 30]], [[5, 5, 9, 9, 9, 9, 5, 5]]
    (warning,) = read("coco", coco([{"segmentation": one} for one in outlines])).problems
    assert "are ignored: a.json annotation 2 (in a.png)" in warning.message


def test_escapes_in_xml_are_text(read):
    assert read("rolabelimg", voc([("R&amp;D &#233;", TURNED)])).classes == ("R&D é",)


@pytest.mark.parametrize("depth", [32, 100_000])
def test_the_limit_on_nesting(read, depth):
    lists = "[" * (depth - 1) + "]" * (depth - 1)
    results = [
        read(
            "rolabelimg", tags(annotation="<a>" * (depth - 1) + "</a>" * (depth - 1)), format="dior"
        ),
        read("coco", f'{{"info": {lists},' + coco([])[1:]),
        read("yolo", beside={"data.yaml": f"names: [a, b]\nx: {lists}"}, format="yolo"),
    ]
    for found in results:
        refusals = [re.search("nested too deeply|Excessive depth", str(e)) for e in found.errors]
        assert list(map(bool, refusals)) == [True] * (depth > 32)


def test_the_other_limits(read, monkeypatch):
    assert "after 1,000 errors" in read("dota", "1 2\n" * 5000).errors[-1].message
    assert "limit of 2,000,000 lines" in only_error(read("dota", "\n" * 2_000_001))
    many = "".join(f"{BOX} c{n}x\n" for n in range(4))
    monkeypatch.setattr(class_mapping, "MAX_CLASSES", 3)
    assert "limit of 3 classes" in only_error(read("dota", many))
    monkeypatch.setattr(xml_elements, "MAX_TAGS", 10)
    assert "limit of 10 XML tags" in only_error(read("dior", format="dior"))
    monkeypatch.setattr(text_module, "MAX_LABEL_BYTES", 50)
    monkeypatch.setattr(json_values, "MAX_JSON_BYTES", 50)
    for kind in SUFFIXES:
        assert "larger than the limit" in only_error(read(kind, format=kind))


def test_yaml_aliases_are_limited_and_never_expanded(read):
    def doubling(levels):
        rows = "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(levels))
        return {"data.yaml": f"k0: &k0 [a, b]\n{rows}names: *k0\n"}

    assert read("yolo", beside=doubling(49)).classes == ("a", "b")
    assert "or 100 aliases" in only_error(read("yolo", beside=doubling(50)))


def test_the_limit_on_yaml_values(read, monkeypatch):
    monkeypatch.setattr(data_yaml, "MAX_VALUES", 5)
    assert read("yolo", beside={"data.yaml": "names: [a, b]"}).classes == ("a", "b")
    assert "limit of 5 keys and values" in only_error(
        read("yolo", beside={"data.yaml": "names: [a, b, c]"})
    )


@pytest.mark.parametrize(
    ("kind", "content", "cause"),
    [
        ("dota", f"{BOX} car 0 checked", "line 1: expected a class name and perhaps a difficulty"),
        ("dota", f"{BOX} car 0\n{BOX} car 1 17", "line 2: expected a class name and perhaps"),
        ("dota", f"{BOX} car 0 {BOX} car 0", "line 1: expected a class name and perhaps"),
        ("dota", f"{BOX} car\n{BOX} car\0", r"line 2: the class 'car\\x00' is not plain text"),
        ("dota", BOX.replace(" ", ",") + ",,0", "line 1: the class is empty"),
        ("dota", f"{BOX} {'x' * 201}", "line 1: .*limit of 200 characters"),
        ("dota", f"{BOX} car " * 5000, "line 1: longer than the limit of 100,000"),
        ("dota", f"0,5 {BOX[3:]} car", "line 1: .*'0,5'.*with a decimal point"),
        ("dior", voc([("a\x9bb", TURNED)]), "line 5: .*not plain text"),
        ("coco", coco([], categories=[{"id": 1, "name": "\x1b[32ma"}]), "category 1: .*not plain"),
    ],
    ids=lambda value: value[-25:].encode("unicode_escape").decode(),
)
def test_what_is_no_name_does_not_become_a_class(read, kind, content, cause):
    found = read(kind, content)
    assert re.search(cause, only_error(found)), found.errors
    assert set(found.classes) <= {"car"}


@pytest.fixture
def real():
    if not (DATA / "formats").is_dir():
        pytest.skip("set MMEXT_DATA to a folder that holds formats and hit-uav")
    return DATA / "formats"


def test_real_rolabelimg_files_agree_with_their_dota_copies(real):
    found = read_split(find_splits(real / "rolabelimg")["train"])
    assert (found.format, found.problems) == ("rolabelimg", [])
    copies = [(one, DATA / f"hit-uav/train/labelTxt/{one.path.stem}.txt") for one in found.images]
    copies = [(image, path) for image, path in copies if path.exists()]
    assert len(copies) == 2
    for image, path in copies:
        copy = read_dota_labels(path, found.classes)
        assert image.labels.class_ids.tolist() == copy.class_ids.tolist()
        np.testing.assert_allclose(image.labels.corners, copy.corners, atol=0.051)


def test_real_yolo_files(real, tmp_path):
    found = read_split(find_splits(real / "yolo-obb-pixels")["train"])
    assert (found.problems, found.classes) == ([], ("Car", "Bus", "Truck", "Motorcycle"))
    assert found.images[0].labels.corners[0, 0].tolist() == [2119, 333]
    folder = real / "yolo-obb/valid/labels"
    write(tmp_path, {f"{path.stem}.png": None for path in folder.iterdir()})
    found = read_split(Split(tmp_path, folder))
    assert (found.problems, found.classes) == ([], ("crack", "dent", "hole", "leak"))
    np.testing.assert_allclose(found.images[0].labels.corners[0, 0], [120.9375, 47.1875])


def test_the_real_file_with_both_kinds_of_box(real, read):
    found = read("rolabelimg", (real / "rolabelimg-mixed/demo.xml").read_bytes())
    assert (found.problems, found.classes) == ([], ("dog", "person"))
    expected = [
        [312, 79.5, 142, 55, 0],
        [141.5, 78, 145, 30, 0],
        [157, 170, 166, 56, 3.039229 - np.pi],
        [252.5622, 174.811, 125, 37, 2.434159 - np.pi],
    ]
    np.testing.assert_allclose(boxes(found), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("more", "first_corner", "told"),
    [
        (tags(polygon=tags(x0=1, y0=2, x1=9, y1=4, x2=8, y2=8, x3=0, y3=6)), [1, 2], None),
        (tags(angle=0.5), [0, 2], "<angle> is not read"),
        (tags(rotated_box=tags(cx=4, cy=5, width=8, height=4, rot=1)), [0, 2], "<rotated_box> is"),
        (tags(angle="0.0", pose="Left"), [0, 2], None),
    ],
)
def test_a_turn_beside_an_upright_box_is_read_or_told(tmp_path, more, first_corner, told):
    upright = tags(bndbox=tags(xmin=0, ymin=2, xmax=9, ymax=8))
    write(tmp_path, {"a.png": None, "a.xml": voc([("car", upright + more)])})
    found = read_split(Split(tmp_path, tmp_path))
    assert found.images[0].labels.corners[0, 0].tolist() == first_corner
    assert [told in problem.message for problem in found.problems] == [True] * bool(told)
