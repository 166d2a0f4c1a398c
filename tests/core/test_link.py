import numpy as np
import pytest

from minilow import Chain, ChainList, Link, Parameter, Sequential, initializers


class Scale(Link):
    def __init__(self, size=2):
        super().__init__()
        with self.init_scope():
            self.W = Parameter(initializers.Normal(1.0), (size,))
        self.add_persistent("calls", np.zeros(1))

    def forward(self, x):
        if self.W.array is None:
            self.W.initialize(x.shape)
        self.calls += 1
        return self.W * x


def model():
    chain = Chain(b=Scale(), a=ChainList(Scale(), Scale(None)))
    chain.bias = Parameter(0, (3,))
    return chain


def test_assignment_registers_and_deletion_unregisters():
    chain = model()
    assert [path for path, _ in chain.namedparams()] == ["/bias", "/a/0/W", "/a/1/W", "/b/W"]
    assert [path for path, _ in chain.namedlinks()] == ["/", "/a", "/a/0", "/a/1", "/b"]
    assert chain["b"].name == "b" and list(chain.children()) == [chain.a, chain.b]
    del chain.a
    chain.bias = None
    assert list(chain.params()) == [chain.b.W]


def test_lazy_parameters_count_once_they_exist():
    chain = model()
    assert (chain.count_params(), len(list(chain.params(include_uninit=False)))) == (7, 3)
    chain.a[1](np.ones(5))
    assert chain.count_params() == 12


@pytest.mark.parametrize("shape", [(2,), None])
def test_add_param_keeps_its_dtype(shape):
    link = Link()
    link.add_param("W", shape, np.float64, 1)
    if shape is None:
        link.W.initialize((2,))
    assert link.W.dtype == np.float64 and link.W.array.tolist() == [1, 1]


def test_a_shared_link_counts_once_and_stays_shared_in_a_copy():
    shared = Scale()
    chain = Chain(a=shared, b=shared)
    assert chain.count_params() == 2 and len(list(chain.links())) == 2
    twin = chain.copy("copy")
    assert twin.a is twin.b is not shared


def test_clearing_gradients():
    chain = model()
    chain.zerograds()
    assert chain.bias.grad.tolist() == [0, 0, 0] and chain.a[1].W.grad is None
    chain.cleargrads()
    assert all(param.grad is None for param in chain.params())


@pytest.mark.parametrize(
    ("mode", "same_array", "same_values"),
    [("share", True, True), ("copy", False, True), ("init", False, False)],
)
def test_copy(mode, same_array, same_values):
    link = Scale(1)
    link(np.ones(1)).backward()
    link.W.bounds = (-1, 1)
    twin = link.copy(mode)
    assert (twin.W.array is link.W.array, twin.W.item() == link.W.item()) == (same_array, same_values)
    assert twin.W.grad is None and twin.W.bounds == (-1, 1)
    twin(np.full(1, 5)).backward()
    assert (link.W.grad.item(), twin.W.grad.item()) == (1, 5)


def test_copyparams_fills_lazy_parameters_and_persistent_values():
    source, target = model(), model()
    source.a[1](np.ones(5))
    target.copyparams(source)
    for mine, theirs in zip(target.params(), source.params(), strict=True):
        assert mine.array is not theirs.array and mine.array.tolist() == theirs.array.tolist()
    assert target.a[1].calls == 1


def test_a_failed_copyparams_changes_nothing():
    target = Chain(a=Scale(), b=Scale())
    before = target.a.W.array.copy()
    for source in (Chain(a=Scale(), b=Scale(3)), Chain(a=Scale())):
        with pytest.raises(ValueError, match="/b/W"):
            target.copyparams(source)
    assert (target.a.W.array == before).all()


def test_a_chain_list_renumbers():
    first, second, third = Scale(), Scale(), Scale()
    links = ChainList(first, third)
    links.insert(1, second)
    del links[0]
    assert list(links) == [second, third] and (second.name, third.name) == ("0", "1")
    with pytest.raises(TypeError, match="must be a Link"):
        links.append(abs)
    assert len(links) == 2


def test_sequential_mixes_links_and_functions():
    net = Sequential(Scale(1), lambda x: (x, x), lambda a, b: a + b) + Scale(1).repeat(2)
    weights = dict(net.namedparams())
    assert list(weights) == ["/0/W", "/1/W", "/2/W"]
    assert net(np.ones(1)).item() == pytest.approx(2 * np.prod([w.item() for w in weights.values()]))


def test_repr_shows_the_tree():
    assert repr(Chain(a=ChainList(Scale()))) == "Chain(\n  a: ChainList(\n    0: Scale()\n  )\n)"


def test_calling_what_has_no_forward():
    with pytest.raises(NotImplementedError, match="Chain must define forward"):
        Chain()()
    with pytest.raises(RuntimeError, match="at least one layer"):
        Sequential()(1)
