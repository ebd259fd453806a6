import json
import os
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.conftest import REPOSITORY
from tests.segmentation.data.builders import (
    disc,
    make_set,
    paletted,
    photo,
    read_image,
    save,
    stripes,
)
from tfrobust.audit import audit_dataset
from tfrobust.faults import UsageError
from tfrobust.segmentation.data import (
    DatasetSummary,
    ImageFormat,
    LabelScheme,
    Pair,
    discover,
    exclusions_of,
    read_pair,
    survey_dataset,
)
from tfrobust.segmentation.data.geometry import Geometry
from tfrobust.segmentation.predict.writers.masks import write_mask

pytestmark = pytest.mark.usefixtures("in_process")


def test_the_survey_outlives_json(tmp_path):
    survey = survey_dataset(discover(make_set(tmp_path, [stripes(0, 1, 2)] * 5 + [b""])))
    assert [each.class_pixels for each in survey.pairs] == [{0: 512, 1: 512, 2: 512}] * 5
    assert len(survey.rejected) == 1
    stored = json.loads(json.dumps(survey.to_dict()))
    assert DatasetSummary.from_dict(stored) == survey
    with pytest.raises(UsageError, match="newer"):
        LabelScheme.from_dict(stored["scheme"] | {"version": 3})


def test_statistics_come_from_the_training_images(tmp_path):
    for split, level in (("train", 10), ("val", 200)):
        save(tmp_path / split / "images/a.png", stripes(level, level + 4))
        save(tmp_path / split / "masks/a.png", disc())
    survey = survey_dataset(discover(tmp_path))
    assert (survey.mean, survey.std, survey.held_out) == ((12,), (2,), False)


def test_a_stored_scheme_is_not_inferred_again(tmp_path):
    trained = survey_dataset(discover(make_set(tmp_path / "a", [stripes(0, 5, 9)] * 3)))
    dataset_files = discover(
        make_set(tmp_path / "b", [stripes(0, 9), stripes(0, 9), stripes(0, 7)])
    )
    survey = survey_dataset(dataset_files, scheme=trained.scheme, image_format=trained.image_format)
    assert [set(each.class_pixels) for each in survey.pairs] == [{0, 2}] * 2
    assert [fault.code for fault in survey.faults] == ["label_out_of_range"]


def test_no_usable_pair_names_the_commonest_cause(tmp_path):
    with pytest.raises(UsageError, match=r"no usable pair.*\n2 are size_mismatch"):
        survey_dataset(discover(make_set(tmp_path, [disc(size=(9, 9))] * 2 + [b""])))


def test_an_audit_excludes_its_errors_from_anywhere(tmp_path, monkeypatch):
    make_set(tmp_path / "data", [b"", stripes(0), disc(), disc()])
    save(tmp_path / "data/images/stack.tif", np.stack([photo(), photo()]))
    save(tmp_path / "data/masks/stack.tif", np.stack([disc(), disc(99)]))
    monkeypatch.chdir(tmp_path)
    save("audit.json", json.dumps(audit_dataset("data").to_dict()).encode())
    shutil.copytree("data", "moved")
    monkeypatch.chdir(tmp_path / "data")
    for root in (".", "../moved"):
        survey = survey_dataset(
            discover(root), exclude=exclusions_of("../audit.json", discover(root))
        )
        assert (len(survey.pairs), survey.excluded, len(survey.rejected)) == (4, 2, 2)
        errors = [fault for fault in survey.faults if fault.severity == "error"]
        assert [(fault.code, fault.item) for fault in errors] == [
            ("empty", None),
            ("label_out_of_range", 1),
        ]
        assert all(f.message.endswith("--exclude)") and os.path.exists(f.path) for f in errors)


def test_each_bad_slice_has_its_own_fault(tmp_path):
    save(tmp_path / "images/a.tif", np.stack([photo() for _ in range(12)]))
    save(tmp_path / "masks/a.tif", np.stack([disc(99 if n in (2, 9) else 255) for n in range(12)]))
    report = audit_dataset(tmp_path)
    assert [fault.item for fault in report.errors] == [2, 9]
    assert "masks/a.tif, item 9: " in str(report)
    released = report.to_dict()
    for finding in released["findings"]:
        del finding["item"]
    exclusions = exclusions_of(save(tmp_path / "audit.json", json.dumps(released).encode()), None)
    for exclude in (None, exclusions):
        survey = survey_dataset(discover(tmp_path), exclude=exclude)
        assert [(p.slice, fault.item) for p, fault in survey.rejected.items()] == [(2, 2), (9, 9)]


