"""What delta attention and softmax attention share, for every backend."""
