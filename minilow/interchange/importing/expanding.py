"""The first pass. Old, fused and integer forms of operators become a few plain ones."""

from __future__ import annotations

import numpy as np

from minilow.interchange.importing.draft import Draft, Rule
from minilow.interchange.network import NetworkNode
from minilow.utils.arguments import choice, require

# The float operator of each quantised one, and the axis of its weights that may have several scales.
_QUANTIZED = {"QLinearConv": ("Conv", 0), "QLinearMatMul": ("MatMul", -1)}
_QUANTIZED |= {
    f"QLinear{op}": (op, 0)
    for op in (
        "Add",
        "Mul",
        "Sigmoid",
        "LeakyRelu",
        "Softmax",
        "AveragePool",
        "GlobalAveragePool",
        "Concat",
        "Where",
    )
}
_OF_INTEGERS = {"ConvInteger": ("Conv", 0), "MatMulInteger": ("MatMul", -1)}
# What a fused layer may end in, with the attributes that its `activation_params` stand for.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Identity", "Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "Elu", "Selu"), ()),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Clip": ("min", "max"),
}
_ONE = np.float32(1)


def _padded(names: list[str], count: int) -> list[str]:
    """Return a node's inputs with the optional ones that it leaves out."""
    return names + [""] * (count - len(names))


def _with(node: NetworkNode, **attributes: object) -> NetworkNode:
    return node._replace(attributes=node.attributes | attributes)


def _softmax(draft: Draft, node: NetworkNode) -> NetworkNode | None:
    if draft.network.opset >= 13 or "flattens" in node.attributes:
        return None
    return _with(node, axis=node.attributes.get("axis", 1), flattens=True)


def _gemm(draft: Draft, node: NetworkNode) -> NetworkNode:
    def product(
        a: str,
        b: str,
        c: str = "",
        *,
        alpha: float = 1,
        beta: float = 1,
        transA: int = 0,
        transB: int = 0,
        broadcast: int = 1,
    ) -> NetworkNode:
        def times(x: str, factor: float) -> str:
            return x if factor == 1 else draft.emit("Mul", x, draft.emit("CastLike", factor, x))

        a = draft.emit("Transpose", a) if transA else a
        b = draft.emit("Transpose", b) if transB else b
        y = times(draft.emit("MatMul", a, b), alpha)
        return (
            draft.replace(node, "Add", y, times(c, beta))
            if c and beta
            else draft.replace(node, "Identity", y)
        )

    return product(*node.reads, **node.attributes)


