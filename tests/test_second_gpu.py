"""The CPU-versus-GPU cases once more, on the emulator's device 1 while device 0 is current."""

import copy

import numpy as np
import pytest

import minilow
from minilow import Link, Sequential, Variable, cuda, gradient_check, inference, kernels, serializers
from minilow import functions as F
from minilow import links as L
from minilow.iterators import concat_examples
from minilow.utils import conv
from tests.functions import test_on_gpu as functions
from tests.links import test_on_gpu as links
from tests.optimizers import test_on_gpu as optimizers
from tests.support import devices

X = np.random.default_rng(0).standard_normal((4, 37), np.float32)
LINKS = [
    *links.CASES,
    (lambda: L.BatchNormalization(37, use_gamma=False, use_beta=False), links.ROWS),
    (lambda: L.BatchNormalization(axis=0), links.ROWS),
    (lambda: L.Linear(37, 4, precision=minilow.Precision(input=L.ActivationBinarizer())), links.ROWS),
    (lambda: L.RNN(5, 4), (0, 2, 5)),
]


@pytest.fixture(autouse=True)
def device_0_is_current(emulated):
    yield
    assert cuda.gpu_number() == 0


def assert_same(got, expected, name=""):
    devices.assert_same(got, expected, name)
    assert got is None or got.device.id == 1, f"{name} is on device 0"


@pytest.mark.parametrize("case", functions.CASES, ids=str)
def test_functions(case):
    arrays = case.inputs(np.float32)
    for got, expected in zip(case.run(cuda.to_gpu(arrays, 1)), case.run(arrays)):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)


@pytest.mark.parametrize("case", LINKS, ids=lambda case: type(case[0]()).__name__)
def test_links_and_their_copies(case, tmp_path):
    here, arrays = case[0](), links.inputs_of(case[1:])
    there, copied, loaded = (copy.deepcopy(here) for _ in range(3))
    moved, twins = cuda.to_gpu(arrays, 1), [there]
    if isinstance(here, Link):
        there.to_gpu(1)
    links.run(there, moved), links.run(here, arrays)
    if isinstance(here, Link):
        copied.to_gpu(1).copyparams(here)
        copied.copyparams(there)
        serializers.save_npz(tmp_path / "file.npz", there)
        serializers.load_npz(tmp_path / "file.npz", loaded.to_gpu(1))
        twins += [copied, loaded, there.copy("copy")]
        assert {param.device for param in there.copy("init").params()} <= {1}
    for train in (False, True):
        with minilow.using_config("train", train):
            expected = links.run(here, arrays)[1]
            for twin in twins:
                for name, got in links.run(twin, moved)[1].items():
                    assert_same(got, expected[name], name)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_users_link_makes_its_arrays_on_its_own_device(hooked):
    class Ones(Link):
        def forward(self):
            return self.xp.ones(3)

    link = Ones().to_gpu(1)
    assert (link.add_hook(minilow.LinkHook()) if hooked else link)().device.id == 1


@pytest.mark.parametrize("name", optimizers.OPTIMIZERS)
def test_optimisers_and_hooks_on_a_chain_of_moved_links(name, tmp_path):
    def trained(device):
        minilow.random.seed(0)
        model = Sequential(L.BinaryLinear(None, 3).to_device(device), F.dropout)
        optimizer, x = optimizers.OPTIMIZERS[name]().setup(model), cuda.to_device(device, X)
        optimizer.loss_scaling()
        for hook in optimizers.HOOKS.values():
            optimizer.add_hook(hook())
        for _ in range(2):
            optimizer.update(lambda: F.sum(model(x)))
            serializers.save_npz(tmp_path / "file.npz", optimizer)
            serializers.load_npz(tmp_path / "file.npz", optimizer)
        optimizers.HOOKS["GradientClipping"]()(optimizer)
        optimizers.HOOKS["WeightDecay"]()(None, model[0].W)
        return model[0].W

    there, here = trained(1), trained(-1)
    assert_same(there.array, here.array)
    assert_same(there.grad, here.grad)


ON_ARRAYS = {
    "pack": lambda x: kernels.pack(x).scaled(2).unpack(),
    "words": lambda x: kernels.BitMatrix(kernels.pack(x).words, 37).unpack(),
    "dot": lambda x: kernels.dot(kernels.pack(x), b=x),
    "im2col": lambda x: conv.im2col_gpu(x.reshape(1, 1, 4, 37), 2, 2, 1, 1, 1, 1),
    "col2im": lambda x: conv.col2im_gpu(x.reshape(1, 1, 2, 2, 1, 37), 1, 1, 0, 0, 2, 38),
    "batch": lambda x: concat_examples([(row, 1) for row in x], padding=0)[0],
    "mask": lambda x: F.dropout(x=Variable(x), return_mask=True)[1],
    "numerical": lambda x: gradient_check.numerical_grad(lambda: (x[0, :2],), [x[0, :2]], [x[1, :2]], 1)[0],
    "initializer": lambda x: minilow.initializers.Constant(2)(x) or x,
}


@pytest.mark.parametrize("name", ON_ARRAYS)
def test_functions_of_arrays(name):
    got = ON_ARRAYS[name](cuda.to_gpu(X, 1))
    minilow.random.seed(0)
    assert_same(got, ON_ARRAYS[name](X.copy()))


def test_gradient_check_and_freezing():
    gradient_check.check_backward(F.tanh, cuda.to_gpu(X[:1].astype(np.float64), 1), None)
    model = Sequential(L.BinaryLinear(37, 3), L.BatchNormalization(3, use_gamma=False))
    expected = inference.freeze(model, X)(X)
    np.testing.assert_array_equal(inference.freeze(model.to_gpu(1), cuda.to_gpu(X, 1))(X), expected)
    assert {param.device for param in model.params()} == {1}
