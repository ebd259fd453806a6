import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.segmentation.networks.test_contract import batch, compiled, tiny
from tfrobust.models import with_input_scaling
from tfrobust.segmentation.networks.precision import call_in_mixed_precision


def convolution_types(model):
    graph = tf.function(lambda x: model(x, training=True)).get_concrete_function(batch(1)[0]).graph
    return [op.get_attr("T").name for op in graph.get_operations() if op.type == "Conv2D"]


@pytest.mark.parametrize(
    ("name", "encoder", "dtype"),
    [("unet", None, "float16"), ("light_unet", "resnet18", "bfloat16")],
)
@pytest.mark.slow
def test_only_the_calls_of_the_twin_are_mixed(name, encoder, dtype):
    model = with_input_scaling(tiny(name, encoder), mean=[1e5], std=[1e3])
    twin = keras.Model(model.input, model.output)
    call_in_mixed_precision(twin, dtype)
    *body, head = convolution_types(twin)
    assert (set(body), head) == ({dtype}, "float32")
    assert set(convolution_types(model)) == {"float32"}
    assert "mixed" not in str(twin.get_config()) + keras.config.dtype_policy().name

    images, masks = batch(1)
    images = images * 1e3 + 1e5  # Past the greatest float16.
    np.testing.assert_allclose(twin(images), model(images), atol=0.1)
    compiled(twin)
    losses = [twin.train_on_batch(images, masks)[0] for _ in range(8)]
    assert losses[-1] < losses[0]
    assert "int32" not in {variable.dtype for variable in model.variables + twin.metrics_variables}
