import json

import numpy as np
import pytest
from pycocotools import mask as rle
from pycocotools.coco import COCO

from tests.segmentation.data.builders import (
    HEIGHT,
    WIDTH,
    audit,
    codes,
    disc,
    names,
    photo,
    read,
    save,
    sources,
    stripes,
)
from tfrobust.faults import UsageError
from tfrobust.segmentation.data import (
    DatasetSummary,
    discover,
    exclusions_of,
    read_pair,
    survey_dataset,
)

pytestmark = [
    pytest.mark.usefixtures("in_process"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools"),
]

SQUARE = [[4, 4, 24, 4, 24, 24, 4, 24]]
INNER = [[8, 8, 12, 8, 12, 12, 8, 12]]
CATEGORIES = [{"id": 7, "name": "dog"}, {"id": 3, "name": "cat"}, {"id": 9, "name": "yak"}]


def shape(segmentation, category=3, **more):
    return {"segmentation": segmentation, "category_id": category, **more}


def write(root, objects, file="annotations/instances_train.json", folder="train", **changes):
    """Writes an image for each list of objects, and the file that lists them."""
    images, annotations = [], []
    for number, shapes in enumerate(objects):
        save(root / folder / f"{number}.png", photo())
        images.append(
            {"id": number, "file_name": f"{number}.png", "height": HEIGHT, "width": WIDTH}
        )
        annotations += [
            {"id": 10 * number + n, "image_id": number, **s} for n, s in enumerate(shapes)
        ]
    document = {"images": images, "annotations": annotations, "categories": CATEGORIES}
    return save(root / file, json.dumps(document | changes).encode())


def test_the_smaller_shape_wins_and_unused_classes_are_left_out(tmp_path):
    write(tmp_path, [[shape(INNER, 7), shape(SQUARE)], [shape(SQUARE), shape(INNER, 7)], []])
    save(
        tmp_path / "annotations/captions_train.json",
        b'{"images": [], "annotations": [{"image_id": 0}]}',
    )
    report = audit(tmp_path)
    assert (names(report), sources(report)[1:]) == (["background", "cat", "dog"], [3, 7])
    assert "annotations: the classes yak" in str(report) and codes(report) == {"empty_mask": 1}
    expected = np.zeros((HEIGHT, WIDTH))
    expected[4:24, 4:24], expected[8:12, 8:12] = 1, 2
    for position in (0, 1):
        np.testing.assert_array_equal(read(report, position).mask, expected)


def test_both_run_length_forms_and_crowds(tmp_path):
    packed = rle.encode(np.asfortranarray(disc(1)))
    packed["counts"] = packed["counts"].decode()
    plain = {"size": [HEIGHT, WIDTH], "counts": [HEIGHT * WIDTH // 2] * 2}
    write(tmp_path, [[shape(packed)], [shape(plain)], [shape(plain, iscrowd=1)]])
    report = audit(tmp_path)
    assert "Ignored: the pixels of 1 crowd region" in report.lines
    for position, expected in enumerate([disc(1), stripes(0, 1), stripes(0, 255)]):
        np.testing.assert_array_equal(read(report, position).mask, expected)


@pytest.mark.parametrize("file", ["annotations/instances_{}2017.json", "{}/_annotations.coco.json"])
def test_a_file_for_each_split_whose_images_have_the_same_names(tmp_path, file):
    for split, category in (("train", 3), ("valid", 7)):
        write(tmp_path, [[shape(SQUARE, category)]] * 2, file.format(split), split)
    report = audit(tmp_path)
    assert (report.splits, report.findings) == ({"train": 2, "val": 2}, [])
    assert [read(report, position).mask.max() for position in (0, 3)] == [1, 2]
    chosen = discover(images=tmp_path / "valid", masks=tmp_path / file.format("valid"))
    assert len(chosen.pairs) == len(discover(tmp_path, masks=file.format("valid")).pairs) == 2


BAD = {
    "needs 3 points": shape([[1, 1, 5, 5]]),
    "not all numbers": shape([[1, 1, 5, "x", 9, None]]),
    "in pairs": shape([[1, 1, 5, 5, 9, 2, 4]]),
    "far outside": shape([[1, 1, 5, 5, 1e12, 2]]),
    "limit of 100,000 points": shape([[1, 2] * 100_001]),
    "not among the categories": shape(SQUARE, 99),
    "no outline": shape([]),
    "for the size": shape({"size": [9, 9], "counts": [81]}),
    "do not add up": shape({"size": [HEIGHT, WIDTH], "counts": [5, 10**6]}),
    "not add up": shape({"size": [HEIGHT, WIDTH], "counts": "55"}),
    "add up": shape({"size": [HEIGHT, WIDTH], "counts": "0oooo0"}),
}


def test_a_bad_shape_costs_its_image_alone_also_through_an_audit(tmp_path):
    file = write(
        tmp_path / "set", [[shape(SQUARE), each] for each in BAD.values()] + [[shape(SQUARE)]] * 2
    )
    report = audit(tmp_path / "set")
    assert (report.usable, codes(report)) == (2, {"bad_annotation": len(BAD)})
    for fault in report.errors:
        assert fault.path == str(file) and fault.related[0].endswith(f"/{fault.item}.png")
        assert f"annotation {10 * fault.item + 1}" in fault.message
        assert list(BAD)[fault.item] in fault.message
    exclude = exclusions_of(report, discover(report.root))
    survey = survey_dataset(discover(tmp_path / "set"), exclude=exclude)
    assert (len(survey.pairs), survey.excluded) == (2, len(BAD))


def test_images_and_records_that_do_not_fit(tmp_path):
    write(tmp_path, [[shape(SQUARE)]] * 4)
    save(tmp_path / "train/0.png", photo(size=(9, 9)))
    (tmp_path / "train/1.png").rename(tmp_path / "train/other.png")
    save(tmp_path / "annotations/instances_val.json", b'{"images": [\n{"id"')
    report = audit(tmp_path)
    assert codes(report) == {"bad_annotation": 2, "missing_image": 1, "missing_mask": 1}
    assert "line 2" in str(report) and "its image is 9x9" in str(report)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"[" * 200_000, "nested too deeply"), (None, "detection labels")],
    ids=["deep", "boxes"],
)
def test_what_cannot_be_used_is_refused_once(tmp_path, content, cause):
    file = write(tmp_path, [[{"category_id": 3, "bbox": [1, 1, 4, 4]}]])
    file.write_bytes(content or file.read_bytes())
    with pytest.raises(UsageError, match=cause):
        discover(tmp_path)


