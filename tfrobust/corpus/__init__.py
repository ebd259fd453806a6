"""Folders to pairs, bytes to arrays, masks to classes. Nothing here loads TensorFlow, but for the
decoder of OpenEXR.

```python
survey = survey_corpus(discover("data"))
for each in survey.split("train"):
    sample = read_pair(each.pair, survey.scheme, survey.image_format)
```
"""

from tfrobust.corpus.discovery import discover, list_images
from tfrobust.corpus.images import ImageFormat
from tfrobust.corpus.labels.scheme import LabelScheme
from tfrobust.corpus.layouts.vocabulary import Split
from tfrobust.corpus.options import (
    DEFAULT_DECODE_TIMEOUT,
    DEFAULT_MAX_PIXELS,
    LabelOptions,
    PathLike,
    ReadLimits,
)
from tfrobust.corpus.pairs import Corpus, Pair
from tfrobust.corpus.preview import read_preview
from tfrobust.corpus.reader import LoneImage, Sample, read_image, read_pair
from tfrobust.corpus.splits.holdout import SplitOptions, describe_splits, hold_out
from tfrobust.corpus.surveying.exclusions import Exclusions, read_exclusions
from tfrobust.corpus.surveying.inspection import Verdict
from tfrobust.corpus.surveying.inspector import Progress
from tfrobust.corpus.surveying.listed import read_listed
from tfrobust.corpus.surveying.scan import scan_corpus
from tfrobust.corpus.surveying.survey import Survey, SurveyedPair, survey_corpus
from tfrobust.corpus.workers import Crash, map_isolated
from tfrobust.corpus.writer import write_mask

__all__ = [
    "DEFAULT_DECODE_TIMEOUT",
    "DEFAULT_MAX_PIXELS",
    "Corpus",
    "Crash",
    "Exclusions",
    "ImageFormat",
    "LabelOptions",
    "LabelScheme",
    "LoneImage",
    "Pair",
    "PathLike",
    "Progress",
    "ReadLimits",
    "Sample",
    "Split",
    "SplitOptions",
    "Survey",
    "SurveyedPair",
    "Verdict",
    "describe_splits",
    "discover",
    "hold_out",
    "list_images",
    "map_isolated",
    "read_exclusions",
    "read_image",
    "read_listed",
    "read_pair",
    "read_preview",
    "scan_corpus",
    "survey_corpus",
    "write_mask",
]
