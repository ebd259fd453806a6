import json

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
import tf2onnx
from keras import layers

from tfrobust import UsageError, create_model, export_onnx, onnx_backend
from tfrobust.models import with_input_scaling
from tfrobust.segmentation.export.backend import Backend
from tfrobust.segmentation.export.engines import dimensions
from tfrobust.segmentation.export.rewrites import drop_added_axes


def small():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((None, None, 2)), layers.Conv2D(3, 3, padding="same")])


def exported(model, tmp_path, **options):
    export_onnx(model, tmp_path / "model.onnx", **options)
    return onnx.load(tmp_path / "model.onnx")


def shapes(values):
    return {value.name: dimensions(value) for value in values}


def axes(proto):
    values = [*proto.graph.input, *proto.graph.output]
    return [[d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim] for v in values]


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.convolution = layers.Conv2D(2, 3, padding="same")
        self.dropout = layers.Dropout(0.5)

    def call(self, images, training=False):
        return self.dropout(self.convolution(images), training=training)


class Flattening(keras.Model):
    def __init__(self):
        super().__init__()
        self.flatten, self.dense = layers.Flatten(), layers.Dense(2)

    def call(self, inputs):
        return self.dense(self.flatten(inputs))


def test_sequential_with_class_names(tmp_path):
    proto = exported(small(), tmp_path, class_names=["a", 'b, "é"', "c"])
    assert list(shapes(proto.graph.input).values()) == [(None, None, None, 2)]
    entries = {entry.key: entry.value for entry in proto.metadata_props}
    assert json.loads(entries["class_names"]) == ["a", 'b, "é"', "c"]
    assert axes(proto) == [["batch", "height", "width", 2], ["batch", "height", "width", 3]]


def test_axes_share_a_name_only_where_they_share_a_length(tmp_path):
    left, right = (keras.Input((None, None, 1), name=name) for name in ("left", "right"))
    outputs = {"half": layers.MaxPool2D()(left), "mean": layers.GlobalAvgPool2D()(right)}
    assert axes(exported(keras.Model([left, right], outputs), tmp_path)) == [
        ["batch", "left_height", "left_width", 1],
        ["batch", "right_height", "right_width", 1],
        ["batch", "half_height", "half_width", 1],
        ["batch", 1],
    ]


@pytest.mark.parametrize(
    ("kind", "shape"), [(Subclassed, (None, None, None, 3)), (Flattening, (None, 8, 8, 3))]
)
def test_a_subclassed_model_keeps_open_what_it_can(kind, shape, tmp_path):
    model = kind()
    with pytest.raises(UsageError, match="Call it once"):
        exported(model, tmp_path)
    model(np.ones((1, 8, 8, 3), "float32"))
    assert shapes(exported(model, tmp_path).graph.input) == {"input": shape}


def test_a_sequential_model_is_not_tied_to_its_first_batch(tmp_path):
    model = keras.Sequential([layers.Conv2D(2, 3), layers.BatchNormalization()])
    model(np.ones((1, 8, 8, 3), "float32"))
    assert shapes(exported(model, tmp_path).graph.input) == {"input": (None, None, None, 3)}


def test_a_given_signature(tmp_path):
    signature = [tf.TensorSpec((1, None, 5, 3), name="pixels")]
    proto = exported(Subclassed(), tmp_path, input_signature=signature)
    assert shapes(proto.graph.input) == {"pixels": (1, None, 5, 3)}


@pytest.mark.parametrize("as_dict", [False, True])
def test_several_inputs_and_outputs_keep_their_names(as_dict, tmp_path):
    words, extra = (
        keras.Input((None,), dtype="int32", name="words"),
        keras.Input((3,), name="extra"),
    )
    pooled = layers.GlobalAveragePooling1D()(layers.Embedding(9, 3)(words)) + extra
    outputs = {name: layers.Dense(2, name=name)(pooled) for name in ("score", "aux")}
    inputs = {"words": words, "extra": extra}
    feeds = {"words": np.array([[8, 2, 5]], "int32"), "extra": np.ones((1, 3), "float32")}
    wanted = keras.Model(inputs, outputs)(feeds)
    nested = [inputs, outputs] if as_dict else [list(inputs.values()), list(outputs.values())]
    got = onnx_backend.run_model(exported(keras.Model(*nested), tmp_path), feeds)
    for name in outputs:
        np.testing.assert_allclose(got[name], wanted[name], atol=1e-5)
    if not as_dict:
        np.testing.assert_allclose(got[0], wanted["score"], atol=1e-5)


def test_a_model_that_needs_multiples_of_its_stride(tmp_path):
    images = keras.Input((None, None, 1))
    below = layers.Conv2DTranspose(2, 2, strides=2)(layers.MaxPooling2D()(images))
    joined = layers.Concatenate()([below, images])
    model = keras.Model(images, layers.UpSampling2D(interpolation="bilinear")(joined))
    assert dimensions(exported(model, tmp_path).graph.input[0]) == (None, None, None, 1)


