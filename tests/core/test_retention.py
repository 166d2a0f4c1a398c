"""Backward gives the gradient of what forward computed, or raises, whatever changed in between."""

import io
import tracemalloc

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
from minilow import Precision, Sequential, Variable, cuda, optimizers, serializers
from tests.inference.models import normal


class Stashing(minilow.Function):
    """A user's function that keeps an input in an attribute of its own."""

    def forward(self, inputs):
        self.x = inputs[0]
        return (inputs[0] * inputs[1],)

    def backward(self, inputs, grad_outputs):
        return None, grad_outputs[0] * self.x


def weighted(function):
    """Return a link that computes `function(x, W)`."""
    link = minilow.Link()
    link.W = minilow.Parameter(normal(4, 6))
    link.forward = lambda x: function(x, link.W)
    return link


FLOATS, IMAGES = normal(3, 4, 6), normal(3, 2, 3, 4, 4)
IDS = np.int32([[0, 1, 2, 3], [3, 3, 1, 0], [2, 0, 0, 1]])
# A link, and three batches.
CASES = {
    "linear": (lambda: L.Linear(6, 2), FLOATS),
    "flattening linear": (lambda: L.Linear(48, 2), IMAGES),
    "views of views": (lambda: Sequential(lambda x: F.transpose(x)[1:], F.identity, L.Linear(4, 2)), FLOATS),
    "large": (lambda: L.Linear(200, 30), normal(3, 50, 200)),
    "binary weights": (lambda: L.BinaryLinear(6, 2, binarize_input=False), FLOATS),
    "integers": (lambda: L.Linear(6, 2, precision=Precision.integer()), FLOATS),
    "convolution": (lambda: L.Convolution2D(3, 4, 3), IMAGES),
    "batch norm": (lambda: L.BatchNormalization(6), FLOATS),
    "layer norm": (lambda: L.LayerNormalization(6), FLOATS),
    "prelu": (lambda: L.PReLU(), FLOATS),
    "recurrent": (lambda: Sequential(lambda x: F.expand_dims(x, 1), L.RNN(6, 2), lambda y, _: y), FLOATS),
    "product": (lambda: weighted(lambda x, W: W * x), FLOATS),
    "own function": (lambda: weighted(lambda x, W: Stashing()(x, W)), FLOATS),
    "mask": (lambda: weighted(lambda x, W: F.where(x, W, 2 * W)), FLOATS > 0),
    "embedding": (lambda: L.EmbedID(4, 2), IDS),
    "index": (lambda: weighted(lambda ids, W: W[ids] * normal(4, 1)), IDS),
    "labels": (lambda: weighted(lambda t, W: F.softmax_cross_entropy(W, t)), IDS.astype(np.int64)),
    "selection": (lambda: weighted(lambda t, W: F.select_item(W, t)), IDS.astype(np.int64)),
}


@pytest.mark.parametrize("given", [lambda buffer: buffer, Variable], ids=["array", "Variable"])
@pytest.mark.parametrize("name", CASES)
def test_a_refilled_buffer_gives_the_true_gradient(name, given, device):
    make, batches = CASES[name]
    if name == "index" and device >= 0:
        pytest.skip("its weights are on the host")
    link, batches = make().to_device(device), cuda.to_device(device, batches)
    link(batches[0])
    buffer, gradients = batches[0].copy(), []

    def refilled(x):
        buffer[...] = x
        return buffer

    for feed in (lambda x: x.copy(), refilled):
        link.cleargrads()
        sum(F.sum(F.sin(link(given(feed(x))))) for x in batches).backward()
        gradients.append(cuda.to_cpu([param.grad for param in link.params()]))
    np.testing.assert_equal(*gradients)


def test_a_very_large_input_is_copied_unless_it_wants_a_gradient():
    layer, buffer = L.Linear(1024, 1), np.zeros((512, 1024), np.float32)
    buffer[3, 5] = 1
    copied, stamped = F.sum(layer(buffer)), F.sum(layer(Variable(buffer)))
    buffer[3, 5], buffer[4, 5] = 0, 1
    with pytest.raises(RuntimeError, match=r"\(512, 1024\) that Linear got has been overwritten"):
        stamped.backward()
    buffer[...] = 7
    copied.backward()
    assert np.flatnonzero(layer.W.grad).tolist() == [5]


@pytest.mark.parametrize("table", [normal(500, 500), np.broadcast_to(normal(500), (500, 500))])
def test_a_table_that_a_loop_reads_is_held_once(table):
    h = Variable(normal(500, 1))
    tracemalloc.start()
    for _ in range(30):
        h = F.tanh(F.matmul(table, h))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < (1.5 if table.flags.owndata else 0.5) * table.nbytes


def reloading(model):
    serializers.save_npz(file := io.BytesIO(), model.copy("init"))
    serializers.load_npz(file, model)


