"""The gate arithmetic of one time step of a recurrent cell, on (B, H) states and (B, gates·H) products."""

from minilow.cuda import Array, get_array_module

GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}
CELLS = tuple(GATES)
LSTM, GRU, TANH, RELU = range(4)


def _sigmoid(z: Array) -> Array:
    xp = get_array_module(z)
    small = xp.exp(-abs(z))  # keeps the sign of a nearly closed gate's product, which a binary layer reads
    return xp.where(z < 0, small, 1) / (1 + small)


def cell_forward(
    cell: int, gates: Array, k: Array, bx: Array, bh: Array, previous: Array, memory: Array, h: Array
) -> None:
    """Write the new h, given the input's product in `gates` and the old h's in k, of any strides.

    The biases bx and bh are added to those, unless both are None. `gates` is overwritten with the gates'
    values. `previous` is the LSTM's old c, and otherwise the old h. `memory` takes the LSTM's new c, the last
    third of the GRU's k, or a plain cell's h.
    """
    xp = get_array_module(h)
    if bx is not None:
        gates += bx
        k = k + bh
    if cell == LSTM:
        i, f, g, o = xp.split(gates + k, 4, axis=1)
        i, f, g, o = values = _sigmoid(i), _sigmoid(f), xp.tanh(g), _sigmoid(o)
        memory[...] = f * previous + i * g
        h[...] = o * xp.tanh(memory)
        gates[...] = xp.concatenate(values, axis=1)
    elif cell == GRU:
        (ar, az, an), (kr, kz, kn) = xp.split(gates, 3, axis=1), xp.split(k, 3, axis=1)
        r, z = _sigmoid(ar + kr), _sigmoid(az + kz)
        n = xp.tanh(an + r * kn)
        memory[...], h[...] = kn, (1 - z) * n + z * previous
        gates[...] = xp.concatenate((r, z, n), axis=1)
    else:
        gates[...] = memory[...] = h[...] = xp.tanh(gates + k) if cell == TANH else xp.maximum(gates + k, 0)


def cell_backward(
    cell: int,
    gates: Array,
    previous: Array,
    memory: Array,
    gy: Array,
    gh: Array,
    carry: Array,
    ga: Array,
    gk: Array,
) -> None:
    """Write the gradients of the two products, given gy + gh for the new h. Only in a GRU do they differ;
    otherwise gk is None.

    `carry` is the gradient that passes from step to step outside the products, and is updated: that of the
    LSTM's c, or the GRU's direct part of h's. Plain cells leave it alone. gh may have any strides.
    """
    xp, gh = get_array_module(gy), gy + gh
    if cell == LSTM:
        (i, f, g, o), t = xp.split(gates, 4, axis=1), xp.tanh(memory)
        gc = carry + gh * o * (1 - t * t)
        parts = gc * g * i * (1 - i), gc * previous * f * (1 - f), gc * i * (1 - g * g), gh * t * o * (1 - o)
        ga[...], carry[...] = xp.concatenate(parts, axis=1), gc * f
    elif cell == GRU:
        (r, z, n), total = xp.split(gates, 3, axis=1), gh + carry
        gn = total * (1 - z) * (1 - n * n)
        gr, gz = gn * memory * r * (1 - r), total * (previous - n) * z * (1 - z)
        ga[...], gk[...] = xp.concatenate((gr, gz, gn), axis=1), xp.concatenate((gr, gz, gn * r), axis=1)
        carry[...] = total * z
    else:
        ga[...] = gh * (1 - memory * memory) if cell == TANH else xp.where(memory <= 0, 0, gh)
