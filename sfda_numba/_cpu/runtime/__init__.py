"""Compilation, threads and scratch space, for the kernels of the CPU."""
