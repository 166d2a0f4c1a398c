import weakref

import numpy as np
import pytest

from minilow import Variable
from minilow.functions.losses import mean_squared_error
from minilow.links import classifier
from minilow.links.classifier import Classifier
from minilow.links.layer_normalization import LayerNormalization

X, T = np.array([[0, 1], [1, 0]], np.float32), np.array([1, 1], np.int32)


@pytest.fixture
def reported(monkeypatch):
    values = {}

    def report(new, observer):
        values.update({name: (value.item(), observer) for name, value in new.items()})

    monkeypatch.setattr(classifier, "report", report)
    return values


def test_it_reports_and_trains_the_predictor(reported):
    model = Classifier(LayerNormalization())
    loss = model(X, T)
    assert loss is model.loss and loss.item() == pytest.approx(np.log(2 * np.cosh(1)), rel=1e-5)
    assert reported == {"loss": (loss.item(), model), "accuracy": (0.5, model)}
    loss.backward()
    assert dict(model.namedparams())["/predictor/beta"].grad.any()


@pytest.mark.parametrize(("key", "args", "kwargs"), [(0, (2 * X, X), {"k": 3}), ("t", (X, 3), {"t": 2 * X})])
def test_another_loss_and_label_key(reported, key, args, kwargs):
    model = Classifier(lambda x, k: x * k, mean_squared_error, label_key=key)
    model.compute_accuracy = False
    assert model(*args, **kwargs).item() == 0.5 and list(reported) == ["loss"]


@pytest.mark.parametrize("key", [2, "t"])
def test_missing_labels(key):
    with pytest.raises(ValueError, match=f"labels must be argument {key!r}"):
        Classifier(abs, label_key=key)(X, T)


def test_the_last_graph_is_freed_before_the_next_is_built():
    functions = weakref.WeakSet()

    def predictor(x):
        assert not functions
        y = Variable(x) * 2
        functions.add(y.creator)
        return y

    model = Classifier(predictor)
    for _ in range(2):
        model(X, T)
        assert len(functions) == 1
