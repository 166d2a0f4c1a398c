"""QONNX files, read by the `qonnx` package and by `import_onnx`."""

import numpy as np
import pytest

import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Sequential, inference
from tests.inference import models
from tests.inference.models import build, conv, dense, norm, normal, on_purpose, ops, pool, trained
from tests.support.devices import missing

pytestmark = on_purpose
onnx = pytest.importorskip("onnx")


@pytest.fixture
def cleaned():
    """Gives a file after qonnx's clean-up and inference of data types, and a function that executes it."""
    try:
        from qonnx.core.modelwrapper import ModelWrapper
        from qonnx.core.onnx_exec import execute_onnx
        from qonnx.transformation.infer_datatypes import InferDataTypes
        from qonnx.util.cleanup import cleanup_model
    except ImportError:
        missing("qonnx")

    def read(path):
        model = cleanup_model(ModelWrapper(str(path))).transform(InferDataTypes(allow_scaledint_dtypes=True))
        return model, lambda x: execute_onnx(model, {"global_in": x})["global_out"]

    return read


def network(precision, activation):
    return Sequential(
        *(conv(5, precision, pad=1), norm(), activation, pool(2)),
        *(
            conv(6, precision),
            norm(),
            activation,
            dense(9, precision),
            norm(),
            activation,
            dense(4, precision),
        ),
    )


@pytest.mark.parametrize(
    ("precision", "activation", "weights", "activations"),
    [
        (Precision.binary(), F.identity, "BIPOLAR", "BIPOLAR"),
        (Precision.integer(2, 2), F.relu, "SCALEDINT<2>", "SCALEDINT<2>"),
        (Precision(Q.Fixed(3, 0, signed=False), Q.Sign()), F.relu, "BIPOLAR", "UINT3"),
    ],
)
def test_qonnx_infers_the_types_and_gives_the_same_scores(
    precision, activation, weights, activations, cleaned, tmp_path
):
    frozen = inference.freeze(trained(network(precision, activation), x := normal(6, 2, 8, 8)), x)
    inference.export_onnx(frozen, None, path := tmp_path / "model.onnx", format="qonnx")
    model, run = cleaned(path)
    products = [node for node in model.graph.node if node.op_type in ("Conv", "MatMul")]
    assert [model.get_tensor_datatype(node.input[1]).name for node in products] == [weights] * 4
    assert model.get_tensor_datatype(products[-1].input[0]).name == activations
    np.testing.assert_allclose(np.concatenate([run(row[None]) for row in x]), frozen(x), 1e-4, 1e-4)


def test_a_quant_comes_before_the_pooling(tmp_path):
    model = trained(network(Precision.integer(2, 2), F.relu), x := normal(6, 2, 8, 8))
    inference.export_onnx(model, x, path := tmp_path / "model.onnx", format="qonnx")
    assert "BatchNormalization Relu Quant MaxPool" in " ".join(
        node.op_type for node in onnx.load(path).graph.node
    )


REFUSED = {
    **dict.fromkeys(("bitnet", "samples", "wrapping levels"), "one fixed step"),
    "tokens": "in /0 to QONNX: its weights must have one scale",
    **dict.fromkeys(("wrapping", "wrapping bits"), "no accumulator"),
    **dict.fromkeys(("integer products", "wrapping products"), "no form with Quant nodes"),
}


@pytest.mark.parametrize("name", models.FOLDED | models.STATIC)
def test_small_models_come_back_or_name_their_fault(name, tmp_path):
    (model, x), path = build(name), tmp_path / "model.onnx"
    frozen = inference.freeze(model, x)
    if name in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[name]):
            inference.export_onnx(frozen, None, path, format="qonnx")
        assert not path.exists()
    else:
        inference.export_onnx(frozen, None, path, format="qonnx")
        np.testing.assert_allclose(inference.import_onnx(path)(x), frozen(x), 1e-4, 1e-4)


def test_a_binary_network_comes_back_on_the_bit_kernels(tmp_path):
    frozen = inference.freeze(trained(network(Precision.binary(), F.identity), x := normal(6, 2, 8, 8)), x)
    inference.export_onnx(frozen, None, path := tmp_path / "model.onnx", format="qonnx")
    assert sum(op in ("BitLinear", "BitConvolution") for op in ops(inference.import_onnx(path))) == 4


def test_refusals(tmp_path):
    x, path = normal(2, 5, 3), tmp_path / "model.onnx"
    with pytest.raises(ValueError, match="format must be"):
        inference.export_onnx(Sequential(F.relu), x, path, format="hls")
    with pytest.raises(ValueError, match="no dynamic axes"):
        inference.export_onnx(Sequential(F.relu), x, path, dynamic=(1,), format="qonnx")
    with pytest.raises(ValueError, match="Linear in /0 to QONNX: .*one fixed step"):
        inference.export_onnx(
            Sequential(L.Linear(15, 2, precision=Precision.bitnet())), x, path, format="qonnx"
        )
    assert not path.exists()
