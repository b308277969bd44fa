"""The dense method: every pair, read from the caller's arrays.

Its kernels take values that nobody has checked, and say whether they were plain: finite, and far
from overflow. So a good call reads its inputs once. `launch` cuts a sum into `jobs`, which
keep their queries in the lanes (`strips`) unless there are too few (`rows`). `backward` runs the
kernel for gradients, `adjoint`.
"""

from .backward import try_gradients
from .launch import Request, attend, try_attend

__all__ = ["Request", "attend", "try_attend", "try_gradients"]
