"""The kernels of softmax attention."""
