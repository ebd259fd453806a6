"""Many variables are saved, put back and measured together."""

import numpy as np
import pytest
import tensorflow as tf

from tfrobust.core.training.step.snapshot import Snapshot
from tfrobust.core.training.step.totals import totals_of


def test_a_snapshot_undoes_a_function_that_raises_half_way():
    variables = [tf.Variable(np.full((n % 3, 2), n, ("f4", "i8")[n % 2])) for n in range(70)]
    growing = tf.Variable([1.0], shape=[None])
    snapshot, before = Snapshot([*variables, growing]), [each.numpy() for each in variables]

    @tf.function(autograph=False)
    def step(number):
        with tf.control_dependencies(snapshot.save()):
            done = [each.assign_add(tf.ones_like(each)) for each in variables]
            done.append(growing.assign([2.0, 3.0]))
        with tf.control_dependencies(done):
            return tf.debugging.check_numerics(number, "half-way")

    snapshot.expect_save()
    with pytest.raises(tf.errors.InvalidArgumentError):
        step(tf.constant(np.nan))
    assert snapshot.has_saved() and variables[-2].numpy().min() == 69
    snapshot.restore()
    np.testing.assert_equal([each.numpy() for each in variables], before)
    assert growing.numpy().tolist() == [1]


def test_each_tensor_has_its_own_total_in_its_own_place():
    shapes = [(2,), (), (5000,), (2,), (0,), (2, 2), (), (2,), (5000,)]
    values = [np.full(shape, -n - 1, "f8" if n == 7 else "f2") for n, shape in enumerate(shapes)]
    values[3][1] = np.nan
    totals = totals_of(tf.abs, [(tf.constant(each),) for each in values])
    np.testing.assert_equal(totals.numpy(), [np.abs(each).sum(dtype="f8") for each in values])
    assert totals_of(tf.abs, []).shape == (0,)