def test_a_released_survey_gives_each_rejected_pair_its_fault():
    stored = json.loads((REPOSITORY / "tests/released/version_1/run/data.json").read_text())
    faults = DatasetSummary.from_dict(stored["survey"]).rejected.values()
    assert [fault.path[-13:] for fault in faults] == ["mages/002.png", "masks/005.png"]


@pytest.mark.parametrize("content", [b"", b"[]", b'{"version": 1}', b'{"version": 2}'])
def test_exclusions_need_an_audit(tmp_path, content):
    with pytest.raises(UsageError, match=r"not an audit|newer"):
        exclusions_of(save(tmp_path / "a.json", content), None)


@pytest.mark.parametrize(
    "mask",
    [
        disc(),
        stripes(0, 1, 2, 255),
        stripes(0, 300, dtype=np.uint16),
        stripes((0, 0, 0), (0, 1, 0), (0, 2, 0)),
        stripes((9, 80, 7), (200, 1, 100)),
        paletted(stripes(0, 2), [[0, 0, 0], [1, 2, 3], [200, 9, 9]]),
    ],
)
def test_masks_are_written_as_they_were_read(tmp_path, mask):
    survey = survey_dataset(discover(make_set(tmp_path, [mask] * 2)))
    pair = survey.pairs[0].pair
    indices = read_pair(pair, survey.scheme, survey.image_format).mask
    path = write_mask(tmp_path / "out/a.1", indices, survey.scheme, Geometry(indices.shape))
    assert path.name == "a.1.png"
    with Image.open(path) as written, Image.open(pair.mask) as original:
        np.testing.assert_array_equal(written, original)
        assert written.mode == original.mode or (original.mode, written.mode) == ("L", "P")
        if written.mode == original.mode:
            np.testing.assert_array_equal(written.convert("RGB"), original.convert("RGB"))


@pytest.mark.parametrize(("labels", "ignored"), [((0, 1), (255,)), ((1, 2, 3), (11,))])
def test_dark_values_get_a_palette_and_read_back_the_same(tmp_path, labels, ignored):
    scheme = LabelScheme(names=tuple(map(str, labels)), labels=labels, ignored=ignored)
    image = str(save(tmp_path / "image.png", photo()))
    for indices in stripes(0, 1), stripes(0, 255):
        path = write_mask(tmp_path / "mask", indices, scheme, Geometry(indices.shape))
        with Image.open(path) as written:
            values = [labels[0], labels[1] if indices.max() == 1 else ignored[0]]
            np.testing.assert_array_equal(written, stripes(*values))
            assert np.ptp(np.asarray(written.convert("L"))) > 64
        sample = read_pair(Pair("", image, str(path)), scheme, ImageFormat(channels=3))
        np.testing.assert_array_equal(sample.mask, indices)


@pytest.mark.parametrize("order", "<>")
def test_a_geotiff_gets_a_tiff_with_its_georeferencing(tmp_path, order):
    tags = {
        33550: ("d", (10.0, 10.0, 0.0)),
        33922: ("d", (0, 0, 0, 5e5, 4e6, 0)),
        34735: ("H", (1, 1, 0, 1, 3072, 0, 1, 32633)),
        34737: ("s", "WGS 84|"),
    }
    extra = [(code, kind, len(value), value, True) for code, (kind, value) in tags.items()]
    scene = save(tmp_path / "scene.tif", photo(), extratags=extra, byteorder=order)
    scheme = LabelScheme(names=("a", "b"), labels=(0, 255))
    with tifffile.TiffFile(
        write_mask(
            tmp_path / "out", disc(1), scheme, read_image(scene, ImageFormat(channels=3)).geometry
        )
    ) as tiff:
        np.testing.assert_array_equal(tiff.asarray(), disc())
        for code, (_, value) in tags.items():
            assert tiff.pages.first.tags[code].value == value
