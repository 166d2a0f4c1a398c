"""Files that Chainer 7.8.1 wrote, and names that follow its source."""

import io
from pathlib import Path

import numpy as np
import pytest

import minilow.functions as F
import minilow.links as L
from minilow import Chain, ChainList, Sequential, initializers, optimizers
from minilow.iterators import SerialIterator
from minilow.serializers import load_npz, save_npz

FILES = Path(__file__).parents[1] / "fixtures" / "chainer"
EXPECTED = dict(np.load(FILES / "expected.npz"))
MODELS = {
    "mlp": lambda: Sequential(L.Linear(4, 8), F.relu, L.Linear(8, 8), F.relu, L.Linear(8, 3)),
    "repeat": lambda: Sequential(L.Linear(4, 4), F.tanh).repeat(3),
}


def unversioned(entries):
    np.savez_compressed(file := io.BytesIO(), **entries)
    return file


@pytest.mark.parametrize("path", ["", "updater/model:main/"])
@pytest.mark.parametrize("name", MODELS)
def test_a_sequential_gives_chainers_outputs_and_keeps_them_when_saved_again(name, path):
    entries = {path + key: array for key, array in np.load(FILES / f"{name}.npz").items()}
    order = True if name == "repeat" else None  # the other fits in one way alone
    load_npz(
        unversioned(entries) if path else FILES / f"{name}.npz",
        model := MODELS[name](),
        path=path,
        chainer_order=order,
    )
    save_npz(file := io.BytesIO(), model)
    load_npz(file, again := MODELS[name]())
    for each in (model, again):
        np.testing.assert_allclose(each(EXPECTED["x"]).array, EXPECTED[name], atol=1e-6)


def sequential(layout):
    return Sequential(*(L.Linear(1, 1, nobias=True) if kind == "L" else F.relu for kind in layout))


def numbered(count, prefix=""):
    return {f"{prefix}{i}/W": np.full((1, 1), i, np.float32) for i in range(count)}


def values(model):
    return [param.item() for param in model.params()]


@pytest.mark.parametrize(
    "layout, numbers",
    [
        ("ff", []),
        ("LL", [0, 1]),
        ("LLLL", [0, 3, 2, 1]),
        ("LfLfLfL", [0, 3, 2, 1]),
        ("fLLfLL", [0, 1, 3, 2]),
        ("ffLLLLL", [0, 1, 2, 4, 3]),
        ("fffLLL", [0, 1, 2]),
    ],
)
def test_chainers_numbering_applies_to_its_files_alone(layout, numbers):
    load_npz(unversioned(numbered(len(numbers))), model := sequential(layout), chainer_order=True)
    assert values(model) == numbers
    save_npz(file := io.BytesIO(), numbered(len(numbers)))
    load_npz(file, model)
    assert values(model) == sorted(numbers)


def test_nesting_and_a_path_into_it():
    model = Chain(a=Sequential(*(sequential("LLL") for _ in range(3))), b=ChainList(*sequential("LLL")))
    entries = numbered(3, "b/")
    for i in range(3):
        entries |= {key: W + 10 * i for key, W in numbered(3, f"a/{i}/").items()}
    load_npz(file := unversioned(entries), model, chainer_order=True)
    assert values(model) == [0, 2, 1, 20, 22, 21, 10, 12, 11, 0, 1, 2]
    load_npz(file, part := sequential("LfLL"), path="a/1", chainer_order=True)
    assert values(part) == [10, 12, 11]


def test_an_optimisers_file_is_numbered_likewise():
    entries = {"t": 1, "epoch": 0}
    for key, v in numbered(4).items():
        entries |= {f"{key}/t": 1, f"{key}/v": v}
    load_npz(
        unversioned(entries), optimizers.MomentumSGD().setup(model := sequential("LLLL")), chainer_order=True
    )
    assert [param.update_rule.state["v"].item() for param in model.params()] == [0, 3, 2, 1]


def test_an_iterator_that_does_not_shuffle_has_no_order():
    entries = {"current_position": 2, "epoch": 1, "is_new_epoch": False, "previous_epoch_detail": 1.0}
    load_npz(unversioned(entries), iterator := SerialIterator(range(5), 2, shuffle=False))
    assert next(iterator) == [2, 3]
    with pytest.raises(ValueError, match="missing: order"):
        load_npz(unversioned(entries), SerialIterator(range(5), 2))


@pytest.mark.parametrize(
    "mode, allowed", [("auto", {2, 3, 4}), ("projection", {2, 3}), ("embedding", {3, 4}), ("basis", {3})]
)
def test_orthogonal_modes(mode, allowed):
    for rows in (2, 3, 4):
        W, initializer = np.empty((rows, 3)), initializers.Orthogonal(1, None, mode)
        if rows in allowed:
            initializer(W)
            np.testing.assert_allclose(np.linalg.svd(W)[1], 1)
        else:
            with pytest.raises(ValueError, match=mode):
                initializer(W)


def test_a_file_from_numpy_that_fits_only_in_order_loads_in_order():
    source, model = MODELS["mlp"](), MODELS["mlp"]()
    load_npz(unversioned({path[1:]: param.array for path, param in source.namedparams()}), model)
    np.testing.assert_array_equal(model(EXPECTED["x"]).array, source(EXPECTED["x"]).array)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("size", [1, None])
def test_a_file_that_fits_in_both_orders_must_be_told_which(save, strict, size, tmp_path):
    save(path := tmp_path / "weights.npz", **numbered(4))
    model = Sequential(*(L.Linear(size, 1, nobias=True, initialW=9) for _ in range(4)))
    with pytest.raises(
        ValueError, match="weights.npz fits in two ways.*chainer_order=True.*chainer_order=False"
    ):
        load_npz(path, model, strict=strict)
    assert [p.item() for p in model.params(include_uninit=False)] == ([9] * 4 if size else [])
    for order, numbers in ((False, [0, 1, 2, 3]), (True, [0, 3, 2, 1])):
        load_npz(path, model, strict=strict, chainer_order=order)
        assert values(model) == numbers


@pytest.mark.parametrize("layout", ["LL", "fLLL", "fffLLL"])
def test_where_the_orders_are_the_same_nothing_is_asked(layout):
    load_npz(unversioned(numbered(layout.count("L"))), model := sequential(layout))
    assert values(model) == list(range(layout.count("L")))


def test_nor_where_only_links_without_values_change_places():
    model = Sequential(*sequential("L"), Sequential(F.relu), Sequential(F.tanh))
    load_npz(unversioned(numbered(1)), model)
    assert values(model) == [0]
