"""The kernels of delta attention."""
