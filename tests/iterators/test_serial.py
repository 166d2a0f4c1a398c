import numpy as np
import pytest

import minilow
from minilow.iterators import SerialIterator, concat_examples


def test_batches_run_over_the_end_of_an_epoch():
    it = SerialIterator(range(5), 2, shuffle=False)
    assert it.previous_epoch_detail is None
    seen = [(it.next(), it.is_new_epoch, it.epoch_detail) for _ in range(3)]
    assert seen == [([0, 1], False, 0.4), ([2, 3], False, 0.8), ([4, 0], True, 1.2)]
    big = SerialIterator(range(2), 5, shuffle=False)
    assert (next(big), big.epoch_detail) == ([0, 1, 0, 1, 0], 2.5)


def test_no_repeat_and_reset():
    it = SerialIterator(range(5), 2, repeat=False, shuffle=False)
    assert list(it) == [[0, 1], [2, 3], [4]] and it.epoch_detail == 1 and list(it) == []
    it.reset()
    assert len(list(it)) == 3 and list(SerialIterator([], 2, repeat=False)) == []


def test_shuffling_follows_the_seed():
    def epochs():
        minilow.random.seed(1)
        it = SerialIterator(range(20), 20)
        return next(it), next(it)

    first, second = epochs()
    assert (
        first != second and sorted(first) == sorted(second) == list(range(20)) and epochs() == (first, second)
    )


def test_order_sampler():
    it = SerialIterator("abc", 3, order_sampler=lambda order, position: order[::-1])
    assert ["".join(next(it)) for _ in range(2)] == ["cba", "abc"]
    with pytest.raises(ValueError, match="keep returning"):
        next(SerialIterator("abc", 3, order_sampler=lambda order, position: order[1:]))


@pytest.mark.parametrize("arguments", [([], 1), ([1], 0), ([1], 1, True, True, sorted), (iter([]), 1)])
def test_bad_input(arguments):
    with pytest.raises((TypeError, ValueError), match="must"):
        SerialIterator(*arguments)


def test_concat_examples():
    x, t = concat_examples([(np.ones(2, np.float16), np.int32(i)) for i in range(3)], -1)
    assert (x.shape, x.dtype, t.tolist(), t.dtype) == ((3, 2), np.float16, [0, 1, 2], np.int32)
    ragged = [{"x": np.ones(1)}, {"x": np.ones(2)}]
    assert concat_examples(ragged, padding=-1)["x"].tolist() == [[1, -1], [1, 1]]
    with pytest.raises(ValueError, match="one shape"):
        concat_examples(ragged)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x, -x), lambda x: {"x": x, "t": -x}])
def test_a_batch_transform_gets_arrays_and_the_batch_stays_a_list(wrap):
    it = SerialIterator(range(3), 2, False, False, batch_transform=lambda x: wrap(x + x.sum()))
    assert list(it) == [[wrap(1), wrap(2)], [wrap(4)]]


@pytest.mark.parametrize(
    "transform", [[], lambda x: None, lambda x: (x, x[1:]), np.sum, lambda x: x[:0], list]
)
def test_a_bad_batch_transform(transform):
    with pytest.raises((TypeError, ValueError), match="batch_transform must"):
        next(SerialIterator(range(3), 2, batch_transform=transform))
