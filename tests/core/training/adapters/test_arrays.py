import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf

from tfrobust import FaultLog, FaultPolicy
from tfrobust.core.training.run import batches_of
from tfrobust.faults import Accountant

FORMS = {
    "strings": tf.strings.as_string,
    "ragged": tf.RaggedTensor.from_tensor,
    "sparse": tf.sparse.from_dense,
    "scipy": scipy.sparse.csr_matrix,
    "pandas": pd.DataFrame,
}
X = np.arange(12, dtype="float32").reshape(6, 2)


def adapter_of(x, y):
    account = Accountant(FaultPolicy(), FaultLog(echo=False)).account("training")
    return batches_of((x, y, None), account, batch_size=2).adapter


@pytest.mark.parametrize("form", FORMS)
def test_other_values_of_the_same_shape_are_other_data(form):
    first, same, other = (adapter_of(FORMS[form](x), None) for x in (X, X.copy(), X + 1))
    assert first.identity() == same.identity() != other.identity()


@pytest.mark.parametrize("form", ["ragged", "sparse", "scipy"])
def test_targets_that_are_not_dense_have_no_labels(form):
    assert [labels for _, labels in adapter_of(X, FORMS[form](X)).account.census()] == [()] * 6
