"""Published models after `minilow.quantize`, frozen, against the int8 of ONNX Runtime and OpenVINO."""

import functools
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download

import minilow
from benchmarks import runtime
from benchmarks.common import Workload, check, normal
from benchmarks.frozen import evaluate, runtime_peers
from benchmarks.peers import ORT_INT8, runtime_session
from benchmarks.quantizing import ENCODER, passages
from benchmarks.torch_networks import TorchResNet
from minilow import inference, models, serializers

IMAGES = normal(4, 3, 224, 224)


@functools.cache
def resnet():
    model = models.ResNet(18)
    serializers.load_state_dict(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"), model)
    model = minilow.quantize(model, [IMAGES], weight_bits=4)
    frozen = inference.freeze(model, IMAGES[:1])
    check(frozen(IMAGES), evaluate(model, IMAGES))
    return frozen


@functools.cache
def encoder():
    model = minilow.import_model(hf_hub_download(ENCODER, "onnx/model.onnx"))
    return minilow.quantize(model, passages(" ".join(topics.values()), 16)).freeze()


def resnet_workload(folder):
    path, x = folder / "peer.onnx", IMAGES[:1]
    (peers,) = runtime_peers(path, IMAGES, runtime.exported(TorchResNet(), IMAGES, path), [x])
    return Workload("frozen ResNet-18 with 4-bit weights, batch 1", partial(resnet(), x), peers)


def embedding(tokens):
    """Return the mean of one passage's vectors, at length 1."""
    mean = tokens[0].mean(axis=0)
    return mean / np.linalg.norm(mean)


def encoder_workload(tokens):
    """The peer is the file that the model's publisher has quantised."""
    ids = np.random.default_rng(tokens).integers(1000, 20000, (1, tokens))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    ours, peers = partial(encoder(), *inputs.values()), {}
    for name, file in ((ORT_INT8, "model_quantized.onnx"), ("ONNX Runtime float32", "model.onnx")):
        peers[name] = partial(runtime_session(hf_hub_download(ENCODER, f"onnx/{file}")).run, None, inputs)
    exact = embedding(peers["ONNX Runtime float32"]()[0])
    check(embedding(ours()) @ exact, 1, 0.01)
    check(embedding(peers[ORT_INT8]()[0]) @ exact, 1, 0.03)
    return Workload(f"frozen MiniLM in int8, {tokens} tokens", ours, peers)


def workloads():
    with tempfile.TemporaryDirectory() as folder:
        yield resnet_workload(Path(folder))
    for tokens in (32, 128):
        yield encoder_workload(tokens)
