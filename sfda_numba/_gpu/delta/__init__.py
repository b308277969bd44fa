"""Delta attention on the GPU.

`operands` puts a problem in the form that kernels take, by way of the `frame` if it has a control.
`passes` runs one of the two methods over it, as cut up by `plan`. `backward` runs the chunk method
in both directions and then takes the tokens' gradients from the records, and `wy` builds factors.
Nothing here waits for the device, unless it is asked whether the results are finite.
"""

from .backward import gradients
from .forward import solve
from .wy import factorize

__all__ = ["factorize", "gradients", "solve"]
