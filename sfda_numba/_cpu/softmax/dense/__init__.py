"""The dense method: every pair, read from the caller's arrays.

Its kernels take values that nobody has checked, and say whether they were plain: finite, and far
from overflow. So a good call reads its inputs once. `launch` cuts a sum into `jobs`, which
keep their queries in the lanes (`strips`) unless there are too few (`rows`).
"""

from .backward import gradients
from .launch import attend, gaussian

__all__ = ["attend", "gaussian", "gradients"]
