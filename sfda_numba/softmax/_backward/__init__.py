"""The backward pass of a softmax sum, for either score on any backend."""
