"""The names of Cityscapes' classes, which its download does not hold."""

from __future__ import annotations

from collections.abc import Sequence

from tfrobust.segmentation.data.labels.class_list import ClassList, Entry
from tfrobust.segmentation.data.layouts.tree import stem_of
from tfrobust.segmentation.data.pairs import Pair

_BY_LABEL_ID = (
    *("unlabeled", "ego vehicle", "rectification border", "out of roi", "static", "dynamic"),
    *("ground", "road", "sidewalk", "parking", "rail track", "building", "wall", "fence"),
    *("guard rail", "bridge", "tunnel", "pole", "polegroup", "traffic light", "traffic sign"),
    *("vegetation", "terrain", "sky", "person", "rider", "car", "truck", "bus", "caravan"),
    *("trailer", "train", "motorcycle", "bicycle"),
)
_SCORED = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
_NAMES = {"labelIds": _BY_LABEL_ID, "labelTrainIds": tuple(_BY_LABEL_ID[n] for n in _SCORED)}


def cityscapes_classes(pairs: Sequence[Pair]) -> ClassList | None:
    """Returns the classes, if the masks are named as those of Cityscapes are."""
    for kind, names in _NAMES.items():
        endings = f"_gtFine_{kind}", f"_gtCoarse_{kind}"
        if pairs and all(stem_of(pair.mask).endswith(endings) for pair in pairs):
            entries = tuple(Entry(name, value) for value, name in enumerate(names))
            return ClassList(pairs[0].mask, entries, only_present=True)
    return None
