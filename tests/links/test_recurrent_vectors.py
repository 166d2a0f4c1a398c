"""The outputs of HBFPEmulator's LSTM and of PyTorch's recurrent layers, on every backend."""

import minilow.functions as F
import minilow.links as L
from minilow import Precision
from tests.support.cases import as_tuple
from tests.support.vectors import each_vector


def check_rnn(vector, device, precision):
    options, x = vector.options, vector["x"]
    settings = [options[name] for name in ("layers", "cell", "bidirectional", "batch_first")]
    rnn = L.RNN(x.shape[2], vector["h0"].shape[2], *settings, nobias=not options["bias"], precision=precision)
    directions, params = 1 + options["bidirectional"], {}
    for index, cell in enumerate(rnn.cells):
        for path, param in cell.namedparams():
            name = f"{index // directions}{'fr'[index % directions]}_{path[1:]}"
            param.array[...], params[f"g_{name}"] = vector[name], param
    assert set(params) == {name for name in vector.arrays if name.startswith("g_")}
    x, h0, c0 = vector.variables(device, "x", "h0", "c0")
    y, state = rnn.to_device(device)(x, h0 if c0 is None else (h0, c0), options["lengths"])
    outputs = dict(zip(("y", "hn", "cn"), (y, *as_tuple(state))))
    sum(F.sum(out * vector.on(device, f"g{name}")) for name, out in outputs.items()).backward()
    vector.check(**{name: out.array for name, out in outputs.items()})
    vector.check(gx=x.grad, gh0=h0.grad, gc0=None if c0 is None else c0.grad)
    vector.check(**{name: param.grad for name, param in params.items()})


@each_vector("rnn_float")
def test_float_layers(device, vector):
    check_rnn(vector, device, None)


@each_vector("bfp_lstm")
def test_bfp_lstm(device, vector):
    options = vector.options
    tile = options["tile"] if options["scheme"] == "tiled" else None
    check_rnn(vector, device, Precision.bfp(options["mant_bits"], options["scheme"], tile, "rne"))
