"""Delta attention on the CPU.

`plan` cuts a problem into jobs, and `forward` runs each job a chunk of tokens at a time. `staging`
packs a chunk into a `workspace` and moves it into the `frame` where only real decay is left. It is
then applied by one of two methods: `chunk`, with its `factors`, or `recurrent`. Many short
sequences of tiny heads go to `batched_recurrent` instead.

`backward` takes a sequence a segment at a time, last first. It recomputes the segment from a
checkpoint onto a `tape`, runs each chunk's `adjoint`, and hands the gradients to `unstaging`.

`wy` stages tokens in the same way, and builds the factors of a chunk of any length. `template` is
the delta rule with dense transition matrices.
"""

from .launch import gradients, solve, works_in_place
from .tape import segment_length
from .wy import factorize

__all__ = ["factorize", "gradients", "segment_length", "solve", "works_in_place"]
