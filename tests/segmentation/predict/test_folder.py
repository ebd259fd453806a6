from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.outages import back_once_missed
from tests.segmentation.predict.builders import GREY, LABELS, noise, predictor_of, threshold
from tfrobust import Fault, FaultLog, UsageError
from tfrobust.segmentation.data import ImageFormat
from tfrobust.segmentation.predict.file_predictor import FilePredictor
from tfrobust.serving import predict_folder

IMAGE = noise(45, 70)
MASK = np.where(IMAGE > 127, 200, 0)


def predict(images, out, image_format=GREY, **options):
    predictor = predictor_of(threshold, tile_size=32)
    return predict_folder(
        predictor, images, out, labels=LABELS, image_format=image_format, **options
    )


def folder_of(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(IMAGE).save(root / name)
    return root


def contents(root):
    return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("[!.]*") if p.is_file()}


def test_an_unreadable_image_is_recorded_and_the_rest_are_predicted(tmp_path, capsys):
    images = folder_of(tmp_path / "in", "a.v1.png", "deep/b.bmp", "cut.png")
    (images / "cut.png").write_bytes((images / "cut.png").read_bytes()[:200])
    counts = []
    result = predict(images, tmp_path / "out", progress=lambda *pair: counts.append(pair))
    assert set(contents(tmp_path / "out")) == {"a.v1.png", "deep/b.png", "faults.jsonl"}
    for path in result.written:
        np.testing.assert_array_equal(Image.open(path), MASK)
    [fault] = FaultLog(tmp_path / "out/faults.jsonl")
    assert (fault.code, fault.path, result.failed) == ("truncated", str(images / "cut.png"), 1)
    assert "cut.png" in capsys.readouterr().err
    assert counts == [(1, 3), (2, 3), (3, 3)]


def test_the_log_forgets_an_image_that_was_mended_and_keeps_the_others(tmp_path):
    images, out = folder_of(tmp_path / "in", "a.png", "b.png", "c.png"), tmp_path / "out"
    for name in "a.png", "b.png":
        (images / name).write_bytes(b"")
    assert predict(images, out).failed == 2
    predict(folder_of(images, "a.png") / "a.png", out)
    assert [Path(fault.path).name for fault in FaultLog(out / "faults.jsonl")] == ["b.png"]
    predict(folder_of(images, "b.png"), out)
    assert not list(FaultLog(out / "faults.jsonl"))


def test_the_faults_of_training_stay_in_a_log_that_predict_shares(tmp_path):
    images, log = folder_of(tmp_path / "in", "a.png"), FaultLog(tmp_path / "out/faults.jsonl")
    of_image = {"path": str(images / "a.png"), "message": "bad"}
    log.record(Fault(code="spike", stage="step", epoch=0, step=1, **of_image))
    log.record(Fault(code="missing_mask", stage="pair", **of_image))
    predict(images, tmp_path / "out")
    assert list(FaultLog(log.path)) == list(log)


def test_probabilities_of_one_file(tmp_path):
    predict(folder_of(tmp_path, "a.png") / "a.png", tmp_path / "out", probabilities=True)
    wanted = predictor_of(threshold).predict(IMAGE, probabilities=True)
    np.testing.assert_allclose(np.load(tmp_path / "out/a.npy"), wanted, atol=1e-6)


def test_colliding_stems_each_get_a_mask(tmp_path):
    result = predict(folder_of(tmp_path / "in", "a.bmp", "a.png", "a.bmp.png"), tmp_path / "out")
    assert len(set(result.written)) == len(contents(tmp_path / "out")) == 3


@pytest.mark.parametrize(
    ("images", "out"), [("in", "in"), ("in/a.png", "in"), ("in", "in/sub"), ("links", "in")]
)
def test_inputs_are_never_overwritten(tmp_path, images, out):
    before = contents(folder_of(tmp_path / "in", "a.png", "sub/a.png"))
    (tmp_path / "links").mkdir()
    (tmp_path / "links/a.png").symlink_to(tmp_path / "in/a.png")
    with pytest.raises(UsageError, match="Choose another folder"):
        predict(tmp_path / images, tmp_path / out)
    assert contents(tmp_path / "in") == before


