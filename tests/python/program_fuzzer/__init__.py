"""A differential fuzzer of whole PyTorch programs, against eager.

A seed gives a small function and a way to call it for several steps: with inputs that share memory,
keep state, change size and need gradients. Both eager and the compiled function are driven so, and
must agree in values, types, strides, aliasing, mutations, gradients and errors.
"""

from program_fuzzer.compare import disagreement
from program_fuzzer.generator import generate

__all__ = ["disagreement", "generate"]
