import os
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.conftest import REPOSITORY
from tests.segmentation.data.builders import disc, photo, save
from tfrobust.audit import audit_dataset
from tfrobust.segmentation.data.images.near_duplicates import near_copies, sketch_of

NUCLEI = REPOSITORY / "samples/nuclei/images"


def near(report):
    found = [fault for fault in report.findings if fault.code == "near_duplicate"]
    assert {fault.severity for fault in found} <= {"warning"}
    return {os.path.basename(fault.path): fault for fault in found}


def test_resized_recompressed_and_shifted_copies_are_found_across_the_split(tmp_path):
    images = [Image.open(NUCLEI / f"nuclei_{number:02}.png") for number in (0, 1, 2, 4, 5, 6)]
    files = {f"train/{number}.png": image for number, image in enumerate(images[:5])} | {
        "val/resized.png": images[0].resize((100, 100)),
        "val/recompressed.jpg": images[1],
        "val/shifted.png": images[2].crop((2, 1, 256, 255)),
        "val/brighter.png": images[3].point(lambda value: value * 1.2 + 5),
        "val/exact.png": images[4],
        "val/other.png": images[5],
    }
    for name, image in files.items():
        save(tmp_path / "images" / name, image, quality=40)
        save((tmp_path / "masks" / name).with_suffix(".png"), disc(size=image.size[::-1]))
    found = near(audit_dataset(tmp_path))
    assert {name: os.path.basename(fault.related[0]) for name, fault in found.items()} == {
        "resized.png": "0.png",
        "recompressed.jpg": "1.png",
        "shifted.png": "2.png",
        "brighter.png": "3.png",
    }
    assert all("in train while this is in val" in fault.message for fault in found.values())


def test_a_likeness_to_another_split_is_preferred_and_slices_are_not_compared():
    image, *others = (
        np.asarray(Image.open(NUCLEI / f"nuclei_0{number}.png"))[..., None] for number in (0, 1, 2)
    )
    sketches = [sketch_of(each) for each in (image[2:], image[2:, 1:], image, image * 0, *others)]
    assert near_copies(sketches, ["val"] * 2 + ["train"] * 4, "abcdef") == {0: 2, 1: 2}
    assert near_copies(sketches, ["train"] * 6, "aaaaaa") == {}


def test_a_large_set_is_searched_by_hash():
    random = np.random.default_rng(0)
    table = random.normal(0, 30, (9000, 256))
    table[-100:] = table[:100] + random.normal(0, 12, (100, 256))
    sketches = [row.tobytes() for row in table.clip(-127, 127).astype(np.int8)]
    found = near_copies(sketches, ["train"] * 9000, range(9000))
    assert found == {8900 + number: number for number in range(100)}


def test_a_shared_frame_is_no_likeness():
    frame = disc(size=(64, 64))[..., None] * 0.7
    details = [photo(size=(16, 16), top=60, seed=n).repeat(4, 0).repeat(4, 1) for n in range(20)]
    sketches = [sketch_of(frame + each * (frame > 0)) for each in details]
    assert near_copies(sketches[:2], ["train"] * 2, range(2)) == {1: 0}  # Two tell no frame.
    assert near_copies(sketches, ["train"] * 20, range(20)) == {}


@pytest.mark.parametrize("side", [32, 128])
def test_one_shape_in_one_place_is_no_likeness(side):
    random, pictures = np.random.default_rng(0), []
    for top, left in random.integers(0, side // 2, (100, 2)):
        pictures.append(random.integers(0, 90, (side, side, 3), np.uint8))
        pictures[-1][top : top + side // 2, left : left + side // 2] += 150
    pictures.append(np.asarray(Image.fromarray(pictures[7]).resize((side * 3 // 4,) * 2)))
    assert near_copies(list(map(sketch_of, pictures)), ["train"] * 101, range(101)) == {100: 7}


@pytest.mark.parametrize("name", ["nuclei", "idrid", "kvasir"])
def test_different_real_pictures_are_not_alike(shared_data, name):
    assert near(audit_dataset(shared_data / name)) == {}


def test_x_rays_of_two_patients_are_not_alike_and_a_copy_of_one_is(shared_data):
    images = [Image.open(path) for path in sorted((shared_data / "chest/images").iterdir())]
    images += [images[3].resize((100, 100)), images[9].crop((2, 1, *images[9].size))]
    sketches, count = [sketch_of(np.atleast_3d(each)) for each in images], len(images)
    assert near_copies(sketches, ["train"] * count, range(count)) == {count - 2: 3, count - 1: 9}


def test_neighbouring_frames_of_a_video_are_alike(shared_data, tmp_path):
    frames = sorted((shared_data / "camvid/val").iterdir())[:6]
    for path in [*frames, *sorted((shared_data / "camvid/train").iterdir())[::60]]:
        shutil.copy(path, tmp_path)
    assert set(near(audit_dataset(tmp_path))) == {path.name for path in frames[1:]}
