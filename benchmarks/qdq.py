"""minilow's QDQ exports in ONNX Runtime, against the files that its own quantiser makes."""

import tempfile
from functools import partial
from pathlib import Path

import minilow
from benchmarks import runtime
from benchmarks.common import Workload, check, fastest, normal
from benchmarks.frozen import BATCHES, evaluate
from benchmarks.peers import ORT_INT8, int8_sessions, session
from minilow import inference


def model_workloads(name, folder):
    make, peer, shape = runtime.MODELS[f"{name} in int8"]
    x, ours, theirs = normal(max(BATCHES), *shape), folder / "ours.onnx", folder / "peer.onnx"
    inference.export_onnx(model := make(x), x[:1], ours, format="qdq")
    exported = session(ours)
    check(exported(x[:4]), evaluate(model, x[:4]), 0.15)
    expected = runtime.exported(peer(), x[:4], theirs)
    quantized = int8_sessions(theirs, x[:4])
    for run in quantized:
        check(run(x[:4]), expected, 0.15)
    for batch in (x[:n] for n in BATCHES):
        peers = {ORT_INT8: fastest([partial(run, batch) for run in quantized])}
        yield Workload(f"QDQ export of {name}, batch {len(batch)}", partial(exported, batch), peers)


def workloads():
    minilow.random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        for name in ("DS-CNN", "ResNet-18"):
            yield from model_workloads(name, Path(folder))
