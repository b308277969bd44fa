"""The home of the numba.cuda kernels, installed as ``sfda_numba._cuda``. It holds none yet."""
