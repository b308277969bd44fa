"""Delta attention: the public functions, and the checks of their arguments."""

from ._operators import ChunkSummary, Control, DenseOperator, Operator, WYFactors
from ._sfda import sfda
from ._vjp import sfda_vjp
from ._wy import chunk_summary, prefix_factors, prefix_outputs, wy_factors

__all__ = [
    "ChunkSummary",
    "Control",
    "DenseOperator",
    "Operator",
    "WYFactors",
    "chunk_summary",
    "prefix_factors",
    "prefix_outputs",
    "sfda",
    "sfda_vjp",
    "wy_factors",
]
