"""Number formats. By convention, `import minilow.quantizers as Q`."""

from minilow.quantizers.accumulator import Accumulator
from minilow.quantizers.base import Quantizer
from minilow.quantizers.fixed import Fixed
from minilow.quantizers.formats import BFP, MX, Float
from minilow.quantizers.grouped import GroupedInteger
from minilow.quantizers.learned import LearnedInteger
from minilow.quantizers.signs import Sign, Step
from minilow.quantizers.weights import XNOR, DoReFa, DoReFaActivation, Integer, MinMax, Ternary

__all__ = [
    "BFP",
    "MX",
    "XNOR",
    "Accumulator",
    "DoReFa",
    "DoReFaActivation",
    "Fixed",
    "Float",
    "GroupedInteger",
    "Integer",
    "LearnedInteger",
    "MinMax",
    "Quantizer",
    "Sign",
    "Step",
    "Ternary",
]
