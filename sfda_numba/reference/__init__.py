"""The algorithms in plain NumPy, as the papers state them. They share no code with the kernels."""
