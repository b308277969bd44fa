"""Inputs that nothing was tuned to, each beside the fastest of its peers."""
