"""Ignored labels count neither in an accuracy nor in the weight of a batch."""

import functools

import numpy as np
import pytest

import minilow.functions as F
import minilow.links as L
from minilow.iterators import SerialIterator
from minilow.training.extensions import Evaluator


def evaluated(model, y, t, batch, device=-1):
    return Evaluator(SerialIterator(list(zip(y, t)), batch, False, False), model, device=device)()


@pytest.mark.parametrize("batch", [1, 2, 3, 4])
@pytest.mark.parametrize(
    "label, lossfun",
    [
        (-1, F.softmax_cross_entropy),
        (-1, lambda y, t: 2 * F.softmax_cross_entropy(y, t)),
        (0, functools.partial(F.softmax_cross_entropy, ignore_label=0)),
        (0, lambda y, t: 2 * F.softmax_cross_entropy(y, t, ignore_label=0)),
        (9, lambda y, t: F.softmax_cross_entropy(y, t, ignore_label=9)),
    ],
)
def test_right_answers_give_an_accuracy_of_one(label, lossfun, batch):
    y, t = np.eye(4, dtype=np.float32)[[1, 2, 3, 3]], np.int32([1, 2, 3, label])
    assert evaluated(L.Classifier(lambda x: x, lossfun), y, t, batch)["main/accuracy"] == 1


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("batch", [1, 3, 7])
def test_means_over_padded_sequences_do_not_depend_on_the_batch(batch, normalize, device):
    rng = np.random.default_rng(0)
    y, t = rng.normal(size=(7, 3, 5)).astype(np.float32), rng.integers(-1, 3, (7, 5), np.int32)
    t[2] = -1
    lossfun = functools.partial(F.softmax_cross_entropy, normalize=normalize)
    means = evaluated(L.Classifier(lambda x: x, lossfun).to_device(device), y, t, batch, device)
    assert means == pytest.approx(
        {"main/loss": lossfun(y, t).item(), "main/accuracy": F.accuracy(y, t, -1).item()}
    )


def test_with_every_label_ignored_the_means_are_zero():
    means = evaluated(L.Classifier(lambda x: x), np.eye(2, dtype=np.float32), np.int32([-1, -1]), 1)
    assert means == {"main/loss": 0, "main/accuracy": 0}


def test_a_loss_that_ignores_no_label_leaves_every_label_in_the_accuracy():
    model = L.Classifier(lambda x: x, lambda y, t: F.sum(y))
    assert evaluated(model, np.eye(2, dtype=np.float32), np.int32([0, -1]), 2)["main/accuracy"] == 0.5
