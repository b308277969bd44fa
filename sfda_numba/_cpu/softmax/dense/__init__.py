"""The dense method: every pair, read from the caller's arrays.

Its kernels take unchecked values, and report whether they were *safe*: finite, and far from
overflow. So a good call reads its inputs once. `launch` cuts a sum into `jobs` for the `prefill`
kernel, or with few queries for `decode`. `backward` runs the kernel for gradients, `adjoint`.
"""

from .backward import least_precision, try_gradients
from .launch import attend, try_attend

__all__ = ["attend", "least_precision", "try_attend", "try_gradients"]
