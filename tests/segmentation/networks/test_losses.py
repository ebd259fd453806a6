import keras
import numpy as np
import pytest
import tensorflow as tf

from tfrobust.models import MeanIoU, create_loss
from tfrobust.serving import ConfusionMatrix

RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.normal(size=(2, 5, 6, 4)).astype("float32")
MASKS = RANDOM.choice([0, 1, 2, 255], size=(2, 5, 6)).astype("uint8")
WEIGHTS = np.array([1.0, 3.0, 0.5, 2.0])


def expected(term):
    labels = MASKS[MASKS != 255]
    probabilities = tf.nn.softmax(LOGITS[MASKS != 255]).numpy()
    right = probabilities[np.arange(len(labels)), labels]
    if term == "dice":
        scores = [
            (2 * right[labels == k].sum() + 1) / (probabilities[:, k].sum() + sum(labels == k) + 1)
            for k in range(3)
        ]
        return 1 - np.average(scores, weights=WEIGHTS[:3])
    focus = (1 - right) ** 2 if term == "focal" else 1
    return np.average(-focus * np.log(right), weights=WEIGHTS[labels])


def loss_named(name):
    return create_loss(name, num_classes=4, class_weights=WEIGHTS, ignore_index=255)


@pytest.fixture(scope="module", params=[True, False], ids=["cpu", "accelerator"])
def kernels(request):
    """The sums are made in one way on a CPU, and in another on a GPU or TPU."""
    with pytest.MonkeyPatch.context() as patch:
        for module in "losses", "metrics":
            patch.setattr(f"tfrobust.segmentation.networks.{module}.on_cpu", lambda: request.param)
        yield


@pytest.fixture(scope="module", params=[False, True], ids=["graph", "xla"])
def with_gradients(request, kernels):
    losses = [loss_named(name) for name in ("cross_entropy", "focal", "dice")]

    @tf.function(jit_compile=request.param)
    def compute(masks, logits):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(logits)
            values = [loss(masks, logits) for loss in losses]
        return [(value, tape.gradient(value, logits)) for value in values]

    return lambda masks: compute(tf.constant(masks, tf.float32), tf.constant(LOGITS))


def test_values_and_ignored_pixels(with_gradients):
    terms = ("cross_entropy", "focal", "dice")
    for term, (value, gradient) in zip(terms, with_gradients(MASKS), strict=True):
        assert float(value) == pytest.approx(expected(term), rel=1e-5)
        np.testing.assert_array_equal(gradient.numpy().any(axis=-1), MASKS != 255)


def test_an_ignored_batch_has_no_loss_or_gradient(with_gradients):
    for value, gradient in with_gradients(np.full_like(MASKS, 255)):
        assert value == 0 and not gradient.numpy().any()


@pytest.mark.parametrize("label", [4, -1, 254, 1.5, np.nan])
def test_a_stray_label_is_never_dropped(with_gradients, label):
    masks = MASKS.astype("float32")
    masks[0, 0, 0] = label
    for value, gradient in with_gradients(masks):
        assert np.isnan(value) and np.isnan(gradient).any()


def test_sums_survive_serialisation_and_take_a_channel_axis():
    stored = keras.saving.serialize_keras_object(loss_named("focal + 0.5*dice"))
    value = keras.saving.deserialize_keras_object(stored)(MASKS[..., None], LOGITS)
    assert float(value) == pytest.approx(expected("focal") + expected("dice") / 2, rel=1e-5)


def test_sample_weights():
    loss, masks = create_loss("cross_entropy", num_classes=4), MASKS % 4
    weighted = loss(masks, LOGITS, sample_weight=np.array([2.0, 0.0]))
    assert float(weighted) == pytest.approx(float(loss(masks[:1], LOGITS[:1])), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dice+iou", {}, "cross_entropy, dice, focal"),
        ("x*dice", {}, "no loss 'x"),
        ("dice", {"class_weights": [1]}, "1 class weights for 4"),
        ("dice", {"class_weights": [1, 1, -1, 1]}, "0 or more"),
    ],
)
def test_bad_arguments(name, options, message):
    with pytest.raises(ValueError, match=message):
        create_loss(name, num_classes=4, **options)


def test_logits_that_do_not_fit():
    with pytest.raises(ValueError, match="gives 3 logits"):
        loss_named("dice")(MASKS, LOGITS[..., :3])
    unknown_size = tf.function(
        loss_named("dice"), input_signature=[tf.TensorSpec([None] * n) for n in (3, 4)]
    )
    for masks in MASKS.transpose(0, 2, 1), MASKS[:, :1]:
        with pytest.raises(tf.errors.InvalidArgumentError):
            unknown_size(masks.astype("float32"), LOGITS)


def test_the_metric_agrees_with_the_final_scores(kernels):
    metric, matrix = MeanIoU(4, ignore_index=255), ConfusionMatrix("abcd", ignore_index=255)
    logits = LOGITS - [0, 0, 0, 99]
    for mask, logit in zip(MASKS, logits, strict=True):
        metric.update_state(mask[None], logit[None])
        matrix.add(mask, logit.argmax(-1))
    metric.update_state(MASKS, logits, sample_weight=np.zeros(2))
    np.testing.assert_array_equal(metric.confusion_matrix, matrix.counts)
    assert float(metric.result()) == pytest.approx(matrix.to_metrics()["mean_iou"])
    metric.reset_state()
    assert metric.result() == 0


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.sampled(2)
def test_half_precision_logits_lose_nothing_in_the_sums(kernels, dtype):
    """There are more pixels than float16 can count, and labels that bfloat16 cannot tell apart."""
    masks = RANDOM.choice([0, 257, 258, 65535], (1, 280, 260), p=[0.97, 0.01, 0.01, 0.01])
    logits = tf.cast(tf.one_hot(masks % 2 * 257, 259) * 4, dtype)
    results = []
    for policy, given in ("float32", tf.cast(logits, "float32")), (f"mixed_{dtype}", logits):
        keras.mixed_precision.set_global_policy(policy)
        try:
            loss = create_loss("focal+dice", num_classes=259, ignore_index=65535)
            metric = MeanIoU(259, ignore_index=65535)
            results.append([float(each(masks.astype("uint16"), given)) for each in (loss, metric)])
        finally:
            keras.mixed_precision.set_global_policy("float32")
        assert metric.confusion_matrix[0, 0] == np.sum(masks == 0)
        assert [variable.dtype for variable in metric.variables] == ["float32"]
    assert results[0] == results[1] and np.isfinite(results).all()
