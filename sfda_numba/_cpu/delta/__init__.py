"""Delta attention on the CPU.

`plan` cuts a problem into jobs, and `forward` walks each job a chunk of tokens at a time. A chunk
is staged in a `workspace`, moved into the `frame` where only real decay is left, and then applied
by one of two methods: `chunk` or `recurrent`. Many short sequences of tiny heads go
`batched_recurrent` instead.

`backward` takes a sequence a segment at a time, last first. It replays the segment from a saved
state onto a `tape`, runs each chunk's `adjoint`, and hands the gradients to `unstaging`.

`wy` stages tokens in the same way, and builds the factors of a chunk of any length.
"""

from .launch import gradients, solve, works_in_place
from .tape import segment_length
from .wy import factorize

__all__ = ["factorize", "gradients", "segment_length", "solve", "works_in_place"]
