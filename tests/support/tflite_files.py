"""Small .tflite files, built with LiteRT's own schema classes, and run by its reference kernels."""

import flatbuffers
import numpy as np
from ai_edge_litert import interpreter
from ai_edge_litert import schema_py_generated as schema

# The axis of the outputs in the weights of each layer.
LAYERS = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 0, "TRANSPOSE_CONV": 0}
FIXED_RANGES = {"SOFTMAX": (0, 255 / 256), "LOGISTIC": (0, 255 / 256), "TANH": (-1, 127 / 128)}
FIXED_RANGES |= {"L2_NORMALIZATION": (-1, 127 / 128), "LOG_SOFTMAX": (-255 / 16, 0)}
RESCALING = {*LAYERS, *FIXED_RANGES, "ADD", "SUB", "MUL", "MEAN", "SUM", "PRELU", "LEAKY_RELU", "HARD_SWISH"}
RESCALING |= {"RELU", "RELU6", "SQUARED_DIFFERENCE", "BATCH_MATMUL", "GELU"}


def litert(content, *inputs):
    """Return an interpreter that has run, and has kept every tensor."""
    model = interpreter.Interpreter(
        model_content=content,
        experimental_op_resolver_type=interpreter.OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    for detail, x in zip(model.get_input_details(), inputs, strict=True):
        model.resize_tensor_input(detail["index"], x.shape)
    model.allocate_tensors()
    for detail, x in zip(model.get_input_details(), inputs):
        model.set_tensor(detail["index"], x)
    model.invoke()
    return model


def results(content, *inputs):
    model = litert(content, *inputs)
    return [model.get_tensor(detail["index"]) for detail in model.get_output_details()]


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


class File:
    """A float graph with the input 0, whose output is its last operator's. Tensors go by number."""

    def __init__(self, x):
        self.x, self.kinds = x, []
        self.graph = schema.SubGraphT(tensors=[], operators=[], inputs=[0])
        self.model = schema.ModelT(3, [], [self.graph], buffers=[schema.BufferT()])
        self.tensor(x.dtype, (1, *x.shape[1:]))

    def tensor(self, dtype, shape=()):
        number, kind = len(self.graph.tensors), getattr(schema.TensorType, np.dtype(dtype).name.upper())
        self.graph.tensors.append(schema.TensorT(list(shape), kind, name=f"tensor {number}"))
        return number

    def store(self, number, values):
        tensor = self.graph.tensors[number]
        tensor.type, tensor.buffer = (
            getattr(schema.TensorType, values.dtype.name.upper()),
            len(self.model.buffers),
        )
        self.model.buffers.append(schema.BufferT(np.frombuffer(values.tobytes(), np.uint8)))
        return number

    def add(self, kind, *inputs, table=None, count=1, dtype="float32", **options):
        """An input is a tensor's number, an array, or a list of int32."""
        arrays = (np.array(x, np.int32) if isinstance(x, list) else x for x in inputs)
        numbers = [x if isinstance(x, int) else self.store(self.tensor(x.dtype, x.shape), x) for x in arrays]
        code = getattr(schema.BuiltinOperator, kind)
        version = 2 if kind == "BROADCAST_TO" else 1
        self.model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), None, version, code))
        self.graph.outputs = [self.tensor(dtype) for _ in range(count)]
        operator = schema.OperatorT(len(self.kinds), numbers, self.graph.outputs)
        if table:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
            operator.builtinOptions = getattr(schema, f"{table}OptionsT")(**options)
        self.graph.operators.append(operator)
        self.kinds.append(kind)
        return self.graph.outputs[0]

    def content(self):
        """Return the file, once LiteRT has worked out its shapes."""
        self.values = litert(packed(self.model), self.x[:1]).get_tensor
        for number, tensor in enumerate(self.graph.tensors):
            tensor.shape = list(self.values(number).shape)
        return packed(self.model)

    def quantize(self, dtype="int8"):
        """Give every float tensor levels, as a converter would. Return the file, and x in the input's."""
        self.content()
        self._set_range(0, self.x.min(), self.x.max(), dtype)
        tensors = self.graph.tensors
        for kind, operator in zip(self.kinds, self.graph.operators):
            x = next((tensors[i] for i in operator.inputs if tensors[i].quantization), None)
            for number in [*operator.inputs, *operator.outputs]:
                if tensors[number].type != schema.TensorType.FLOAT32:
                    continue
                values = self.values(number)
                if kind in LAYERS and number == operator.inputs[1]:
                    steps = self.round_weights(number, LAYERS[kind], dtype)
                elif kind in LAYERS and tensors[number].buffer:
                    self._set_levels(number, steps * x.quantization.scale[0], 0, "int32")
                elif kind in RESCALING:
                    ends = FIXED_RANGES.get(kind, (values.min(), values.max()))
                    self._set_range(number, *ends, dtype)
                else:
                    self._set_levels(number, x.quantization.scale, x.quantization.zeroPoint[0], dtype)
        return packed(self.model), self._codes(self.x, tensors[0], dtype)

    def round_weights(self, number, axis, dtype):
        W = self.values(number)
        if dtype == "uint8":
            return self._set_range(number, W.min(), W.max(), dtype)
        peaks = abs(np.moveaxis(W, axis, 0)).reshape(W.shape[axis], -1).max(axis=1)
        return self._set_levels(number, peaks / 127, 0, dtype, axis)

    def _set_range(self, number, low, high, dtype):
        low, high = min(low, 0), max(high, 0)
        step = (high - low) / 255
        return self._set_levels(number, [step], np.iinfo(dtype).min + round(-low / step), dtype)

    def _set_levels(self, number, steps, zero, dtype, axis=0):
        tensor, steps = self.graph.tensors[number], np.array(steps, np.float32)
        tensor.quantization = schema.QuantizationParametersT(
            scale=steps, zeroPoint=[zero] * len(steps), quantizedDimension=axis
        )
        tensor.type = getattr(schema.TensorType, dtype.upper())
        if tensor.buffer:
            self.store(number, self._codes(self.values(number), tensor, dtype))
        return steps

    def _codes(self, values, tensor, dtype):
        levels, ends = tensor.quantization, np.iinfo(dtype)
        along = [-1 if axis == levels.quantizedDimension else 1 for axis in range(values.ndim)]
        codes = np.rint(values / levels.scale.reshape(along)) + levels.zeroPoint[0]
        return np.asarray(codes).clip(ends.min, ends.max).astype(dtype)
