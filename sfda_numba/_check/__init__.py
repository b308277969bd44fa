"""The command ``python -m sfda_numba``, which runs the kernels against the reference."""
