"""Kernel density estimation and regression, as scikit-learn estimators."""

from ._density import KernelDensity
from ._regression import KernelRegression

__all__ = ["KernelDensity", "KernelRegression"]

# Pickles then name this module, and don't depend on where the classes are defined.
KernelDensity.__module__ = KernelRegression.__module__ = __name__
