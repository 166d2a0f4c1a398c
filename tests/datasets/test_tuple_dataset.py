import numpy as np
import pytest

from minilow.datasets import TupleDataset


def test_indexing_slicing_and_iteration():
    dataset = TupleDataset(np.arange(3), "abc")
    assert len(dataset) == 3
    assert dataset[-1] == (2, "c")
    assert dataset[1:] == [(1, "b"), (2, "c")]
    assert list(dataset) == dataset[:]


def test_an_index_array_gathers_each_part():
    x, t = TupleDataset(np.eye(3), np.arange(3))[np.array([2, 0])]
    assert x.tolist() == [[0, 0, 1], [1, 0, 0]] and t.tolist() == [2, 0]


@pytest.mark.parametrize("parts", [(), ([1, 2], [1])])
def test_lengths_must_agree(parts):
    with pytest.raises(ValueError, match="one length"):
        TupleDataset(*parts)