def test_a_model_reads_another_file_by_its_class_names(tmp_path):
    write(tmp_path / "a", [[shape(SQUARE), shape(INNER, 7)]] * 2)
    trained = survey_dataset(discover(tmp_path / "a"))
    renumbered = [{"id": 1, "name": "dog"}, {"id": 2, "name": "emu"}]
    write(tmp_path / "b", [[shape(SQUARE, 1)], [shape(SQUARE, 2)]], categories=renumbered)
    survey = survey_dataset(discover(tmp_path / "b"), scheme=trained.scheme)
    assert [set(each.class_pixels) for each in survey.pairs] == [{0, 2}]
    assert "'emu' is none of" in next(iter(survey.rejected.values())).message


def test_the_label_options(tmp_path):
    write(tmp_path, [[shape(SQUARE), shape(INNER, 7)]])
    assert np.unique(read(audit(tmp_path, binary=True)).mask).tolist() == [0, 1]
    assert np.unique(read(audit(tmp_path, ignore_label=3)).mask).tolist() == [0, 1, 255]
    ordered = audit(tmp_path, classes=save(tmp_path / "list.txt", b"dog\nyak\ncat"))
    assert (names(ordered), read(ordered).mask[5, 5]) == (["background", "dog", "yak", "cat"], 3)


def test_a_stored_survey_finds_its_annotations_after_a_move(tmp_path):
    write(tmp_path / "a", [[shape(SQUARE)]] * 3 + [[shape([])]])
    dataset_files = discover(tmp_path / "a")
    stored = json.dumps(survey_dataset(dataset_files).to_dict(dataset_files))
    assert str(tmp_path) not in stored
    moved = discover((tmp_path / "a").rename(tmp_path / "b"))
    survey = DatasetSummary.from_dict(json.loads(stored), moved)
    assert survey == survey_dataset(moved)
    assert read_pair(survey.pairs[0].pair, survey.scheme, survey.image_format).mask.sum() == 400


def test_real_masks_equal_those_of_pycocotools(shared_data):
    report = audit(shared_data / "coco")
    reference = COCO(shared_data / "coco/annotations/instances_val2017.json")
    assert report.usable == 50
    for position, pair in enumerate(report.samples):
        mask = read(report, position).mask
        objects = reference.imgToAnns[int(pair.name.rpartition("/")[2])]
        expected = np.zeros_like(mask)
        for each in sorted(objects, key=lambda each: -int(reference.annToMask(each).sum())):
            index = 255 if each["iscrowd"] else sources(report).index(each["category_id"])
            expected[reference.annToMask(each) > 0] = index
        np.testing.assert_array_equal(mask, expected)
