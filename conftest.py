# These import CuPy, which --doctest-modules mustn't need.
collect_ignore = ["sfda_numba/_cuda", "sfda_numba/_gpu"]
