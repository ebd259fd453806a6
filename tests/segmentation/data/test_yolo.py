import numpy as np
import pytest

from tests.segmentation.data.builders import (
    audit,
    codes,
    names,
    photo,
    read,
    save,
    sources,
    stripes,
)
from tfrobust.faults import UsageError
from tfrobust.segmentation.data import discover

pytestmark = pytest.mark.usefixtures("in_process")

RIGHT = "0.5 0 1 0 1 1 0.5 1"
SETTINGS = (
    'path: "C:\\Users\\me"\ntrain: ../fit/images\nval: /content/check/images\nnames: [weed, crop]'
)


def write(root, labels, split="fit", settings=SETTINGS, pattern="{split}/{kind}"):
    for number, text in enumerate(labels):
        save(root / pattern.format(split=split, kind="images") / f"{number}.png", photo())
        if text is not None:
            save(root / pattern.format(split=split, kind="labels") / f"{number}.txt", text.encode())
    if settings:
        save(root / "data.yaml", settings.encode())


@pytest.mark.parametrize("pattern", ["{split}/{kind}", "{kind}/{split}"])
def test_polygons_names_and_splits(tmp_path, pattern):
    write(tmp_path, [f"1 {RIGHT}\r\n\r\n", "", None], pattern=pattern)
    write(tmp_path, [f"0 {RIGHT}"], "check", pattern=pattern)
    write(tmp_path, [None], "unlabelled", pattern=pattern)
    report = audit(tmp_path)
    assert (names(report), sources(report)[1:]) == (["background", "weed", "crop"], [0, 1])
    assert (report.splits, codes(report)) == ({"train": 3, "val": 1}, {"empty_mask": 2})
    np.testing.assert_array_equal(read(report, 1).mask, stripes(0, 2))


def test_a_bad_line_is_named_by_its_number(tmp_path):
    bad = ["5 " + RIGHT, "0 0.1 0.1 0.2 0.2", "0 a b c d e f", "0 10 10 30 10 30 20"]
    write(tmp_path, [f"0 {RIGHT}\n\n{line}" for line in ("", *bad)])
    report = audit(tmp_path)
    assert [(fault.code, fault.item) for fault in report.findings] == [("bad_annotation", 3)] * 4


def test_without_settings_a_list_names_the_ids(tmp_path):
    write(tmp_path / "set", [f"1 {RIGHT}"], settings=None)
    assert names(audit(tmp_path / "set")) == ["background", "class 1"]
    report = audit(tmp_path / "set", classes=save(tmp_path / "list.txt", b"weed\ncrop"))
    assert (names(report), read(report).mask.max()) == (["background", "weed", "crop"], 2)


@pytest.mark.parametrize(
    ("line", "settings", "cause"),
    [
        ("0 0.5 0.5 0.2 0.2", SETTINGS, "detection labels"),
        (f"0 {RIGHT}", "names: [a", "data.yaml"),
        (f"0 {RIGHT}", "names: !!python/object/apply:os.getcwd []", "data.yaml"),
    ],
)
def test_what_is_refused(tmp_path, line, settings, cause):
    write(tmp_path, [line], settings=settings)
    with pytest.raises(UsageError, match=cause):
        discover(tmp_path)
