"""The entries that were added to version 1 of the formats keep opening too.

The fixture was written by `python -m tests.test_added_entries` when they were added.
"""

import io

import numpy as np

import minilow
import minilow.links as L
from minilow import Precision, inference, serializers
from minilow import optimizers as O
from minilow.core.operators import RELATIONS
from tests.support import release

FIXTURE = release.FIXTURES / "added_entries_v1.npz"
X = np.float32([[-1, 0, 1, 2]])


def masks(x):
    return (
        x == 0,
        x != 0,
        x < 1,
        x <= 1,
        x > 1,
        x >= 1,
        (x > 0) & (x < 2),
        (x < 0) | (x > 1),
        (x > 0) ^ (x > 1),
    )


def optimizer_with_copies():
    """It keeps a float16 weight's float32 copy, the narrow values, and Adam's state inside Bop."""
    minilow.random.seed(0)
    model = minilow.Chain(
        half=L.Linear(2, 2, initialW=minilow.initializers.Normal(1, np.float16)),
        binary=L.BinaryLinear(2, 2),
        off=L.Linear(2, 2, precision=Precision.binary()),
    )
    model.off.quantize_weight = False
    return O.BFPOptimizer(O.Bop(gamma=0.3), 4, 9).setup(model)


def test_every_comparison_gives_what_it_gave():
    frozen = inference.load(io.BytesIO(np.load(FIXTURE)["frozen"]))
    assert {node.settings.get("relation") for node in frozen._graph.nodes} >= set(RELATIONS)
    np.testing.assert_array_equal(frozen(X), masks(X), strict=True)


def test_training_goes_on_from_an_optimisers_copies():
    stored, optimizer = np.load(FIXTURE), optimizer_with_copies()
    assert {"half/W/float32_copy", "half/W/narrow", "off/W/m"} <= set(
        np.load(io.BytesIO(stored["optimizer"]))
    )
    serializers.load_npz(io.BytesIO(stored["model"]), optimizer.target)
    serializers.load_npz(io.BytesIO(stored["optimizer"]), optimizer)
    np.testing.assert_array_equal(release.train(optimizer, 3), stored["weights"])


if __name__ == "__main__":
    release.train(optimizer := optimizer_with_copies(), 3)
    np.savez_compressed(
        FIXTURE,
        frozen=release._bytes(inference.freeze(minilow.Sequential(masks), X).save),
        model=release._bytes(lambda file: serializers.save_npz(file, optimizer.target, False)),
        optimizer=release._bytes(lambda file: serializers.save_npz(file, optimizer, False)),
        weights=release.train(optimizer, 3),
    )
