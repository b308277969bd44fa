"""The CUDA backend: from problems to launches. `backend` and `placement` load without CuPy."""
