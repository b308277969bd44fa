"""The backward pass of a softmax sum, for either score on any backend.

`rows` chooses a method for each query. Where scores are moderate about one origin, `two_pass` finds
the gradients from two more forward `sums`, with the formulas of `scores`. The other queries are cut
into cells on the host. A compact cell gets two passes about an origin of its own, and the rest are
summed pair by pair, each row relative to its best key.
"""

from .rows import gradients
from .sums import times_exp

__all__ = ["gradients", "times_exp"]
