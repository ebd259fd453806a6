"""Builds small data sets of each kind, in which an image plainly shows its labels."""

import json

import nibabel
import numpy as np
import tifffile
from scipy import ndimage

from tests.segmentation.data.builders import save

EAST, NORTH, METRES = 500_000.0, 4_000_000.0, 0.5


def discs(centres, radius, size):
    """Numbers the discs from 1. Where they meet, a pixel goes to the nearer."""
    rows, columns = np.indices(size)
    distances = np.array([np.hypot(rows - y, columns - x) for y, x in centres])
    return ((distances.argmin(axis=0) + 1) * (distances.min(axis=0) < radius)).astype(np.uint8)


def noisy(pixels, seed):
    return (pixels + np.random.default_rng(seed).integers(30, size=pixels.shape)).astype(np.uint8)


def write_cells(root, count=10):
    """Masks number from 2 to `count` + 1 discs, of which neighbours touch. Each has a dim rim."""
    for n in range(count):
        mask = discs([(9 + 18 * (k // 4), 9 + 13 * (k % 4)) for k in range(n + 2)], 7.5, (56, 60))
        is_inside = ndimage.minimum_filter(mask, 3) == ndimage.maximum_filter(mask, 3)
        save(root / f"images/{n:02}.png", noisy((110 + 110 * is_inside) * (mask > 0), n))
        save(root / f"masks/{n:02}.png", mask)
    return root


def write_chest(root, count=10):
    """A clavicle lies across the edge of a lung."""
    for n in range(count):
        lung, clavicle = np.zeros((2, 32, 32), np.uint8)
        lung[6:28, 4 + n : 18 + n], clavicle[10:16, 2:30] = 1, 1
        save(root / f"images/{n:02}.png", noisy(np.dstack([lung, clavicle, 0 * lung]) * 200, n))
        save(root / f"masks/lung/{n:02}.png", 255 * lung)
        save(root / f"masks/clavicle/{n:02}.png", 255 * clavicle)
    return root


def write_geotiff(path, pixels, east=EAST):
    keys = (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 1, 3072, 0, 1, 32615)
    tags = [(33550, "d", 3, (METRES, METRES, 0)), (33922, "d", 6, (0, 0, 0, east, NORTH, 0))]
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, pixels, extratags=[(*t, True) for t in (*tags, (34735, "H", 16, keys))])
    return path


def ring(left, top, right, bottom, *, on_map=True):
    corners = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
    return [(EAST + METRES * x, NORTH - METRES * y) if on_map else (x, y) for x, y in corners]


def write_geojson(path, shapes, crs="EPSG:32615"):
    """Each shape is its rings and its properties."""
    features = [
        {"type": "Feature", "properties": own, "geometry": {"type": "Polygon", "coordinates": r}}
        for r, own in shapes
    ]
    named = {"crs": {"type": "name", "properties": {"name": crs}}} if crs else {}
    document = {"type": "FeatureCollection", **named, "features": features}
    return save(path, json.dumps(document).encode())


def write_buildings(root):
    """One scene of 512x512 with 64 roofs of 20x30."""
    roofs, shapes = np.zeros((512, 512), np.uint8), []
    for top, left in np.mgrid[10:512:64, 10:512:64].reshape(2, -1).T.tolist():
        roofs[top : top + 20, left : left + 30] = 200
        shapes.append(([ring(left, top, left + 30, top + 20)], {}))
    write_geotiff(root / "images/scene.tif", noisy(roofs, 0))
    write_geojson(root / "labels/scene.geojson", shapes)
    return root


def case(seed, shape=(16, 20, 8)):
    """Returns the voxels and the labels of a volume that has no symmetry."""
    labels = np.zeros(shape, np.uint8)
    labels[2 + seed % 3 : 8, 3:9, 1:5], labels[9:14, 10 : 16 + seed % 3, 3:7] = 1, 2
    return noisy(100 * labels, seed).astype(np.int16), labels


def write_nifti(path, voxels, spacing=(1, 1, 2), change=lambda image: image):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(change(nibabel.Nifti1Image(voxels, np.diag([*spacing, 1.0]))), path)
    return path


def write_volumes(root, count=10):
    """The Decathlon's layout, with one unlabelled case."""
    for n in range(count):
        for folder, voxels in zip(("imagesTr", "labelsTr"), case(n), strict=True):
            write_nifti(root / folder / f"case_{n}.nii.gz", voxels)
    write_nifti(root / "imagesTs/new.nii.gz", case(count)[0])
    labels = {"0": "background", "1": "front", "2": "back"}
    save(root / "dataset.json", json.dumps({"labels": labels}).encode())
    return root
