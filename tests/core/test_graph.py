import gc
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import minilow
from minilow import Variable
from minilow.core.operators import Add
from minilow.functions.activations import tanh
from minilow.functions.shapes import split_axis

# In a process of its own, because running out of C stack would end the whole test run.
DEEP = """
import gc, sys, threading, weakref
import numpy as np
from minilow import Variable

def run():
    x = Variable(np.ones(1))
    y = -x
    first = weakref.ref(y.creator)
    for _ in range(199_999):
        y = -y
    y.backward()
    del y
    print(x.grad.item(), first())

gc.disable()
if sys.argv[1] == "thread":
    threading.stack_size(512 * 1024)
    threading.Thread(target=run).start()
else:
    run()
"""


@pytest.fixture(autouse=True)
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("where", ["main", "thread"])
def test_a_deep_graph_runs_and_is_freed(where):
    folder = Path(minilow.__file__).parents[1]
    result = subprocess.run([sys.executable, "-c", DEEP, where], capture_output=True, text=True, cwd=folder)
    assert (result.returncode, result.stdout) == (0, "1.0 None\n"), result.stderr


def test_arrays_that_backward_does_not_need_are_freed():
    x = Variable(np.ones(1))
    scaled = x * 2
    summed = scaled * 3 + x
    squashed = tanh(summed)
    y = -squashed
    arrays = [weakref.ref(v.array) for v in (scaled, summed, squashed)]
    del scaled, summed, squashed
    assert [ref() is not None for ref in arrays] == [False, False, True]
    y.backward()
    assert x.grad.item() == pytest.approx(-7 / np.cosh(7) ** 2)
    del y
    assert arrays[2]() is None


def test_inner_gradients_are_freed_during_the_pass():
    made, alive = [], []

    class Watched(Add):
        def backward(self, inputs, grad_outputs):
            alive.append(sum(ref() is not None for ref in made))
            g = grad_outputs[0].copy()
            made.append(weakref.ref(g))
            return g, None

    y = Variable(np.ones(1))
    for _ in range(20):
        y = Watched()(y, np.ones(1))
    y.backward()
    assert len(alive) == 20 and max(alive) <= 2


def test_each_function_runs_once_however_many_paths_lead_to_it():
    x = y = Variable(np.ones(1))
    for _ in range(50):
        y = y + y * 1
    y.backward()
    assert x.grad.item() == 2**50


def test_several_outputs_with_one_discarded():
    x = Variable(np.array([1.0, 2.0, 3.0]))
    first, middle, last = split_axis(x, 3, 0)
    del middle
    (first * (last * last)).backward()
    assert x.grad.tolist() == [9, 0, 6]


def test_backward_twice_through_one_graph():
    x = Variable(np.array(3.0))
    y = x * x
    y.backward()
    y.backward()
    assert x.grad == 12


def test_unchain_backward_cuts_and_frees_the_past():
    w = Variable(np.array(1.0))
    early = h = w * 2
    for _ in range(5000):
        h = h * w
    last = weakref.ref(h.creator)
    (h * 1).unchain_backward()
    assert last() is None and h.creator is None and early.creator is None
    (h * w).backward()
    assert w.grad == 2


def test_unchain_cuts_one_variable():
    x = Variable(np.array(2.0))
    early = x * x
    h = early * x
    h.unchain()
    (h * x).backward()
    assert x.grad == 8 and early.creator is not None


def test_truncated_backpropagation_keeps_memory_flat():
    w, h, functions = Variable(np.ones(1)), np.ones(1), weakref.WeakSet()
    for step in range(1, 1001):
        h = tanh(w * h)
        functions.add(h.creator)
        if step % 35 == 0:
            h.backward()
            h.unchain_backward()
        assert len(functions) <= 35


def test_an_update_frees_each_function_once_it_has_run():
    made, alive = [], []

    class Watched(minilow.Function):
        def forward(self, inputs):
            made.append(weakref.ref(self))
            return (inputs[0] * 2,)

        def backward(self, inputs, grad_outputs):
            alive.append(sum(function() is not None for function in made))
            return (grad_outputs[0] * 2,)

    link = minilow.Link()
    link.W = minilow.Parameter(np.ones(1, np.float32))
    minilow.optimizers.SGD().setup(link).update(lambda: Watched()(Watched()(Watched()(Watched()(link.W)))))
    assert alive == [4, 3, 2, 1] and link.W.grad == 16
