"""Optimisers, hooks and files on the GPU against the CPU."""

import contextlib

import numpy as np
import pytest

from minilow import Link, Parameter, cuda, optimizer_hooks, optimizers, serializers
from tests.support.devices import assert_same

OPTIMIZERS = {
    "SGD": lambda: optimizers.SGD(0.1),
    "MomentumSGD": lambda: optimizers.MomentumSGD(0.1),
    "RMSprop": lambda: optimizers.RMSprop(0.01),
    "Adam": lambda: optimizers.Adam(0.1),
    "AdamW": lambda: optimizers.AdamW(0.1, weight_decay_rate=0.1),
    "BFPOptimizer": lambda: optimizers.BFPOptimizer(optimizers.MomentumSGD(0.1), 4, 8, 3, "rne"),
    "Bop": lambda: optimizers.Bop(gamma=0.5),
}
HOOKS = {
    "WeightDecay": lambda: optimizer_hooks.WeightDecay(0.1),
    "GradientClipping": lambda: optimizer_hooks.GradientClipping(2.0),
}


def build(name, dtype=np.float32):
    model = Link()
    model.W = Parameter(np.linspace(-1, 1, 35).astype(dtype).reshape(5, 7))
    model.W.bounds, model.W.is_binary_weight = (-1, 1), True
    model.scale = Parameter(np.array(0.5, dtype))
    optimizer = OPTIMIZERS[name]().setup(model)
    for hook in HOOKS.values():
        optimizer.add_hook(hook())
    return optimizer


def step(optimizer, seed, no_sync=None):
    rng = np.random.default_rng(seed)
    for param in optimizer.target.params():
        g = np.asarray(rng.standard_normal(param.shape), param.dtype)
        param.grad = cuda.to_device(optimizer.target.device, g)
    with (no_sync or contextlib.nullcontext)():
        optimizer.update()


def assert_same_state(there, here):
    for got, expected in zip(there.target.params(), here.target.params(), strict=True):
        assert_same(got.array, expected.array, got.name)
        for name, state in expected.update_rule.state.items():
            assert_same(got.update_rule.state[name], state, name)


def test_every_optimiser_and_hook_has_a_case():
    assert set(optimizers.__all__) == set(OPTIMIZERS) and set(optimizer_hooks.__all__) == set(HOOKS)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_agree_and_state_moves_with_the_model(gpu, name, dtype):
    here, there = build(name, dtype), build(name, dtype)
    for seed in range(4):
        step(here, seed)
        step(there, seed, gpu.no_sync)
        there.target.to_gpu()  # the first step leaves state on the CPU
    assert_same_state(there, here)
    there.target.to_cpu()
    assert not any(cuda.on_gpu(state) for state in there.target.W.update_rule.state.values())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_file_saved_on_one_device_loads_on_the_other(gpu, tmp_path, name):
    def transfer(source, target):
        for part in (lambda optimizer: optimizer.target, lambda optimizer: optimizer):
            serializers.save_npz(tmp_path / "file.npz", part(source))
            serializers.load_npz(tmp_path / "file.npz", part(target))

    here, there, back = build(name), build(name), build(name)
    there.target.to_gpu()
    step(here, 0)
    transfer(here, there)
    step(here, 1)
    step(there, 1)
    assert_same_state(there, here)
    transfer(there, back)
    assert_same_state(there, back)
    assert back.t == 2 and isinstance(back.target.W.array, np.ndarray)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_second_gpu(emulated, name):
    here, there = build(name), build(name)
    there.target.to_gpu(1)
    step(here, 0)
    step(there, 0)
    assert_same_state(there, here)
    assert there.target.W.array.device.id == 1


def test_dynamic_loss_scaling_skips_an_overflow(gpu):
    optimizer = build("Adam", np.float16)
    model = optimizer.target.to_gpu()
    optimizer.loss_scaling()
    before = model.W.array.get()
    optimizer.update(lambda: model.W[4, 6] * model.scale * np.inf)
    np.testing.assert_array_equal(model.W.array.get(), before)
    optimizer.update(lambda: model.W[4, 6] * model.scale)
    assert model.W.array.get()[4, 6] < before[4, 6]
