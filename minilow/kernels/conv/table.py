"""The table that chooses the kernel of a convolution, or of an adjoint, from the types of its operands."""

from minilow.kernels.conv import accumulation, bits, depthwise, direct, integers, unfolded
from minilow.kernels.conv.geometry import ConvolutionGeometry
from minilow.kernels.matmul import table
from minilow.kernels.matmul.table import Candidate, Table
from minilow.kernels.operand import Engine, Operand, Plan

_EXACT_DEPTHWISE = Candidate(depthwise.exact_convolution, depthwise.exact_convolution_suits)
_INTEGER_CONVOLUTION = [_EXACT_DEPTHWISE, Candidate(integers.convolution, integers.convolution_suits)]
_INTEGER_INPUT_GRADIENT = [
    Candidate(depthwise.exact_input_gradient, depthwise.exact_input_gradient_suits),
    Candidate(integers.input_gradient_by_blocks, integers.has_few_inputs),
    Candidate(integers.input_gradient, integers.input_gradient_suits),
]
_INTEGER_WEIGHT_GRADIENT = [
    Candidate(depthwise.exact_weight_gradient, depthwise.exact_weight_gradient_suits),
    Candidate(integers.weight_gradient_by_tables, integers.tables_suit),
    Candidate(integers.direct_weight_gradient, integers.has_few_outputs),
    Candidate(integers.weight_gradient, integers.weight_gradient_suits),
]

# The settings are the convolution and the engine. The jobs multiply x by w, g by w, and g by x.
KERNELS = Table(
    {
        ("convolution", "bits", "bits"): [
            _EXACT_DEPTHWISE,
            Candidate(bits.direct, bits.is_narrow),
            Candidate(bits.unfolded),
        ],
        ("convolution", "integers", "integers"): _INTEGER_CONVOLUTION,
        ("convolution", "integers", "bits"): _INTEGER_CONVOLUTION,
        ("convolution", "bits", "integers"): _INTEGER_CONVOLUTION,
        ("convolution", "integers", "accumulated"): [Candidate(accumulation.convolution)],
        ("convolution", "bits", "accumulated"): [Candidate(accumulation.convolution)],
        ("convolution", "floats", "bits"): [Candidate(bits.scattered, bits.scattering_suits)],
        ("convolution", "floats", "floats"): [
            Candidate(depthwise.convolution, depthwise.filters_suit),
            Candidate(direct.convolution, direct.uses_pool),
            Candidate(unfolded.convolution),
        ],
        ("input gradient", "integers", "integers"): _INTEGER_INPUT_GRADIENT,
        ("input gradient", "integers", "bits"): _INTEGER_INPUT_GRADIENT,
        ("input gradient", "floats", "bits"): [Candidate(bits.input_gradient, bits.input_gradient_suits)],
        ("input gradient", "floats", "floats"): [
            Candidate(depthwise.input_gradient, depthwise.filters_suit),
            Candidate(direct.input_gradient, direct.input_gradient_suits),
            Candidate(unfolded.input_gradient),
        ],
        ("weight gradient", "integers", "integers"): _INTEGER_WEIGHT_GRADIENT,
        ("weight gradient", "integers", "bits"): _INTEGER_WEIGHT_GRADIENT,
        ("weight gradient", "floats", "bits"): [Candidate(bits.weight_gradient, bits.weight_gradient_suits)],
        ("weight gradient", "floats", "floats"): [
            Candidate(depthwise.weight_gradient, depthwise.weight_gradient_suits),
            Candidate(direct.weight_gradient, direct.uses_pool),
            Candidate(unfolded.weight_gradient),
        ],
    }
)


def plan(
    job: str, a: Operand, b: Operand, conv: ConvolutionGeometry, engine: Engine, *arguments: object
) -> Plan:
    """Return the plan of a job of this table."""
    return table.look_up(KERNELS, job, a, b, (conv, engine), *arguments)
