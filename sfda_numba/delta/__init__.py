"""Delta attention: the public functions, and the checks of their arguments."""

from ._sfda import sfda
from ._vjp import sfda_vjp

__all__ = ["sfda", "sfda_vjp"]
