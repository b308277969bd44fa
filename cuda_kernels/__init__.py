"""The GPU kernels, in numba.cuda. They take checked CuPy arrays, and import nothing above them."""

import numpy as np

# numba-cuda 0.30 registers this alias as it loads, although NumPy 2.5 has removed it.
vars(np).setdefault("row_stack", np.vstack)
