"""What the CPU's kernels run on: compilation, the thread pool and scratch space."""