def by_hand(model):
    for param in model.params():
        param.array -= 0.5


def by_its_rule(model):
    model[1].W.zerograd()
    model[1].W.update_rule.update(model[1].W)


CHANGES = {
    "load": reloading,
    "copyparams": lambda model: model.copyparams(model.copy("init")),
    "by hand": by_hand,
    "rule": by_its_rule,
}


@pytest.mark.parametrize("change", ["update", *CHANGES])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_change_of_a_parameter_before_backward_is_named(change, dtype, device):
    start = minilow.initializers.Normal(1, dtype)
    model = Sequential(L.Linear(6, 3, initialW=start), L.Linear(3, 2, initialW=start)).to_device(device)
    optimizer, x = optimizers.Adam().setup(model), cuda.to_device(device, FLOATS[0].astype(dtype))
    loss = F.sum(model(x))
    CHANGES.get(change, lambda model: optimizer.update(lambda: F.sum(model(x) ** 2)))(model)
    model.cleargrads()
    with pytest.raises(RuntimeError, match="the parameter /1/W has changed since Linear used it"):
        loss.backward()
    assert all(param.grad is None for param in model.params())
    F.sum(model(x)).backward()


@pytest.mark.parametrize("use", [F.linear, lambda x, W: x @ W.T])
def test_a_write_into_a_large_parameter_is_named(use):
    W = minilow.Parameter(normal(100, 100), name="W")
    loss = F.sum(use(Variable(normal(2, 100)), W))
    W.array[...] = 0
    with pytest.raises(RuntimeError, match="the parameter W has changed"):
        loss.backward()


@pytest.mark.parametrize("replace", [False, True])
def test_a_write_into_a_small_parameter_or_a_new_array_does_no_harm(replace):
    W, x = minilow.Parameter(normal(3, 4)), Variable(normal(2, 4))
    loss = F.sum(F.linear(x, W))
    if replace:
        W.array = 0 * W.array
    else:
        W.array[1, 1] = 5
    loss.backward()
    np.testing.assert_allclose(x.grad[0], normal(3, 4).sum(axis=0), rtol=1e-6)


def test_updates_of_other_parameters_do_no_harm():
    generator, critic = L.Linear(6, 6), L.Linear(6, 1)
    of_generator, of_critic = (optimizers.SGD().setup(link) for link in (generator, critic))
    generator.b.update_enabled = False
    fake, before = generator(FLOATS[0]), generator.W.array.copy()
    of_critic.update(lambda: F.sum(critic(fake)))
    of_generator.update(lambda: -F.sum(critic(fake)))
    assert (generator.W.array != before).all()


@pytest.mark.parametrize("make", [lambda: L.RNN(6, 2, 2), lambda: L.BFPLSTMCell(6, 2)])
def test_unchaining_the_loss_cuts_a_state_that_it_was_not_computed_from(make):
    link, state, losses = make(), None, []
    optimizer = optimizers.SGD(0.1).setup(link)
    for _ in range(3):
        if isinstance(link, L.RNN):
            y, state = link(FLOATS, state)
        else:
            y, _ = state = link(FLOATS[0], state)
        losses.append(F.sum(y))
        optimizer.update(lambda: losses[-1])
        losses[-1].unchain_backward()
    assert losses[-1].item() < losses[0].item()


def test_gradients_at_different_loss_scales_add_up():
    W = minilow.Parameter(np.float32([1]))
    link = minilow.Link()
    link.W = W
    F.sum(2 * W).backward(loss_scale=64)
    F.sum(3 * W).backward()
    optimizers.SGD(1).setup(link).update()
    assert W.item() == -4


def test_an_update_through_a_sharing_copy_is_noticed():
    link, x = L.Linear(128, 128), Variable(np.ones((1, 128), np.float32))
    y = F.sum(link.copy()(x))
    link.W.grad = np.zeros_like(link.W.array)
    link.W.grad[1, 1] = 1
    minilow.optimizers.SGD(1).setup(link).update()
    with pytest.raises(RuntimeError, match="has changed since"):
        y.backward()


def test_a_constant_view_of_a_parameter_keeps_the_values_of_forward():
    W, x = minilow.Parameter(np.ones((3, 2), np.float32)), Variable(np.ones((1, 2), np.float32))
    with minilow.no_backprop_mode():
        view = W.T
    y = F.sum(x @ view)
    W.array -= 5
    y.backward()
    assert x.grad.tolist() == [[3, 3]]


def test_any_write_under_a_view_of_a_small_parameter_is_noticed():
    W, x = minilow.Parameter(np.ones((10, 10), np.float32)), Variable(np.ones((1, 10), np.float32))
    y = F.sum(F.matmul(x, W.T))
    W.array[0, 1] = 100
    with pytest.raises(RuntimeError, match="has changed since"):
        y.backward()
