"""Semidirect Fourier Delta Attention on NumPy arrays, compiled with Numba."""

from .delta import sfda

__all__ = ["sfda"]
