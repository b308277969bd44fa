"""The CPU backend: a runtime, a vector notation, and the kernels built on them."""
