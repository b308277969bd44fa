"""Delta attention on the GPU."""
