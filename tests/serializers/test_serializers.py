import os
from pathlib import Path

import numpy as np
import pytest

import minilow
from minilow import optimizers
from minilow.serializers import load_npz, save_npz

FIXTURES = Path(__file__).parents[1] / "fixtures"


def model(width=None, fill=0.0):
    layer = minilow.Link()
    layer.W = minilow.Parameter(fill, (2, width))
    layer.b = minilow.Parameter(fill, (2,))
    layer.add_persistent("N", int(fill))
    layer.add_persistent("mean", np.full(2, fill, np.float32))
    chain = minilow.Chain(l1=layer)
    chain.unused = minilow.Parameter(0.0)
    return chain


def entries(**changes):
    arrays = {"W": np.ones((2, 3)), "b": np.ones(2), "N": 1, "mean": np.ones(2), **changes}
    return {f"l1/{key}": value for key, value in arrays.items() if value is not None} | {"unused": None}


def assert_filled(chain, fill):
    layer = chain.l1
    assert layer.W.shape == (2, 3) and layer.W.dtype == np.float32 and chain.unused.array is None
    assert type(layer.N) is int
    assert all(np.all(value == fill) for value in (layer.W.array, layer.b.array, layer.mean, layer.N))


@pytest.mark.parametrize("compression", [False, True])
@pytest.mark.parametrize("width", [None, 3])
def test_round_trip_under_the_exact_name(tmp_path, width, compression):
    save_npz(tmp_path / "weights.model", model(3, 2.0), compression)
    assert os.listdir(tmp_path) == ["weights.model"]
    load_npz(tmp_path / "weights.model", target := model(width))
    assert_filled(target, 2)
    with np.load(tmp_path / "weights.model") as file:
        assert dict(file)["l1/b"].tolist() == [2, 2]


def test_version_1_fixture():
    load_npz(FIXTURES / "weights_v1.npz", target := model())
    assert_filled(target, 2)


def test_chainer_layout_with_a_pickled_none(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", **entries())
    load_npz(tmp_path / "a.npz", target := model())
    assert_filled(target, 1)


def test_every_fault_is_named_and_nothing_changes(tmp_path):
    np.savez(tmp_path / "a.npz", **entries(b=np.ones(5), N=None, mean=np.array(["a", "b"]), extra=1))
    with pytest.raises(ValueError) as caught:
        load_npz(tmp_path / "a.npz", target := model())
    for words in ("l1/b (expected shape (2,), got (5,))", "missing: l1/N", "unexpected: l1/extra", "l1/mean"):
        assert words in str(caught.value)
    assert target.l1.W.array is None and not target.l1.b.array.any()


def test_lazy_shapes_are_checked(tmp_path):
    np.savez(tmp_path / "a.npz", **entries(W=np.ones((4, 3))))
    with pytest.raises(ValueError, match=r"\(2, None\), got \(4, 3\)"):
        load_npz(tmp_path / "a.npz", model(), strict=False)
    save_npz(tmp_path / "a.npz", model())
    with pytest.raises(ValueError, match="l1/W.*uninitialised"):
        load_npz(tmp_path / "a.npz", model(3))


@pytest.mark.parametrize(
    "options", [{"strict": False}, {"ignore_names": ["l1/b", lambda name: name.endswith("extra")]}]
)
def test_partial_loads(tmp_path, options):
    np.savez(tmp_path / "a.npz", **entries(b=None, extra=1))
    load_npz(tmp_path / "a.npz", target := model(), **options)
    assert target.l1.W.array.all() and not target.l1.b.array.any()


@pytest.mark.parametrize("path", ["l1", "l1/", "/l1"])
def test_path(tmp_path, path):
    save_npz(tmp_path / "a", model(3, 2.0))
    load_npz(tmp_path / "a", (target := model()).l1, path=path)
    assert_filled(target, 2)
    with pytest.raises(ValueError, match="nothing under path 'l2'"):
        load_npz(tmp_path / "a", target.l1, path="l2", strict=False)


def test_newer_version(tmp_path):
    np.savez(tmp_path / "a.npz", __minilow_version__=2)
    with pytest.raises(ValueError, match="version 2.*upgrade"):
        load_npz(tmp_path / "a.npz", model())


def test_a_failed_load_leaves_the_random_state(tmp_path):
    save_npz(tmp_path / "a", optimizers.Adam().setup(model(3)))
    minilow.random.next_key()
    before = minilow.random.get_state()
    with pytest.raises(ValueError, match="unexpected"):
        load_npz(tmp_path / "a", optimizers.SGD().setup(model(3)))
    np.testing.assert_array_equal(minilow.random.get_state(), before)


def test_objects_are_never_pickled(tmp_path):
    with pytest.raises(TypeError, match="thing"):
        save_npz(tmp_path / "a", {"thing": object()})
    with pytest.raises(TypeError, match="serialize"):
        save_npz(model(), tmp_path / "a")
    assert not os.listdir(tmp_path)
