"""The planned Gauss transform: a sum of blocks, each by one `grid` or by its near `pairs`."""

from .operator import plan

__all__ = ["plan"]
