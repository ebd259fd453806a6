import math

import pytest

from tfrobust import create_model, fit_robust, segmentation_dataset
from tfrobust.models import create_loss


@pytest.mark.parametrize(
    ("name", "pairs", "classes"),
    [
        ("camvid", 367, 11),
        ("dubai", 18, 6),
        ("voc", 3, 21),
        ("kvasir", 5, 2),
        ("nuclei", 48, 2),
        ("bbbc039", 12, 2),
    ],
)
def test_each_real_set_trains_for_an_epoch_with_no_error(shared_data, name, pairs, classes):
    dataset = segmentation_dataset(
        shared_data / name, crop_size=16, batch_size=pairs, binary=name == "bbbc039"
    )
    channels = dataset.element_spec[0].shape[-1]
    model = create_model(
        "light_unet", num_classes=classes, in_channels=channels, filters=2, depth=1
    )
    model.compile("sgd", create_loss("cross_entropy", num_classes=classes, ignore_index=255))
    history = fit_robust(model, dataset, verbose=0)
    assert [fault for fault in history.faults if fault.severity == "error"] == []
    assert history.counts[0].samples == pairs and math.isfinite(history.history["loss"][0])
