"""The peer for firmware: an int8 .tflite file as direct calls of Arm's CMSIS-NN, with no interpreter.

A softmax at the end is left out, which favours the peer. Its values share an arena, in which none overwrites
another, since the library does not allow for that.
"""

import math
from pathlib import Path

import numpy as np
from ai_edge_litert import interpreter
from ai_edge_litert import schema_py_generated as schema

from benchmarks import cortex_m
from minilow.interchange.c.placing import Life, placed
from minilow.interchange.c.source import declaration

KINDS = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
FAMILIES = "BasicMath", "Convolution", "FullyConnected", "NNSupport", "Pooling"
ADD_SHIFT = 20  # as in LiteRT


def library(checkout, core, folder):
    """Compile the library's int8 kernels, and return what a compiler needs to use them."""
    checkout = Path(checkout).resolve()
    sources = [path for name in FAMILIES for path in checkout.glob(f"Source/{name}Functions/*.c")]
    sources = [path for path in sources if not path.stem.endswith(("_f16", "_f32"))]
    if not sources:
        raise SystemExit(f"{checkout} is no checkout of CMSIS-NN: it has no Source/ConvolutionFunctions")
    folder.mkdir()
    cortex_m.run(*cortex_m.compiler(core), f"-I{checkout}/Include", "-c", *sources, cwd=folder)
    return [f"-I{checkout}/Include", *sorted(folder.glob("*.o"))]


def fixed_point(number):
    """Return m and e such that the number is nearly m·2^(e − 31)."""
    fraction, exponent = math.frexp(number)
    return (min(round(fraction * 2**31), 2**31 - 1), exponent) if exponent >= -31 else (0, 0)


def braced(*fields):
    return "{" + ", ".join(braced(*x) if isinstance(x, tuple) else str(x) for x in fields) + "}"


def structure(kind, *fields):
    return f"&(cmsis_nn_{kind}){braced(*fields)}"


