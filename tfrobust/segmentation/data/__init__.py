"""Folders to pairs, bytes to arrays, masks to classes. Nothing here loads TensorFlow, but for the
decoder of OpenEXR.

```python
survey = survey_dataset(discover("data"))
for each in survey.split("train"):
    sample = read_pair(each.pair, survey.scheme, survey.image_format)
```
"""

from tfrobust.segmentation.data.data_options import DataOptions
from tfrobust.segmentation.data.images.conversion import ImageFormat
from tfrobust.segmentation.data.images.preview import read_preview
from tfrobust.segmentation.data.labels.scheme import LabelScheme
from tfrobust.segmentation.data.layouts.discovery import discover, list_images
from tfrobust.segmentation.data.layouts.folder_names import Split
from tfrobust.segmentation.data.options import (
    DEFAULT_DECODE_TIMEOUT,
    DEFAULT_MAX_PIXELS,
    LabelOptions,
    PathLike,
    ReadLimits,
)
from tfrobust.segmentation.data.pairs import DatasetFiles, Pair
from tfrobust.segmentation.data.reader import Sample, UnlabelledImage, read_pair
from tfrobust.segmentation.data.splits.holdout import SplitOptions, describe_splits
from tfrobust.segmentation.data.survey.dataset_scan import scan_dataset
from tfrobust.segmentation.data.survey.exclusions import Exclusions, exclusions_of
from tfrobust.segmentation.data.survey.pair_scan import PairReport
from tfrobust.segmentation.data.survey.pair_scanner import ProgressCallback
from tfrobust.segmentation.data.survey.summary import DatasetSummary, SurveyedPair, survey_dataset
from tfrobust.segmentation.data.survey.workers import Crash, map_isolated

__all__ = [
    "DEFAULT_DECODE_TIMEOUT",
    "DEFAULT_MAX_PIXELS",
    "Crash",
    "DataOptions",
    "DatasetFiles",
    "DatasetSummary",
    "Exclusions",
    "ImageFormat",
    "LabelOptions",
    "LabelScheme",
    "Pair",
    "PairReport",
    "PathLike",
    "ProgressCallback",
    "ReadLimits",
    "Sample",
    "Split",
    "SplitOptions",
    "SurveyedPair",
    "UnlabelledImage",
    "describe_splits",
    "discover",
    "exclusions_of",
    "list_images",
    "map_isolated",
    "read_pair",
    "read_preview",
    "scan_dataset",
    "survey_dataset",
]
