# These import CuPy, which --doctest-modules mustn't need.
collect_ignore = [
    "sfda_numba/_gpu/tensors.py",
    "sfda_numba/_cuda",
    "sfda_numba/_gpu/delta",
    "sfda_numba/_gpu/softmax",
]
