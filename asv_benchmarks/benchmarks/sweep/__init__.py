"""Inputs of many shapes, types and layouts, each beside the fastest of its peers."""
