"""`sfda` and `attention` on Dask arrays, for inputs beyond one machine or its memory.

Each takes the arguments of its NumPy namesake and returns lazy arrays. Shapes and options are
checked at once, and values when they are computed.
"""

from ._delta import sfda
from ._softmax import attention

__all__ = ["attention", "sfda"]
