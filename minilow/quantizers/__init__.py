"""Number formats. By convention, `import minilow.quantizers as Q`."""

from minilow.quantizers.base import Quantizer
from minilow.quantizers.signs import Sign, Step
from minilow.quantizers.weights import XNOR, DoReFa, DoReFaActivation, Integer, Ternary

__all__ = ["XNOR", "DoReFa", "DoReFaActivation", "Integer", "Quantizer", "Sign", "Step", "Ternary"]
