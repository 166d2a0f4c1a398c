import io
import threading

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
from minilow import Sequential, Variable, cuda, inference
from minilow.core.operators import Multiply
from minilow.function_hooks import TimerHook

X = np.ones((2, 3), np.float32)


class Links(minilow.LinkHook):
    def __init__(self):
        self.seen = []

    def added(self, link):
        self.seen.append(("added", link))

    def deleted(self, link):
        self.seen.append(("deleted", link))

    def forward_preprocess(self, args):
        self.seen.append(("before", args.link, args.forward_name, args.args, args.kwargs))

    def forward_postprocess(self, args):
        self.seen.append(("after", args.link, args.out))


class Functions(minilow.FunctionHook):
    def __init__(self):
        self.seen = []

    def forward_preprocess(self, function, in_data):
        self.seen.append(("forward", function.label, len(in_data)))

    def backward_postprocess(self, function, in_data, out_grad):
        self.seen.append(("backward", function.label, [x is not None for x in in_data], out_grad[0].shape))


def test_a_hook_on_one_link():
    layer, hook = L.Linear(3, 2), Links()
    assert layer.add_hook(hook) is layer and layer.local_link_hooks == {"LinkHook": hook}
    y = layer(X, n_batch_axes=1)
    L.Linear(3, 2)(X)
    layer.delete_hook("LinkHook")
    layer(X)
    before = ("before", layer, "forward", (X,), {"n_batch_axes": 1})
    assert hook.seen == [("added", layer), before, ("after", layer, y), ("deleted", layer)]


def test_a_with_block_watches_every_link_of_its_thread():
    model = Sequential(L.Linear(3, 2), F.relu, L.ActivationBinarizer())
    with Links() as hook:
        model(X)
        (other := threading.Thread(target=model, args=(X,))).start()
        other.join()
    model(X)
    order = [("before", model), ("before", model[0]), ("after", model[0]), ("before", model[2])]
    order += [("after", model[2]), ("after", model)]
    assert [entry[:2] for entry in hook.seen] == [("added", None), *order, ("deleted", None)]


def test_a_links_hook_is_not_saved_and_does_not_see_freezing():
    layer = L.Linear(3, 2).add_hook(hook := Links())
    inference.freeze(layer, X)
    assert hook.seen == [("added", layer)]
    assert sorted(minilow.serializers.collect(layer.serialize)) == ["W", "b"]


def test_function_hooks_see_both_passes(device):
    x = Variable(cuda.to_device(device, X))
    (multiply := Multiply()).add_hook(own := Functions(), "own")
    with Functions() as hook:
        F.sum(multiply(x, x.array)).backward()
    forward, backward = ("forward", "Multiply", 2), ("backward", "Multiply", [False, True], (2, 3))
    assert hook.seen == [forward, ("forward", "Sum", 1), ("backward", "Sum", [False], ()), backward]
    assert own.seen == [forward, backward]
    multiply.delete_hook("own")
    multiply(x, x)
    assert len(own.seen) == 2


def test_mistakes_are_named():
    layer = L.Linear(3, 2).add_hook(Links())
    with pytest.raises(KeyError, match="LinkHook already"):
        layer.add_hook(Links())
    with pytest.raises(KeyError, match="no hook named other"):
        layer.delete_hook("other")
    with pytest.raises(TypeError, match="must be a LinkHook"):
        layer.add_hook(Functions())
    with Functions(), pytest.raises(KeyError, match="FunctionHook already"):
        Functions().__enter__()


class Outer(minilow.Function):
    def forward(self, inputs):
        with pytest.raises(TypeError):
            F.exp(np.ones(1, int))
        return (F.tanh(inputs[0]).array,)


def test_the_timer_counts_a_nested_function_once(device):
    x = Variable(cuda.to_device(device, X))
    with TimerHook() as timer:
        F.sum(F.tanh(x)).backward()
        Outer()(x)
    labels, seconds = zip(*timer.call_history)
    assert labels == ("Tanh", "Sum", "Sum", "Tanh", "Tanh", "Outer")
    assert timer.total_time() == pytest.approx(sum(seconds) - seconds[4])
    assert timer.summary()["Sum"] == {"elapsed_time": seconds[1] + seconds[2], "occurrence": 2}


@pytest.mark.parametrize(
    ("unit", "times"),
    [("auto", ["2.00ms", "0.01ms"]), ("auto_foreach", ["2.00ms", "10.00us"]), ("sec", ["0.00sec"] * 2)],
)
def test_the_timers_report(unit, times):
    timer = TimerHook()
    timer.call_history = [("A", 1e-3), ("B", 1e-5), ("A", 1e-3)]
    timer.print_report(unit, file := io.StringIO())
    rows = [line.split() for line in file.getvalue().splitlines()]
    assert rows == [["FunctionName", "ElapsedTime", "Occurrence"], ["A", times[0], "2"], ["B", times[1], "1"]]


def test_the_timer_goes_on_after_a_function_that_raised():
    with TimerHook() as timer:
        with pytest.raises(ValueError):
            F.reshape(X, (7, 7))
        F.tanh(F.relu(X))
    assert timer.total_time() == pytest.approx(sum(seconds for _, seconds in timer.call_history))


def test_a_hook_may_hold_an_open_file(tmp_path):
    with open(tmp_path / "log", "w") as file:
        layer = L.Linear(3, 2).add_hook(hook := minilow.LinkHook())
        hook.file = file
        assert layer.copy("copy").local_link_hooks["LinkHook"].file is file
        assert inference.freeze(layer, X)(X).shape == (2, 2)
