import pytest

from tfrobust.faults import UsageError
from tfrobust.segmentation.data.labels.class_list import Entry, read_class_list

NAMES = ["sky", "café table", "tv/monitor"]
COLOURS = [0x000000, 0x0A141E, 0xFF8000]
TABLES = {
    "names": ([[name] for name in NAMES], [Entry(name) for name in NAMES]),
    "values": (
        [["Name", "Value"], *([name, str(5 * i)] for i, name in enumerate(NAMES))],
        [Entry(name, 5 * i) for i, name in enumerate(NAMES)],
    ),
    "values first, no header": (
        [[str(i), name] for i, name in enumerate(NAMES)],
        [Entry(name, i) for i, name in enumerate(NAMES)],
    ),
    "channels": (
        [["name", "r", "g", "b"]]
        + [[n, *map(str, c.to_bytes(3, "big"))] for n, c in zip(NAMES, COLOURS, strict=True)],
        [Entry(n, None, c) for n, c in zip(NAMES, COLOURS, strict=True)],
    ),
    "hex": (
        [["id", "Class name", "Colour", "notes"]]
        + [[str(i), NAMES[i], f"#{COLOURS[i]:06x}", "a note"] for i in range(3)],
        [Entry(NAMES[i], i, COLOURS[i]) for i in range(3)],
    ),
}


def joined(rows, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


SAVINGS = {
    "plain": lambda rows: joined(rows).encode(),
    "semicolons": lambda rows: joined(rows, ";").encode(),
    "tabs": lambda rows: joined(rows, "\t").encode(),
    "spaces after commas": lambda rows: joined(rows, ", ").encode(),
    "byte-order mark": lambda rows: joined(rows, end="\r\n").encode("utf-8-sig"),
    "UTF-16": lambda rows: joined(rows, "\t", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": lambda rows: joined(rows).encode("utf-16-le"),
    "Windows-1252": lambda rows: joined(rows).encode("cp1252"),
    "blank rows": lambda rows: joined(rows, end="\n,,\n\n").encode(),
    "empty columns": lambda rows: joined(rows, end=",,\n").encode(),
    "quoted": lambda rows: joined([[f'"{cell}"' for cell in row] for row in rows]).encode(),
    "separator hint": lambda rows: ("sep=;\n" + joined(rows, ";")).encode(),
}


def entries(tmp_path, content):
    (tmp_path / "list").write_bytes(content)
    return list(read_class_list(tmp_path / "list").entries)


@pytest.mark.parametrize("table", TABLES)
def test_every_way_of_saving_gives_the_same_classes(tmp_path, table):
    rows, expected = TABLES[table]
    results = {name: entries(tmp_path, saved(rows)) for name, saved in SAVINGS.items()}
    assert results == dict.fromkeys(SAVINGS, expected)


@pytest.mark.parametrize("title", ["Our classes\n", "Classes,,\n,,\n", "Labels\nExported,2024\n\n"])
@pytest.mark.parametrize("table", ["values", "channels", "hex"])
def test_a_title_above_the_header(tmp_path, table, title):
    rows, expected = TABLES[table]
    assert entries(tmp_path, (title + joined(rows)).encode()) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("class 1\nclass 2", [Entry("class 1"), Entry("class 2")]),
        ("name\nwall, brick\nsky", [Entry("wall, brick"), Entry("sky")]),
        ("0 sky\n3 potted plant", [Entry("sky", 0), Entry("potted plant", 3)]),
        ("0 0 1\tsky\n0 1 0\troad", [Entry("sky", None, 1), Entry("road", None, 256)]),
        ('name,rgb\nsky,"(0, 0, 1)"', [Entry("sky", None, 1)]),
        ("name;rgb\nsky;0,0,1\nroad;0,1,0", [Entry("sky", None, 1), Entry("road", None, 256)]),
        ("sky: 0,0,1\nroad: 0,1,0", [Entry("sky", None, 1), Entry("road", None, 256)]),
        ("3\tsky\t(0, 0, 1)", [Entry("sky", 3, 1)]),
        ("label,name\n3.0,sky", [Entry("sky", 3)]),
        ("name,value\n1,0\n2,5", [Entry("1", 0), Entry("2", 5)]),
        ("name,b,g,r\nsky,1,0,0", [Entry("sky", None, 1)]),
    ],
)
def test_other_spellings(tmp_path, text, expected):
    assert entries(tmp_path, text.encode()) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n\n", "no classes"),
        (b"name,value\ns\0y,0\nroad,1\n", "not a class list"),
        (b'{"classes": []}', "not a class list"),
        (b"name,value\nsky,0\nroad,x\n", "line 3"),
        (b"name,value\nsky,0\nroad,\n", "line 3"),
        (b"name,r,g,b\nsky,0,0,300\n", "line 2"),
    ],
)
def test_a_list_that_cannot_be_read(tmp_path, content, cause):
    with pytest.raises(UsageError, match=cause):
        entries(tmp_path, content)