def test_earlier_masks_inside_the_folder_are_not_taken_for_images(tmp_path):
    folder_of(tmp_path, "a.png")
    assert predict(tmp_path, tmp_path / "masks") == predict(tmp_path, tmp_path / "masks")
    assert set(contents(tmp_path)) == {"a.png", "masks/a.png"}


def test_a_geotiff_keeps_its_place_and_its_holes(tmp_path):
    pixels = IMAGE.astype("float32")
    pixels[0, 0] = np.nan
    tifffile.imwrite(tmp_path / "scene.tif", pixels, extratags=[(33550, "d", 3, (2, 2, 0), True)])
    result = predict(tmp_path / "scene.tif", tmp_path / "out", ImageFormat(channels=1))
    with tifffile.TiffFile(result.written[0]) as tiff:
        assert tiff.pages.first.tags[33550].value == (2, 2, 0)
        np.testing.assert_array_equal(tiff.asarray(), np.where(np.isnan(pixels), 255, MASK))
    assert ([fault.code for fault in result.faults], result.failed) == (["nodata"], 0)


def test_the_name_of_a_projection_is_copied_in_its_own_encoding(tmp_path):
    name = "Réseau géodésique|".encode("latin-1")
    tifffile.imwrite(tmp_path / "scene.tif", IMAGE, extratags=[(34737, "s", 0, name, True)])
    result = predict(tmp_path / "scene.tif", tmp_path / "out", ImageFormat(channels=1))
    assert name in Path(result.written[0]).read_bytes()


def test_paths_that_cannot_be_used(tmp_path):
    images = folder_of(tmp_path / "in", "a.png")
    with pytest.raises(UsageError, match="no file or folder"):
        predict(tmp_path / "missing", tmp_path / "out")
    with pytest.raises(UsageError, match="a file is in the way"):
        predict(images, folder_of(tmp_path, "out.png") / "out.png")


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_a_volume_gets_a_volume_with_its_geometry(tmp_path, name):
    voxels = np.dstack([IMAGE, 255 - IMAGE, IMAGE * np.nan]).astype("float32")
    affine = np.array([[0, -0.5, 0, 9], [0.7, 0, 0, -4], [0, 0, 3, 1], [0, 0, 0, 1]])
    nibabel.save(nibabel.Nifti1Image(voxels, affine), tmp_path / name)
    result = predict(tmp_path / name, tmp_path / "out", ImageFormat(channels=1), probabilities=True)
    written = nibabel.load(tmp_path / "out" / name)
    np.testing.assert_allclose(written.affine, affine, atol=1e-6)
    np.testing.assert_array_equal(written.dataobj[..., :2], np.dstack([MASK, 200 - MASK]))
    assert [(fault.code, fault.item) for fault in result.faults] == [("no_valid_pixels", 2)]
    scores = np.load(tmp_path / "out/a.npy")
    np.testing.assert_array_equal(200 * scores[:2].argmax(axis=-1), [MASK, 200 - MASK])


def test_a_stack_gets_a_stack_with_its_spacing(tmp_path):
    spacing = {"resolution": (4, 4), "metadata": {"axes": "ZYX", "spacing": 2.5, "unit": "um"}}
    tifffile.imwrite(tmp_path / "a.tif", np.stack([IMAGE, 255 - IMAGE]), imagej=True, **spacing)
    with tifffile.TiffFile(*predict(tmp_path / "a.tif", tmp_path / "out").written) as tiff:
        np.testing.assert_array_equal(tiff.asarray(), [MASK, 200 - MASK])
        assert (tiff.imagej_metadata["spacing"], tiff.pages.first.resolution) == (2.5, (4, 4))


