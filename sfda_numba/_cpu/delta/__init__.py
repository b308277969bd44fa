"""Delta attention on the CPU.

`plan` cuts a problem into jobs, and `forward` walks each job a chunk of tokens at a time. A chunk
is staged in a `workspace`, moved into the `frame` where only real decay is left, and then applied
by one of two methods: `chunk` or `recurrent`.
"""

from .launch import solve, works_in_place

__all__ = ["solve", "works_in_place"]