class Peer:
    """Each method that is named after an operator returns its function and that one's arguments."""

    def __init__(self, path):
        self.litert = interpreter.Interpreter(
            str(path),
            experimental_op_resolver_type=interpreter.OpResolverType.BUILTIN_REF,
            experimental_preserve_all_tensors=True,
        )
        self.litert.allocate_tensors()
        model = schema.ModelT.InitFromPackedBuf(Path(path).read_bytes(), 0)
        graph = model.subgraphs[0]
        self.tensors, self.input = graph.tensors, graph.inputs[0]
        self.constants, self.scratch = [], 4
        self.operators, same = [], {}
        for operator in graph.operators:
            code = model.operatorCodes[operator.opcodeIndex]
            kind = KINDS[max(code.builtinCode, code.deprecatedBuiltinCode)]
            inputs = [same.get(x, x) for x in operator.inputs]
            if kind == "RESHAPE":
                same[operator.outputs[0]] = inputs[0]
            elif not (kind == "SOFTMAX" and operator is graph.operators[-1]):
                self.operators.append((kind, operator.builtinOptions, inputs, operator.outputs[0]))
        self.output = self.operators[-1][3]
        lives = {}
        for number, (_, _, inputs, y) in enumerate(self.operators):
            lives |= {x: lives[x]._replace(last=number) for x in inputs if x in lives}
            lives[y] = Life(4 * math.ceil(math.prod(self.shape(y)) / 4), number, number)
        del lives[self.output]
        self.starts = placed(lives)
        self.arena = max((self.starts[x] + lives[x].size for x in lives), default=4)

    def expected(self, x):
        """Return what LiteRT's reference kernels give."""
        results = []
        for sample in x:
            self.litert.set_tensor(self.input, sample[None])
            self.litert.invoke()
            results.append(self.litert.get_tensor(self.output).ravel())
        return np.stack(results)

    def write(self, folder):
        calls = []
        for kind, options, inputs, y in self.operators:
            if not hasattr(self, kind.lower()):
                raise SystemExit(f"the peer has no form for {kind}")
            name, *arguments = getattr(self, kind.lower())(options, y, *inputs)
            calls.append(f"    arm_{name}_s8({', '.join(map(str, arguments))});")
        signature = "void net_run(const int8_t *input, int8_t *output)"
        sizes = {"INPUT": self.input, "OUTPUT": self.output}
        header = [f"#define NET_{end}_SIZE {math.prod(self.shape(x))}" for end, x in sizes.items()]
        (folder / "net.h").write_text("\n".join(["#include <stdint.h>", *header, signature + ";"]))
        lines = [
            '#include "arm_nnfunctions.h"',
            *self.constants,
            f"static int8_t arena[{self.arena}] __attribute__((aligned(4)));",
            f"static int32_t scratch[{math.ceil(self.scratch / 4)}];",
            signature + " {",
            "    const cmsis_nn_context context = {scratch, sizeof scratch};",
            "    const cmsis_nn_dims unused = {0};",
        ]
        (folder / "net.c").write_text("\n".join([*lines, *calls, "}"]))

    def shape(self, x):
        return [int(n) for n in self.tensors[x].shape]

    def scale(self, x):
        return self.tensors[x].quantization.scale.astype(float)

    def zero(self, x):
        return int(self.tensors[x].quantization.zeroPoint[0])

    def address(self, x):
        return {self.input: "input", self.output: "output"}.get(x) or f"arena + {self.starts[x]}"

    def image(self, x):
        return structure("dims", *self.shape(x)), self.address(x)

    def constant(self, values):
        name = f"constant{len(self.constants)}"
        self.constants.append("__attribute__((aligned(4))) " + declaration(name, values))
        return f"(void *){name}"

    def stored(self, x):
        return self.constant(self.litert.get_tensor(x)) if x >= 0 else 0

    def limits(self, options, y):
        kinds = schema.ActivationFunctionType
        ends = {kinds.NONE: (-np.inf, np.inf), kinds.RELU: (0, np.inf), kinds.RELU6: (0, 6)}
        codes = np.array(ends[options.fusedActivationFunction]) / self.scale(y) + self.zero(y)
        return tuple(int(n) for n in np.rint(codes.clip(-128, 127)))

    def geometry(self, options, x, y, ksize):
        """Return the stride and the padding, each with the width first."""
        stride = options.strideW, options.strideH
        axes = zip(self.shape(x)[2:0:-1], self.shape(y)[2:0:-1], stride, ksize[::-1])
        return stride, tuple(max((count - 1) * step + k - size, 0) // 2 for size, count, step, k in axes)

    def convolution(self, options, y, x, W, b, *multiplier):
        geometry = *self.geometry(options, x, y, self.shape(W)[1:3]), (1, 1), self.limits(options, y)
        kind = "dw_conv_params" if multiplier else "conv_params"
        factors = self.scale(x) * np.broadcast_to(self.scale(W), self.shape(y)[3]) / self.scale(y)
        rescaling = np.array([fixed_point(each) for each in factors], np.int32).T
        return (
            "&context",
            structure(kind, -self.zero(x), self.zero(y), *multiplier, *geometry),
            structure("per_channel_quant_params", *map(self.constant, rescaling)),
            *self.image(x),
            *(structure("dims", *self.shape(W)), self.stored(W), "&unused", self.stored(b)),
            *self.image(y),
        )

    def conv_2d(self, options, y, x, W, b):
        self.scratch = max(self.scratch, 16 * math.ceil(math.prod(self.shape(W)[1:]) / 4))
        return "convolve_wrapper", *self.convolution(options, y, x, W, b)

    def depthwise_conv_2d(self, options, y, x, W, b):
        self.scratch = max(self.scratch, 2 * math.prod(self.shape(W)))
        multiplier = self.shape(y)[3] // self.shape(x)[3]
        return "depthwise_conv_wrapper", *self.convolution(options, y, x, W, b, multiplier)

    def fully_connected(self, options, y, x, W, b):
        outputs, count = self.shape(W)
        factors = self.scale(x) * self.scale(W) / self.scale(y)
        name, rescaling = "fully_connected", structure("per_tensor_quant_params", *fixed_point(factors[0]))
        if len(factors) > 1:
            parts = np.array([fixed_point(each) for each in factors], np.int32).T
            name += "_per_channel"
            rescaling = structure("per_channel_quant_params", *map(self.constant, parts))
        return (
            *(name, "&context"),
            structure("fc_params", -self.zero(x), 0, self.zero(y), self.limits(options, y)),
            rescaling,
            *(structure("dims", 1, 1, 1, count), self.address(x)),
            *(structure("dims", count, 1, 1, outputs), self.stored(W), "&unused", self.stored(b)),
            *(structure("dims", 1, 1, 1, outputs), self.address(y)),
        )

    def add(self, options, y, a, b):
        common = 2 * max(self.scale(a)[0], self.scale(b)[0])
        sides = [n for x in (a, b) for n in (-self.zero(x), *fixed_point(self.scale(x)[0] / common))]
        return (
            *("elementwise_add", self.address(a), self.address(b), *sides, ADD_SHIFT),
            *(self.address(y), self.zero(y), *fixed_point(common / 2**ADD_SHIFT / self.scale(y)[0])),
            *(*self.limits(options, y), math.prod(self.shape(y))),
        )

    def pooling(self, options, y, x):
        ksize = options.filterHeight, options.filterWidth
        settings = structure("pool_params", *self.geometry(options, x, y, ksize), self.limits(options, y))
        return "&context", settings, *self.image(x), structure("dims", 1, *ksize, 1), *self.image(y)

    def average_pool_2d(self, options, y, x):
        self.scratch = max(self.scratch, 4 * self.shape(x)[3])
        return "avgpool", *self.pooling(options, y, x)

    def max_pool_2d(self, options, y, x):
        return "max_pool", *self.pooling(options, y, x)
