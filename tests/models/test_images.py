"""Each image model trains, freezes and exports, on small images with odd sides."""

import numpy as np
import pytest

import minilow
import minilow.functions as F
from minilow import Precision, cuda, inference, models, optimizers, serializers
from tests.inference.models import evaluate
from tests.support.devices import assert_same

MODELS = {
    "ResNet-20": lambda: models.ResNet(20, 5),
    "int8 ResNet-20": lambda: models.ResNet(20, 5, precision=Precision.integer(gradient_bits=8)),
    "ReAct-20": lambda: models.BiRealNet(20, 5, react=True, gradient_bits=8),
    "MobileNet": lambda: models.MobileNet(5, width=0.03),
    "binary MobileNet": lambda: models.MobileNet(5, width=0.03, precision=Precision.binary(gradient_bits=8)),
    "int8 MobileNetV2": lambda: models.MobileNetV2(
        5, width=0.1, precision=Precision.integer(gradient_bits=8)
    ),
}
LARGE = {"ResNet-18": lambda: models.ResNet(18, 5), "Bi-Real-18": lambda: models.BiRealNet(18, 5)}
X = np.random.default_rng(0).standard_normal((8, 3, 9, 11), np.float32)
T = np.arange(8, dtype=np.int32) % 5


def loss_of(model, x=X, t=T):
    return F.softmax_cross_entropy(model(x), t)


@pytest.fixture(scope="module", params=MODELS | LARGE)
def trained(request):
    """A model after one step, and its parameters before."""
    minilow.random.seed(0)
    model = (MODELS | LARGE)[request.param]()
    for _ in range(1 if request.param in LARGE else 20):  # for the running averages
        model(X)
    before = {path: param.array.copy() for path, param in model.namedparams()}
    optimizers.Adam(1e-4).setup(model).update(loss_of, model)
    return model, before


def test_a_step_changes_every_layer(trained):
    model, before = trained
    assert all(np.isfinite(param.array).all() for param in model.params())
    still = [path for path, param in model.namedparams() if (param.array == before[path]).all()]
    assert [path for path in still if path.endswith(("/W", "/gamma", "/slope"))] == []


def test_it_freezes_and_exports(trained, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    expected = evaluate(trained[0], X)
    assert np.ptp(expected, axis=0).all()
    close = {"rtol": 0, "atol": 1e-4 * abs(expected).max()}
    frozen = inference.freeze(trained[0], X[:1])
    np.testing.assert_allclose(frozen(X), expected, **close)

    inference.export_onnx(frozen, None, tmp_path / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", options, ["CPUExecutionProvider"])
    np.testing.assert_allclose(session.run(None, {"input": X})[0], expected, **close)


@pytest.mark.parametrize("name", ["ResNet-20", "ReAct-20", "binary MobileNet"])
def test_the_gpu_agrees_and_steps_without_waiting(gpu, name):
    here = MODELS[name]()
    here(X)
    there, (x, t) = here.copy("copy").to_gpu(), cuda.to_gpu((X[:2, :, :3, :3].copy(), T[:2]))
    with minilow.using_config("train", False):
        assert_same(there(x).array, here(cuda.to_cpu(x)).array)
    optimizer = optimizers.Adam().setup(there)
    optimizer.update(loss_of, there, x, t)
    with gpu.no_sync():
        optimizer.update(loss_of, there, x, t)
    assert all(cuda.on_gpu(p.grad) and np.isfinite(cuda.to_cpu(p.array)).all() for p in there.params())


def test_one_pixel_is_enough_and_other_shapes_are_refused(trained):
    model = trained[0].copy("copy")
    assert model(X[:, :, :1, :1]).shape == (8, 5)
    for x in (X[0], X[:, :2], X[:, :, :0]):
        with pytest.raises(ValueError):
            model(x)


def test_resnet_50_has_torchvisions_names_and_size():
    model = models.ResNet(50)
    assert model.count_params() == 25_557_032
    with pytest.raises(ValueError, match=r"layer1\.0\.downsample\.1\.running_var.* layer4\.2\.conv3\.weight"):
        serializers.load_state_dict({}, model)


def test_mobilenet_v2_has_torchvisions_size_and_paths():
    model = models.MobileNetV2()
    assert model.count_params() == 3_504_872
    shapes = {path: param.shape for path, param in model.namedparams()}
    assert shapes["/features/1/conv/1/W"] == (16, 32, 1, 1)
    assert shapes["/features/2/conv/1/0/W"] == (96, 1, 3, 3)
    assert shapes["/features/18/1/gamma"] == (1280,)
    assert shapes["/classifier/0/W"] == (1000, 1280)  # a Sequential numbers only its links


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda: models.ResNet(19), "depth"),
        (lambda: models.ResNet(20, 0), "classes"),
        (lambda: models.ResNet(20, channels=0), "channels"),
        (lambda: models.ResNet(20, precision="int8"), "precision"),
        (lambda: models.BiRealNet(50), "depth"),
        (lambda: models.BiRealNet(20, gradient_bits=1), "gradient_bits"),
        (lambda: models.BiRealNet(20, gradient_bits=8, precision=Precision.binary()), "gradient_bits"),
        (lambda: models.MobileNet(width=0), "width"),
        (lambda: models.MobileNetV2(width=0), "width"),
        (lambda: models.MobileNetV2(dropout=2), "dropout"),
        (lambda: models.MobileNet(precision="binary"), "precision"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
