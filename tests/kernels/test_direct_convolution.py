"""Float convolutions on minilow's own threads."""

import numpy as np
import pytest

from minilow.kernels.conv.convolution import Convolution
from minilow.kernels.layout import channels_first, channels_last
from minilow.kernels.operand import FloatMatrix
from minilow.kernels.window import Window
from tests.support import naive
from tests.support.families import using
from tests.support.kernel_cases import normal


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((2, 3, 61, 50), (20, 3, 7, 7), {"stride": 2, "pad": 3}),
        ((5, 140, 7, 6), (70, 140, 1, 1), {}),
        ((3, 33, 9, 8), (40, 33, 1, 1), {"stride": 2}),
        ((2, 40, 25, 26), (17, 40, 3, 3), {"stride": 2, "pad": 1, "cover_all": True}),
        ((2, 12, 9, 9), (6, 4, 3, 2), {"pad": 1, "groups": 3, "pad_value": -1}),
        ((1, 9, 6, 5), (5, 9, 3, 3), {"pad": 40, "dilate": 39, "stride": (1, 3)}),
    ],
)
def test_follows_the_definition_at_any_thread_count(x_shape, w_shape, options):
    rng, get, results = np.random.default_rng(0), options.get, []
    geometry = get("stride", 1), get("pad", 0), get("dilate", 1), get("cover_all", False)
    conv = Convolution(
        Window.make(x_shape[2:], w_shape[2:], *geometry), get("groups", 1), get("pad_value", 0)
    )
    arrays = normal(rng, *x_shape), normal(rng, *w_shape), normal(rng, w_shape[0])
    gradient = normal(rng, x_shape[0], w_shape[0], *conv.window.out_size)
    x, w, g = (FloatMatrix(channels_last(array)) for array in (*arrays[:2], gradient))
    for threads in (1, 3):
        with using(threads=threads):
            y, kernel = conv.forward(x, w, "pool", arrays[2])
            results.append((y, conv.input_gradient(g, w, "pool"), conv.weight_gradient(g, x, "pool")))
    assert kernel == "fma"
    expected = naive.convolution(*arrays, **options), *naive.convolution(*arrays, g=gradient, **options)
    for alone, shared, wanted in zip(*results, expected):
        np.testing.assert_array_equal(alone, shared)
        naive.assert_close(channels_first(alone), wanted, 3e-6)
