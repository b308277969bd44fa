"""The rest of a delta layer on the CPU, as `LayerKernels`.

`convolution` and `norm` each have both passes. `decoding` joins their steps with the gates and the
recurrence, so that one call takes a token from a layer's input projections to its output one.
All three pack their operands into scratch space, so there is one kernel for single and half
precision, and one for double.
"""

from .convolution import convolution_gradients, convolve
from .norm import norm_gradients, normalize

__all__ = ["convolution_gradients", "convolve", "norm_gradients", "normalize"]