@pytest.mark.parametrize(
    ("shape", "build"),
    [
        ((None, None, 4), lambda: layers.Conv2D(4, 3, groups=2)),
        ((None, None, 4), lambda: layers.SeparableConv2D(4, 3, dilation_rate=2)),
        ((None, None, 4), lambda: layers.GroupNormalization(2)),
        ((None, 4), lambda: layers.Dense(3, activation="gelu")),
        ((None, 4), lambda: layers.LayerNormalization()),
        ((None, 4), lambda: layers.LSTM(3)),
        ((None, 4), lambda: layers.Bidirectional(layers.GRU(3))),
        ((4,), lambda: layers.Normalization(mean=1, variance=4)),
    ],
    ids=[
        "grouped",
        "separable",
        "group_norm",
        "gelu",
        "layer_norm",
        "lstm",
        "gru",
        "normalization",
    ],
)
def test_common_layers(shape, build, tmp_path):
    model = keras.Sequential([keras.Input(shape), build()])
    inputs = np.random.default_rng(1).normal(size=[2, *(n or 9 for n in shape)]).astype("float32")
    got = onnx_backend.run_model(exported(model, tmp_path), inputs, runtime="onnxruntime")
    np.testing.assert_allclose(got[0], model(inputs), atol=1e-4)


def test_nearest_resizing_by_any_factor_is_standard_onnx(tmp_path):
    resizing = layers.Resizing(50, 24, interpolation="nearest")
    proto = exported(keras.Sequential([keras.Input((None, None, 1)), resizing]), tmp_path)
    assert b"tf_half_pixel_for_nn" not in proto.SerializeToString()


def test_the_zoo_exports_to_the_fast_kernels(tmp_path):
    network = create_model("light_unet", num_classes=2, filters=2, depth=2)
    nodes = exported(
        with_input_scaling(network, mean=[1, 2, 3], std=[4, 5, 6]), tmp_path
    ).graph.node
    kinds = [node.op_type for node in nodes]
    assert kinds.count("Transpose") == 2 and kinds.index("Transpose") < kinds.index("Sub")
    assert [len(node.input) for node in nodes if node.op_type == "Resize"] == [3, 3]


def change_a_weight(graph):
    kernel = max(graph.initializer, key=lambda tensor: len(tensor.dims))
    changed = onnx.numpy_helper.to_array(kernel) * np.float32(1.01)
    kernel.CopyFrom(onnx.numpy_helper.from_array(changed, kernel.name))


def drop_a_node(graph):
    del graph.node[0]


def fix_the_height(graph):
    graph.input[0].type.tensor_type.shape.dim[1].dim_value = 37


@pytest.mark.parametrize("corrupt", [change_a_weight, drop_a_node, fix_the_height])
def test_a_corrupted_graph_is_refused_and_nothing_is_left(corrupt, tmp_path, monkeypatch):
    convert, corrupted = tf2onnx.convert.from_function, []

    def corrupting(*args, **options):
        proto, storage = convert(*args, **options)
        corrupted.append(corrupt(proto.graph))
        return proto, storage

    monkeypatch.setattr(tf2onnx.convert, "from_function", corrupting)
    with pytest.raises(UsageError, match="nothing was written"):
        exported(small(), tmp_path)
    assert corrupted and not list(tmp_path.iterdir())


def test_an_operation_that_onnx_lacks_is_named_and_the_old_file_stays(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"old")
    model = keras.Sequential([keras.Input((3,)), layers.Lambda(tf.math.digamma)])
    with pytest.raises(UsageError, match="lacks Digamma"):
        exported(model, tmp_path)
    assert (tmp_path / "model.onnx").read_bytes() == b"old"


def test_non_finite_weights_are_refused(tmp_path):
    model = small()
    model.set_weights([weight * np.nan for weight in model.get_weights()])
    with pytest.raises(UsageError, match="NaN in Keras"):
        exported(model, tmp_path)


@pytest.mark.parametrize("shape", ["1, 1, n, 2", "1, n, 2", "n, 2"])
def test_axes_that_the_converter_left_on_an_output_are_taken_off(shape):
    text = f"main (float[{shape}] x) => (float[{shape}] y) {{ y = Neg(x) }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    drop_added_axes(model.graph, model.graph.output[0], 2)
    onnx.checker.check_model(model, full_check=True)
    values = np.arange(6, dtype="float32").reshape(3, 2)
    [result] = Backend.prepare(model).run([values.reshape((1,) * (shape.count(",") - 1) + (3, 2))])
    assert result.tolist() == (-values).tolist()
