import numpy as np
import pytest

from tests.segmentation.data.builders import disc, photo, save
from tfrobust.faults import UsageError
from tfrobust.segmentation.data import discover, exclusions_of, survey_dataset

HEADER = "image,mask,item,split,mean_iou,pixel_accuracy,suspicion,labelled,predicted"
ROW = "/old/Tile 2/images/é.png,/old/Tile 2/masks/é.png,,train,0.5,0.9,0.8,a,b"


@pytest.fixture(scope="module")
def dataset_files(tmp_path_factory):
    root = tmp_path_factory.mktemp("listed")
    for name in "Tile 1/{}/é.png", "Tile 2/{}/é.png", "Tile 2/{}/b, c.png":
        save(root / name.format("images"), photo())
        save(root / name.format("masks"), disc())
    return discover(root)


def excluded(dataset_files, path, text, encoding="utf-8"):
    listed = exclusions_of(str(save(path / "rows.csv", text.encode(encoding))), dataset_files)
    return [pair.name for pair in dataset_files.pairs if listed.covers(pair, dataset_files.root)]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (f"{HEADER}\n{ROW}\n", "utf-8"),
        (f"{HEADER}\r\n{ROW}\r\n,,,,\r\n", "utf-8-sig"),
        (f"To mend\n{HEADER}\n{ROW}".replace(",", ";").replace("0.", "0,"), "cp1252"),
        (f"{HEADER}\n{ROW}".replace(",", "\t"), "utf-16"),
        (ROW, "utf-8"),
        ("note,Image\nswapped,C:\\data\\Tile 2\\images\\é.png", "utf-8"),
        ("Tile 2/images/e\u0301.png", "utf-8"),
    ],
)
def test_a_row_is_found_however_it_was_saved(dataset_files, tmp_path, text, encoding):
    assert excluded(dataset_files, tmp_path, text, encoding) == ["Tile 2/images/é"]


def test_rows_that_name_nothing_or_several_are_never_passed_in_silence(
    dataset_files, tmp_path, capsys
):
    assert excluded(dataset_files, tmp_path, HEADER) == []
    assert excluded(dataset_files, tmp_path, '"b, c.png"\ngone.png') == ["Tile 2/images/b, c"]
    assert "'gone.png' on line 2" in capsys.readouterr().err
    for text, message in [
        ("é.png", "Line 1 .* could mean"),
        ("/old/Tile 3/images/é.png", "names no image"),
        ("image,item\ngone.png,two", "Line 2 .* 'two'"),
    ]:
        with pytest.raises(UsageError, match=message):
            excluded(dataset_files, tmp_path, text)


def test_an_item_costs_only_its_slice(tmp_path):
    save(tmp_path / "images/a.tif", np.stack([photo() for _ in range(6)]))
    save(tmp_path / "masks/a.tif", np.stack([disc()] * 6))
    dataset_files, rows = (
        discover(tmp_path),
        save(tmp_path / "rows.csv", b"image,item\na.tif,0\na.tif,4.0"),
    )
    survey = survey_dataset(dataset_files, exclude=exclusions_of(str(rows), dataset_files))
    assert [(f.code, f.item) for f in survey.rejected.values()] == [
        ("excluded", 0),
        ("excluded", 4),
    ]
    assert [each.pair.slice for each in survey.pairs] == [1, 2, 3, 5]
