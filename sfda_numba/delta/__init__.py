"""Delta attention: the public functions, and the checks of their arguments."""

from ._sfda import sfda

__all__ = ["sfda"]
