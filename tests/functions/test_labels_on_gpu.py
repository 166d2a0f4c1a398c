"""A GPU cannot raise for a label out of range without a wait, so it gives NaN."""

import numpy as np
import pytest

from minilow import cuda
from minilow.functions.embedding import embed_id
from minilow.functions.losses import sigmoid_cross_entropy, softmax_cross_entropy


@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: softmax_cross_entropy(x, t, reduce="no"),
        lambda x, t: sigmoid_cross_entropy(x[:, 0], t, reduce="no"),
        lambda x, t: embed_id(t, x, ignore_label=-1)[:, 0],
    ],
)
def test_only_labels_out_of_range_give_nan(gpu, function):
    x, t = cuda.to_gpu((np.ones((4, 2), np.float32), np.array([1, -1, 4, -2], np.int32)))
    with gpu.no_sync():
        y = function(x, t)
    y = cuda.to_cpu(y.array)
    assert y[0] > 0 and y[1] == 0 and np.isnan(y[2:]).all()


def test_the_mean_loss_shows_it(gpu):
    x, t = cuda.to_gpu((np.ones((2, 3), np.float32), np.array([0, 3], np.int32)))
    assert np.isnan(softmax_cross_entropy(x, t).item())
