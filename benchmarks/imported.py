"""Brevitas's CNV, exported by Brevitas and imported, against Brevitas itself."""

import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from brevitas.export import export_qonnx
from brevitas_examples.bnn_pynq.models.CNV import CNV

from benchmarks.common import Workload, check
from benchmarks.frozen import BATCHES
from minilow import inference


def pair(bits, x):
    """Return Brevitas's network, with norms that fit the data, and its imported form."""
    torch.manual_seed(0)
    peer = CNV(10, bits, bits, 8, 3)
    with torch.no_grad(), warnings.catch_warnings(), tempfile.TemporaryDirectory() as folder:
        warnings.simplefilter("ignore")
        for _ in range(20):
            peer(x[:8])
        export_qonnx(peer.eval(), x[:1], str(path := Path(folder, "cnv.onnx")), dynamo=False)
        return peer, inference.import_onnx(path)


def workloads():
    x = np.random.default_rng(0).random((max(BATCHES), 3, 32, 32), np.float32)
    for bits in (1, 2):
        peer, frozen = pair(bits, torch.from_numpy(x))
        run = torch.inference_mode()(peer)
        check(frozen(x), run(torch.from_numpy(x)).numpy())
        for batch in BATCHES:
            peers = {"Brevitas": partial(run, torch.from_numpy(x[:batch]))}
            yield Workload(f"imported {bits}-bit CNV, batch {batch}", partial(frozen, x[:batch]), peers)