def test_the_channels_of_a_case_are_one_image(tmp_path):
    images = folder_of(tmp_path / "in", "a_0000.png", "a_0001.png", "b_0000.png")
    predictor = predictor_of(lambda batch: threshold(batch[..., 1:]), channels=2)
    options = {"labels": LABELS, "image_format": ImageFormat(channels=2)}
    result = predict_folder(predictor, images, tmp_path / "out", **options)
    np.testing.assert_array_equal(Image.open(tmp_path / "out/a.png"), MASK)
    assert [fault.code for fault in result.faults] == ["channel_mismatch"]


def test_an_overlay_tints_what_was_found_and_takes_no_masks_name(tmp_path):
    result = predict(folder_of(tmp_path / "in", "a.png", "a.overlay.png"), tmp_path, overlay=True)
    assert len([*tmp_path.glob("*.png")]) == 4
    for path in result.written:
        np.testing.assert_array_equal(Image.open(path), MASK)
        drawn = np.asarray(Image.open(path.removesuffix("png") + "overlay.png"))
        np.testing.assert_array_equal((drawn != IMAGE[..., None]).any(axis=-1), MASK > 0)


def test_a_stack_gets_a_page_of_overlay_for_each_slice(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([IMAGE, 255 - IMAGE]).astype("uint16"))
    predict(tmp_path / "a.tif", tmp_path / "out", ImageFormat(channels=1), overlay=True)
    pages = tifffile.imread(tmp_path / "out/a.overlay.tif")
    np.testing.assert_array_equal(np.ptp(pages, axis=-1) > 0, [MASK > 0, MASK == 0])


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("images/a images/b images/unlabelled", "masks/a masks/b masks/orphan"),
        ("train/a val/b test/c", "trainannot/a valannot/b"),
        ("a b", "a_mask b_mask"),
        ("a b", "a_L b_L"),
        ("a a_left b b_left", ""),
        ("images/a images/b", "masks/a masks/b labels/a labels/b"),
        ("JPEGImages/a", "SegmentationClass/a SegmentationObject/a"),
        ("2020/a 2021/a", ""),
        ("masks/a", ""),
    ],
)
def test_of_a_data_set_only_the_images_are_predicted(tmp_path, images, masks):
    root = folder_of(tmp_path / "in", *(f"{name}.png" for name in f"{images} {masks}".split()))
    for name in masks.split():
        Image.fromarray(MASK.astype("uint8")).save(root / f"{name}.png")
    predict(root, tmp_path / "out")
    assert set(contents(tmp_path / "out")) == {f"{name}.png" for name in images.split()}


def test_the_masks_of_a_data_set_are_never_overwritten(tmp_path):
    before = contents(folder_of(tmp_path, "images/a.png", "masks/a.png"))
    with pytest.raises(UsageError, match="Choose another folder"):
        predict(tmp_path, tmp_path / "masks")
    assert contents(tmp_path) == before


def test_storage_that_goes_away_between_images_and_slices_is_waited_for(tmp_path, monkeypatch):
    images, away = folder_of(tmp_path / "in", "a.png", "b.png"), tmp_path / "away"
    tifffile.imwrite(images / "c.tif", np.stack([IMAGE, 255 - IMAGE]))
    predict(images, tmp_path / "expected")
    back_once_missed(monkeypatch, away, images)
    classes, turns = FilePredictor._decided, iter([True, True, True, True])

    def leave(*arguments):  # It is called after each image or slice has been read.
        if next(turns, False):
            images.rename(away)
        return classes(*arguments)

    monkeypatch.setattr(FilePredictor, "_decided", leave)
    result = predict(images, tmp_path / "out")
    assert {(fault.code, fault.severity) for fault in result.faults} == {("outage", "warning")}
    assert contents(tmp_path / "expected").items() <= contents(tmp_path / "out").items()
