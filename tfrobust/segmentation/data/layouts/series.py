"""Takes a folder of DICOM slices as one image, where the masks are volumes."""

from __future__ import annotations

from tfrobust.segmentation.data.formats.registry import FORMAT_OF_EXTENSION, extension_of
from tfrobust.segmentation.data.layouts.folder_names import meaning_of
from tfrobust.segmentation.data.layouts.tree import Folder


def join_series(folder: Folder) -> bool:
    """Lists each series below `folder` as an image. Returns whether it is itself one series.

    A series goes by the highest folder that holds nothing else, as `case` in `case/study/series`.
    """
    children = [child for child in folder.children if child.has_images]
    series = [child for child in children if join_series(child)]
    is_wrapper = not folder.images and len(series) == len(children) == 1
    meaning = meaning_of(folder.name)
    if is_wrapper and not ((meaning.role or meaning.split) and not meaning.rest):
        return True
    if not children:
        formats = {FORMAT_OF_EXTENSION.get(extension_of(name), "DICOM") for name in folder.images}
        return len(folder.images) > 1 and formats == {"DICOM"}
    folder.children = [child for child in folder.children if child not in series]
    folder.images = sorted([*folder.images, *(child.name for child in series)])
    return False
