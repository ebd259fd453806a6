import os

import pytest

from tfrobust.core.storage.sample_lists import read_sample_list
from tfrobust.core.storage.tables import read_table
from tfrobust.faults import UsageError


def saved(tmp_path, text):
    (tmp_path / "table.csv").write_text(text)
    return str(tmp_path / "table.csv")


def test_a_huge_cell_is_read_whole(tmp_path):
    runs = " ".join(map(str, range(100_000)))
    table = read_table(saved(tmp_path, f"id,pixels\na.jpg,{runs}\n\nb.jpg,\n"), "table")
    assert [(row.line, row.cells) for row in table.rows[1:]] == [
        (2, ["a.jpg", runs]),
        (4, ["b.jpg", ""]),
    ]


def test_what_cannot_be_read_is_named(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in ("pipe", "pipe or device"), ("absent", "No such file"):
        with pytest.raises(UsageError, match=cause):
            read_table(str(tmp_path / name), "table")
    with pytest.raises(UsageError, match="limit of 3 bytes"):
        read_table(saved(tmp_path, "a,b\n"), "table", max_bytes=3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("image 1.png\nimage 2.png", [("image 1.png", None), ("image 2.png", None)]),
        ("image\nmy scans/a b.png", [("my scans/a b.png", None)]),
        ("a.png,blurred\nb.png,dark", [("a.png", None), ("b.png", None)]),
        ("Title\nitem;image\n3,0;a.tif\nitem;image\n;b.tif", [("a.tif", 3), ("b.tif", None)]),
        ("a.tif,m.tif,0,train,0.5", [("a.tif", 0)]),
    ],
)
def test_a_list_of_samples(tmp_path, text, expected):
    assert [each[1:] for each in read_sample_list(saved(tmp_path, text))] == expected
