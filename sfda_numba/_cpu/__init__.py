"""The CPU backend: vectors, threads and the JIT decorators, and the kernels built on them."""
