import numpy as np

from minilow.gradient_check import check_backward
from minilow.links.embed_id import EmbedID


def test_lookup_and_gradient():
    link, ids = EmbedID(3, 2, np.arange(6).reshape(3, 2), ignore_label=0), np.array([2, 0, 2], np.uint8)
    assert link(ids).array.tolist() == [[4, 5], [0, 0], [4, 5]] and link(ids).dtype == np.float32
    check_backward(link, ids, None, link.W, dtype=np.float64)
    assert repr(link) == "EmbedID(in_size=3, out_size=2, ignore_label=0)"


def test_the_default_is_a_standard_gaussian():
    assert abs(EmbedID(100, 100).W.array.std() - 1) < 0.03
