"""Frozen published networks against ONNX Runtime and OpenVINO, which run what PyTorch exports."""

import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch

import minilow
import minilow.links as L
from benchmarks import networks
from benchmarks.common import Workload, check, normal
from benchmarks.frozen import BATCHES, evaluate, runtime_peers
from minilow import Precision, inference, models


def settled(model, x):
    """Let the norms' statistics fit the data."""
    with minilow.no_backprop_mode():
        for _ in range(20):
            model(x[:2])
    return model


def calibrated(network, weight_bits, x):
    model = settled(network(), x)
    minilow.set_precision(model, Precision.integer(weight_bits))
    minilow.calibrate(model, [x[:4]])
    return model


def binary(name):
    return lambda x: settled(networks.NETWORKS[name][0](None), x)


def of_network(name):
    return networks.NETWORKS[name][1], networks.NETWORKS[name][2][1:]


# For each name: our model from a batch, the peer, and the shape of a sample.
MODELS = {name: (binary(name), *of_network(name)) for name in ("Bi-Real-18", "Bi-Real-20", "MobileNet")}
for name, network, twin in (
    ("DS-CNN", networks.ds_cnn, "DS-CNN in int8"),
    ("MobileNetV2", models.MobileNetV2, "MobileNetV2 in int8"),
    ("ResNet-18", models.ResNet, "Bi-Real-18"),
):
    MODELS[f"{name} in int8"] = partial(calibrated, network, 8), *of_network(twin)
    MODELS[f"{name} in int8, 7-bit weights"] = partial(calibrated, network, 7), *of_network(twin)
MODELS["4096×4096 ternary layer"] = (
    lambda x: L.Linear(4096, 4096, nobias=True, precision=Precision.bitnet()),
    lambda: torch.nn.Linear(4096, 4096, bias=False),
    (4096,),
)


def exported(peer, x, path):
    """Write the peer with a dynamic batch, and return its scores."""
    x = torch.from_numpy(x)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(20):  # the exporter merges equal biases, on which the quantiser fails
            peer(x[:2])
        names = {
            "input_names": ["input"],
            "output_names": ["output"],
            "dynamic_axes": {"input": {0: "batch"}},
        }
        torch.onnx.export(peer.eval(), (x[:1],), path, dynamo=False, **names)
        return peer(x).numpy()


def model_workloads(name, folder):
    make, peer, shape = MODELS[name]
    x, path = normal(max(BATCHES), *shape), folder / "peer.onnx"
    frozen, batches = inference.freeze(model := make(x), x[:1]), [x[:n] for n in BATCHES]
    check(frozen(x[:2]), evaluate(model, x[:2]))
    for batch, peers in zip(batches, runtime_peers(path, x[:4], exported(peer(), x[:4], path), batches)):
        yield Workload(f"frozen {name}, batch {len(batch)}", partial(frozen, batch), peers)


def workloads():
    minilow.random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        for name in MODELS:
            yield from model_workloads(name, Path(folder))
