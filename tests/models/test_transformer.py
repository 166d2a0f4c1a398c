"""The decoder transformer, and the frozen forms of its parts.

The fixture was written by `python -m tests.models.test_transformer` when their records were added.
"""

import io

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
from minilow import Precision, cuda, inference
from minilow.models import Transformer
from tests.inference.models import evaluate, normal, reloaded
from tests.support import release

FIXTURE = release.FIXTURES / "frozen_transformer_v1.npz"
IDS = np.random.default_rng(0).integers(11, size=(3, 7), dtype=np.int32)
X = np.random.default_rng(0).standard_normal((3, 2, 5, 4), np.float32)
every_precision = pytest.mark.parametrize(
    "precision", [None, Precision.bitnet(gradient_bits=8)], ids=["float", "bitnet"]
)


def small(precision=None):
    minilow.random.seed(0)
    return Transformer(11, 12, 2, 3, context=9, precision=precision)


def parts():
    def attend(x):
        padding, bias = x[:, :1, None, :, 0] > 0, np.float32([0, -np.inf, 1, -1, 0.5])
        short = F.attention(x[:, :, 2:], x, F.silu(x[..., :3]), causal=True, mask=padding)
        long = F.attention(x, x[:, :1, :3], F.gelu(x[:, :, :3]), causal=True)
        return short, long, F.attention(x, x, F.gelu(x, approximate=True), mask=bias)

    return minilow.Sequential(L.RMSNormalization(4, eps=0.1), attend)


def exported(model, x, path):
    onnxruntime = pytest.importorskip("onnxruntime")
    inference.export_onnx(model, x[:1], path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options).run(None, {"input": x})


@every_precision
def test_a_token_depends_on_its_own_past_alone(precision):
    model, changed = small(precision), IDS.copy()
    changed[1, 4] = (IDS[1, 4] + 1) % 11
    differs = abs(evaluate(model, changed) - (y := evaluate(model, IDS))).max(axis=2) > 1e-5
    assert y.shape == (3, 7, 11) and np.argwhere(differs).tolist() == [[1, 4], [1, 5], [1, 6]]
    np.testing.assert_allclose(evaluate(model, IDS[:1, :3]), y[:1, :3], atol=1e-5)


def test_the_precision_goes_to_the_blocks():
    layers = {
        path: link for path, link in small(Precision.bitnet()).namedlinks() if isinstance(link, L.Linear)
    }
    assert len(layers) == 15 and [path for path, link in layers.items() if link.precision is None] == [
        "/head"
    ]


@every_precision
def test_it_freezes_and_exports(precision, tmp_path):
    expected = evaluate(model := small(precision), IDS)
    np.testing.assert_allclose(reloaded(inference.freeze(model, IDS[:1]))(IDS), expected, atol=1e-6)
    np.testing.assert_allclose(exported(model, IDS, tmp_path / "model.onnx")[0], expected, atol=1e-5)


def test_a_step_on_the_gpu_is_the_cpus(gpu):
    def gradients(model, ids):
        F.softmax_cross_entropy(model(ids).transpose(0, 2, 1), ids).backward()
        return [param.grad for param in model.params()]

    model, ids = small().to_gpu(), cuda.to_gpu(IDS)
    with gpu.no_sync():
        found = gradients(model, ids)
    for got, expected in zip(cuda.to_cpu(found), gradients(small(), IDS), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_summary_counts_attention(capsys):
    minilow.summary(small(), IDS)
    rows = [line for line in capsys.readouterr().out.splitlines() if line.rstrip().endswith("attention")]
    assert len(rows) == 2 and all(f"{7 * 7 * 2 * 12:,}" in row for row in rows)


def test_bad_arguments():
    with pytest.raises(ValueError, match="width must be a multiple of heads, got 10 and 4"):
        Transformer(5, 10)
    with pytest.raises(ValueError, match=r"at most 9 tokens; got \(1, 10\)"):
        small()(np.zeros((1, 10), np.int32))


def test_the_parts_export(tmp_path):
    expected = evaluate(parts(), X)
    assert not expected[1][:, :, :2].any()  # those queries see no key
    for got, wanted in zip(exported(parts(), X, tmp_path / "model.onnx"), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_samples_that_attend_to_each_other_are_not_split():
    x, model = normal(3000, 2), minilow.Sequential(lambda x: F.attention(x, x, x))
    with minilow.utils.mistakes.quiet():
        frozen = inference.freeze(model, x[:2])
    np.testing.assert_array_equal(frozen(x), evaluate(model, x))


def test_the_frozen_file_of_the_parts_gives_what_it_gave():
    stored = np.load(FIXTURE)
    frozen = inference.load(io.BytesIO(stored["frozen"]))
    assert {node.op for node in frozen._graph.nodes} >= {"Attention", "GELU", "RMSNormalization", "SiLU"}
    for i, y in enumerate(frozen(stored["input"])):
        np.testing.assert_allclose(y, stored[f"output{i}"], atol=1e-6)


if __name__ == "__main__":
    outputs = {f"output{i}": y for i, y in enumerate(evaluate(parts(), X))}
    np.savez_compressed(FIXTURE, frozen=release._bytes(inference.freeze(parts(), X).save), input=X, **outputs)
