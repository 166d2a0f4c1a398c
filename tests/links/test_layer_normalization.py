import numpy as np
import pytest

from minilow.links.layer_normalization import LayerNormalization


def test_the_size_comes_from_the_first_good_input():
    link = LayerNormalization(initial_gamma=2, initial_beta=1)
    with pytest.raises(ValueError, match="x must have shape"):
        link(np.ones(5, np.float32))
    assert repr(link) == "LayerNormalization(size=None, eps=1e-06)"
    np.testing.assert_allclose(link(np.float32([[0, 10]])).array, [[-1, 3]], rtol=1e-6)
    assert repr(link) == "LayerNormalization(size=2, eps=1e-06)"
    with pytest.raises(ValueError, match=r"got \(1, 3\), \(2,\)"):
        link(np.ones((1, 3), np.float32))
