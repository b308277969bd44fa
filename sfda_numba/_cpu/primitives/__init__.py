"""Steps that kernels of both halves share: elementary functions, and packing of blocks."""
