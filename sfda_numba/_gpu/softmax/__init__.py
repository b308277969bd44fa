"""Softmax attention and Gaussian kernels on the GPU.

`launch` picks a method, and packs the arrays as `sums`. Batch entries, causal blocks and `prefix`
groups are all roots of one `tree`, which is grown a level at a time. Each level makes one `survey`
of all its cells, waits for their summaries, and finishes some through `moments` and some by
`pairs`. Gaussian kernels first try one `convolution`. The `dense` method needs none of that.

Whatever has an entry for each point is on the device, and `lists` says which rows are each cell's.
Whatever has an entry for each cell is on the host, where `_planning` is given these `costs`.
"""

from .dense import Arrays
from .launch import attend, attend_unchecked

__all__ = ["Arrays", "attend", "attend_unchecked"]
