"""Softmax attention on the GPU."""