def _conv_transpose(draft: Draft, node: NetworkNode) -> NetworkNode | None:
    """Leave even padding to the layer, and cut the rest off its result, which suits images of any size."""
    settings = dict(node.attributes)
    x, W, *bias = node.reads
    ksize = settings.pop("kernel_shape", None) or np.shape(draft.constants.get(W, ()))[2:]
    ndim = len(ksize or settings.get("strides") or (1, 1))
    require(ndim < 3, "it must slide along 1 or 2 axes")
    require(
        "SAME" not in settings.get("auto_pad", "") and "output_shape" not in settings,
        "it must state its pads",
    )
    if ndim == 1:
        rows: dict[str, list[int]] = {
            name: [1, *settings[name]] for name in ("strides", "dilations") if name in settings
        }
        before, after = settings.get("pads", (0, 0))
        rows |= {"pads": [0, before, 0, after], "output_padding": [0, *settings.get("output_padding", [0])]}
        x, W = (draft.emit("Unsqueeze", each, [2]) for each in (x, W))
        return draft.replace(
            node, "Squeeze", draft.emit("ConvTranspose", x, W, *bias, **settings | rows), [2]
        )
    require(len(settings.get("pads", range(4))) == 4, "it must slide along 1 or 2 axes")
    before, after = np.reshape(settings.pop("pads", [0] * 4), (2, 2))
    after = after - settings.pop("output_padding", 0)
    if (before == after).all():
        return node._replace(attributes=settings | {"pads": [*before.tolist(), *after.tolist()]})
    strides = np.array(settings.get("strides", 1))
    zeros = np.maximum(-(after // strides), 0)  # each row of zeros in x adds a stride to the result
    if zeros.any():
        x = draft.emit("Pad", x, [0] * 6 + zeros.tolist())
    y = draft.emit("ConvTranspose", x, W, *bias, **settings)
    ends = [-n or 2**62 for n in (after + zeros * strides).tolist()]
    return draft.replace(node, "Slice", y, before, ends, [2, 3])


def _batch_norm(draft: Draft, node: NetworkNode) -> NetworkNode | None:
    """Before opset 14, only its further outputs show that it trains."""
    return _with(node, training_mode=1) if any(node.outputs[1:]) else None


def _resize(draft: Draft, node: NetworkNode) -> NetworkNode | None:
    return node._replace(op="Upsample") if draft.network.opset < 11 else None


def _multi_threshold(draft: Draft, node: NetworkNode) -> NetworkNode:
    """Its result goes through a Quant that changes nothing, so that the next layer multiplies integers."""
    settings = dict(node.attributes)
    settings.pop("out_dtype", None)
    scale, bias = np.float32(settings.pop("out_scale", 1)), np.float32(settings.pop("out_bias", 0))
    count = draft.settings(node.reads[1:])[0].shape[-1]
    passed = draft.emit("minilow.Thresholds", *node.reads, **settings)
    y = draft.emit("Add", draft.emit("Mul", passed, scale), bias)
    if count == 1 and scale == -2 * bias > 0:
        return draft.replace(node, "BipolarQuant", y, -bias)
    if scale <= 0 or bias / scale % 1 or not -count <= bias / scale <= 0:
        return draft.replace(node, "Identity", y)
    return draft.replace(node, "Quant", y, scale, -bias / scale, count.bit_length(), signed=0)


def _dequantized(draft: Draft, names: list[str], axis: int) -> list[str]:
    """Return the floats of the triples (integers, scale, zero point) that these names make up."""
    return [draft.emit("DequantizeLinear", *names[i : i + 3], axis=axis) for i in range(0, len(names), 3)]


def _bias(draft: Draft, integers: str, x_scale: str, w_scale: str) -> str:
    return integers and draft.emit("DequantizeLinear", integers, draft.emit("Mul", x_scale, w_scale), axis=-1)


def _quantized(draft: Draft, node: NetworkNode) -> NetworkNode:
    """A QLinear operator is a float one between DequantizeLinear and QuantizeLinear."""
    op, axis = _QUANTIZED[node.op]
    reads, settings = list(node.reads), dict(node.attributes)
    choice("channels_last", settings.pop("channels_last", 0), (0,))
    if op == "Softmax":
        settings["flattens"] = settings.pop("opset", 13) < 13
    bias = [_bias(draft, reads.pop(), reads[1], reads[4])] if op == "Conv" and len(reads) == 9 else []
    condition = [reads.pop(0)] if op == "Where" else []
    operands, output = (reads[2:], reads[:2]) if op == "Concat" else (reads[:-2], reads[-2:])
    require(len(operands) % 3 == 0 and output[1], "it must have a zero point for its output")
    floats = _dequantized(draft, operands, axis)
    if op == "MatMul":  # its left operand may have a scale for each row
        floats[:1] = _dequantized(draft, operands[:3], -2)
    return draft.replace(
        node, "QuantizeLinear", draft.emit(op, *condition, *floats, *bias, **settings), *output
    )


def _quantized_gemm(draft: Draft, node: NetworkNode) -> NetworkNode:
    *operands, c, scale, zero = _padded(node.reads, 9)
    floats = _dequantized(draft, operands, 0 if node.attributes.get("transB") else 1)
    bias = _bias(draft, c, operands[1], operands[4])
    y = draft.emit("Gemm", *floats, bias, beta=node.attributes.get("alpha", 1), **node.attributes)
    return (
        draft.replace(node, "QuantizeLinear", y, scale, zero) if scale else draft.replace(node, "Identity", y)
    )


def _float_sums(draft: Draft, node: NetworkNode, x_scale: object = _ONE) -> NetworkNode | None:
    """Integer sums that at once become floats are a layer's, whose kernel also sums exactly."""
    sums = draft.makers.get(node.reads[0])
    if sums is None or sums.op not in _OF_INTEGERS:
        return None
    op, axis = _OF_INTEGERS[sums.op]
    x, W, x_zero, w_zero = _padded(sums.reads, 4)
    if (x_zero and draft.scalar(x_zero) is None) or (
        w_zero and np.ndim(draft.constants.get(w_zero, [[]])) > 1
    ):
        return None
    x = draft.emit("DequantizeLinear", x, x_scale, x_zero)
    return draft.replace(
        node, op, x, draft.emit("DequantizeLinear", W, _ONE, w_zero, axis=axis), **sums.attributes
    )


def _cast(draft: Draft, node: NetworkNode) -> NetworkNode | None:
    return _float_sums(draft, node) if node.attributes.get("to") == 1 else None


def _dequantize_linear(draft: Draft, node: NetworkNode) -> NetworkNode | None:
    x, scale, zero = _padded(node.reads, 3)
    first = draft.shared.setdefault((x, scale, zero, repr(node.attributes)), node.outputs[0])
    if first != node.outputs[0]:  # so that weights which two layers read stay one
        return draft.replace(node, "Identity", first)
    if draft.scalar(scale) is None or (zero and draft.scalar(zero) is None):
        return None
    rows = draft.maker(x, "Gather")
    if rows and rows.reads[0] in draft.constants:  # so that the table is an embedding's
        table = draft.emit("DequantizeLinear", rows.reads[0], scale, zero, **node.attributes)
        return draft.replace(node, "Gather", table, rows.reads[1], **rows.attributes)
    is_plain = (
        draft.constants[scale].dtype == np.float32
        and not draft.scalar(zero)
        and not node.attributes.get("output_dtype")
    )
    return _float_sums(draft, node, scale) if is_plain else None


def _dynamic_product(draft: Draft, node: NetworkNode) -> NetworkNode | None:
    """ONNX Runtime's dynamic quantisation multiplies the sums by the scales of the input and the weights."""
    for integer_op, (op, axis) in _OF_INTEGERS.items():
        sums = f"sums={integer_op}", ("bytes=DynamicQuantizeLinear", "x"), "W"
        for scales in ("x_scale", "w_scale"), ("w_scale", "x_scale"):
            found = draft.match(("Mul", ("floats=Cast", sums), ("scales=Mul", "a", "b")), node)
            if found is None:
                break
            found |= dict(zip(scales, (found["a"], found["b"])))
            product = draft.makers[found["sums"]]
            _, W, x_zero, w_zero = _padded(product.reads, 4)
            fits = draft.makers[found["bytes"]].outputs[1:] == [found["x_scale"], x_zero]
            w_scale = draft.constants.get(found["w_scale"])
            if fits and w_scale is not None and (w_scale.size == 1 or (w_scale.ndim == 1 and op == "MatMul")):
                W = draft.emit("DequantizeLinear", W, found["w_scale"], w_zero, axis=axis)
                return draft.replace(
                    node, op, draft.emit("minilow.MinMax", found["x"]), W, **product.attributes
                )
    return None


def _fused(draft: Draft, node: NetworkNode) -> NetworkNode:
    """ONNX Runtime's optimiser joins a layer, perhaps a shortcut's addition, and an activation."""
    settings = dict(node.attributes)
    activation = settings.pop("activation", "Identity")
    names = _ACTIVATIONS[choice("activation", activation, _ACTIVATIONS)]
    options = dict(zip(names, settings.pop("activation_params", ())))
    for name in "alpha", "beta", "gamma":
        if f"activation_{name}" in settings:
            options[name] = settings.pop(f"activation_{name}")
    y = draft.emit(node.op.removeprefix("Fused"), *node.reads[:3], **settings)
    if any(node.reads[3:]):
        y = draft.emit("Add", y, node.reads[3])
    return draft.replace(node, activation, y, **options)


def _fused_matmul(draft: Draft, node: NetworkNode) -> NetworkNode:
    settings = dict(node.attributes)
    alpha = settings.pop("alpha", 1.0)
    a, b = (
        draft.emit("Einsum", x, equation="...ij->...ji") if settings.pop(flag, 0) else x
        for x, flag in zip(node.reads, ("transA", "transB"), strict=True)
    )
    require(not any(settings.values()), "it must not transpose the axes of its batch")
    if alpha == 1:
        return draft.replace(node, "MatMul", a, b)
    y = draft.emit("MatMul", a, b)
    return draft.replace(node, "Mul", y, draft.emit("CastLike", alpha, a))


def _biased_gelu(draft: Draft, node: NetworkNode) -> NetworkNode:
    x = draft.emit("Add", *node.reads) if any(node.reads[1:]) else node.reads[0]
    return draft.replace(node, "Gelu", x, approximate="tanh" if node.op == "FastGelu" else "none")


def _quantized_lstm(draft: Draft, node: NetworkNode) -> NetworkNode:
    """Its weights are integers, transposed, with a scale for each direction or for each of its outputs."""
    x, W, R, *others = node.reads[:8]
    weights = []
    for names in [W, *node.reads[8:10]], [R, *node.reads[10:12]]:
        codes, *grid = draft.settings(names)
        scale, zero = (each.astype(np.float32).reshape(len(codes), 1, -1) for each in grid)
        weights.append(((codes - zero) * scale).swapaxes(1, 2))
    draft.warn("it runs in floats, on the values of its integer weights; minilow.quantize makes it integers")
    return draft.replace(node, "LSTM", x, *weights, *others, **node.attributes)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("FusedConv", "FusedGemm"), _fused),
    **dict.fromkeys(("BiasGelu", "FastGelu"), _biased_gelu),
    "FusedMatMul": _fused_matmul,
    "QuickGelu": lambda draft, node: _with(node, alpha=node.attributes.get("alpha", 1.702))._replace(
        op="Swish"
    ),
    "DynamicQuantizeLSTM": _quantized_lstm,
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(_QUANTIZED, _quantized),
    "QGemm": _quantized_gemm,
    "Gemm": _gemm,
    "ConvTranspose": _conv_transpose,
    "BatchNormalization": _batch_norm,
    "Resize": _resize,
    "Split": lambda draft, node: _with(node, num_outputs=len(node.outputs)),
    "MultiThreshold": _multi_threshold,
    "Cast": _cast,
    "DequantizeLinear": _dequantize_linear,
    "Mul": _dynamic_product,
}
