import numpy as np
import pytest

from mmext.datasets import read_dota_labels
from mmext.datasets.io import text as text_module
from mmext.utils import UserError

CLASSES = ("car", "small-vehicle", "boeing 737", "Грузовик")
A, B = "10 20 50 20 50 30.5 10 30.5", "-1 2 8 2 8 9 -1 9"
CLEAN = f"{A} car 0\n{B} small-vehicle 1\n"


@pytest.fixture
def read(tmp_path):
    def read(content, classes=CLASSES):
        path = tmp_path / "P1.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_dota_labels(path, classes)

    return read


SAVED_AS = {
    "clean": CLEAN,
    "headers": "imagesource:GoogleEarth\ngsd:0.146\nacquisition dates:2017-08-13\n" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "blank lines and comments": "\n# by me\n" + CLEAN.replace("\n", "\n \t\n"),
    "tabs": CLEAN.replace(" ", "\t"),
    "repeated and no-break spaces": CLEAN.replace(" ", " \xa0 "),
    "commas": CLEAN.replace(" ", ", "),
    "spreadsheet": CLEAN.replace(" ", ";").replace("car", '"car"').replace("\n", ";\n;;;\n"),
    "quoted": CLEAN.replace("10", '"10"'),
    "typeset": CLEAN.replace("-1", "\N{MINUS SIGN}\N{FULLWIDTH DIGIT ONE}"),
    "no difficulty": CLEAN.replace("car 0", "car"),
    "float difficulty": CLEAN.replace("vehicle 1", "vehicle 1.0"),
    "exponent": CLEAN.replace("30.5", "3.05E+01"),
    "letter case": CLEAN.upper(),
    "space in class": CLEAN.replace("small-vehicle", "Small Vehicle"),
    "underscore in class": CLEAN.replace("small-vehicle", "small_vehicle"),
    **{
        name: CLEAN.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
    },
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them_read_like_a_clean_one(read, form):
    labels = read(SAVED_AS[form])
    assert labels.corners.tolist() == [
        [[10, 20], [50, 20], [50, 30.5], [10, 30.5]],
        [[-1, 2], [8, 2], [8, 9], [-1, 9]],
    ]
    assert labels.class_ids.tolist() == [0, 1]
    assert labels.difficulty.tolist() == [0, 1]


def test_names_with_numbers_and_other_scripts(read):
    labels = read(f"{A} Boeing 737\n\n{A} boeing 737 2\n{A} ГРУЗОВИК\n")
    assert labels.class_ids.tolist() == [2, 2, 3]
    assert labels.difficulty.tolist() == [0, 2, 0]
    assert labels.lines.tolist() == [1, 3, 4]
    assert read(f"{A} 1 0\n{A} 0\n", ("0", "1")).class_ids.tolist() == [1, 0]


@pytest.mark.parametrize("content", ["", "\r\n", "gsd:null\n", "".encode("utf-16")])
def test_a_file_without_objects(read, content):
    labels = read(content)
    assert labels.corners.shape == (0, 4, 2)
    assert labels.has_area().shape == (0,)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{A} cars 0", r"unknown class 'cars' \(is it 'car'\?\).*metainfo"),
        (f"{A} car wash", "unknown class 'car wash'"),
        (f"{A.replace('50', 'NaN')} car 0", "coordinate 3 is 'NaN'"),
        (f"{A.replace('50', '1e999')} car 0", "beyond the limit"),
        (f"{A.replace('.', ',')} car 0", "coordinate 6 is '30,5'"),
        ("1,5 2,5 9,5 2,5 9,5 7,5 1,5 7,5 car 0", "coordinate 1 is '1,5'"),
        ("10 20 50 30 car 0", "got 6 field"),
        (f"#VALUE! {A[3:]} car 0", "coordinate 1 is '#VALUE!'"),
        (A, "got 8 field"),
        (f"{A} car 0.93", "the difficulty is '0.93'"),
        (f"{A} car -1", "the difficulty is '-1'"),
        (f"0 {A}", "expected a class name after eight coordinates"),
        (f"{A} car 0 {B} car 0", "unknown class"),
        ("gsd:0.1", "got 1 field"),
        (f"{A} caf\xe9".encode("latin-1"), "not valid UTF-8"),
    ],
)
def test_a_broken_line_is_named_with_its_cause(read, line, cause):
    line = line.encode() if isinstance(line, str) else line
    with pytest.raises(UserError, match=rf"P1\.txt, line 3: .*{cause}"):
        read(CLEAN.encode() + line)


def test_a_header_does_not_hide_an_object(read):
    with pytest.raises(UserError, match="line 1"):
        read(f"gsd:0.1 {A} car 0")


def test_what_is_ambiguous_is_refused(read):
    with pytest.raises(UserError, match="line 1: 'type 1' is either"):
        read(f"{A} type 1", ("type", "type 1"))
    with pytest.raises(UserError, match="cannot be told apart"):
        read("", ("Car", "car"))
    with pytest.raises(UserError, match="needs its comma"):
        read("", "car")
    with pytest.raises(UserError, match="fractions of the image"):
        read("0.1 0.1 0.5 0.1 0.5 0.2 0.1 0.2 car 0")


def test_the_size_limit(read, monkeypatch):
    monkeypatch.setattr(text_module, "MAX_LABEL_BYTES", len(CLEAN))
    assert len(read(CLEAN)) == 2
    with pytest.raises(UserError, match="larger than the limit"):
        read(CLEAN + "\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_damaged_byte_gives_a_message_or_spares_the_other_objects(read, encoding):
    clean, rng = read(CLEAN * 2), np.random.default_rng(0)
    accepted, refused = 0, []
    for _ in range(300):
        data = bytearray((CLEAN * 2).encode(encoding))
        data[rng.integers(len(data))] = rng.integers(128 if rng.random() < 0.8 else 256)
        try:
            labels = read(bytes(data))
        except UserError as error:
            refused.append(str(error))
            continue
        accepted += 1
        assert labels.class_ids.tolist() == clean.class_ids.tolist(), data
        assert np.isfinite(labels.corners).all(), data
        assert (labels.corners != clean.corners).sum() <= 1, data
    assert all("P1.txt" in message for message in refused)
    assert min(accepted, len(refused)) >= 5
