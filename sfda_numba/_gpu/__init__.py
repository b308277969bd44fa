"""The CUDA backend: from problems to launches. Only `arrays` and `placement` load without it."""
