import numpy as np
import pytest

from tests.segmentation.data.builders import audit, disc, names, photo, read, save

pytestmark = pytest.mark.usefixtures("in_process")

MASK = np.roll(disc(1), 7, axis=1)


def code_of(mask, order="F"):
    edges = np.flatnonzero(np.diff(np.pad(mask.ravel(order), 1))) + 1
    edges[1::2] -= edges[::2]
    return " ".join(map(str, edges))


def write(root, header, rows, separator=","):
    for n in range(4):
        save(root / f"train/{n}.png", photo())
    lines = (separator.join(map(str, row)) for row in (header.split(), *rows))
    save(root / "train.csv", "\n".join(lines).encode())
    return root


@pytest.mark.parametrize(("order", "separator"), [("F", ","), ("C", ","), ("F", ";"), ("F", "\t")])
def test_codes_are_read_along_columns_or_rows(tmp_path, order, separator):
    rows = [(f"{n}.png", code_of(MASK, order) * (n != 3)) for n in range(4)]
    report = audit(write(tmp_path, "ImageId EncodedPixels", rows, separator))
    np.testing.assert_array_equal([read(report, n).mask for n in (0, 3)], [MASK, 0 * MASK])


def test_the_class_may_be_a_column_or_part_of_the_name(tmp_path):
    rows = [(f"{n}.png", 1 + n % 2, code_of(MASK)) for n in range(4)]
    joined = [(f"{image}_{kind}", code) for image, kind, code in rows]
    for header, own in ("ImageId ClassId rle", rows), ("ImageId_ClassId EncodedPixels", joined):
        assert names(audit(write(tmp_path, header, own))) == ["background", "class 1", "class 2"]


@pytest.mark.parametrize("bad", ["5 3 9", "1500 100", "10 8 12 4", "a b"])
def test_a_bad_code_costs_its_image_and_names_its_line(tmp_path, bad):
    rows = [(n, bad if n == 2 else code_of(MASK)) for n in range(4)]
    [fault] = audit(write(tmp_path, "id rle", rows)).errors
    assert fault.code == "bad_annotation" and "line 4" in fault.message
