"""Softmax attention and Gaussian kernels on the GPU.

`steps` is what the shared driver calls. The `dense` method reads the caller's arrays. For the
others, `packing` prepares the keys, and batch entries, causal blocks and `prefix` groups all become
roots of one `tree`, which grows a level at a time. Each level prunes all its `cells` at once, waits
for their summaries, and finishes some through `moments` and some by `pairs`. Gaussian kernels first
try one Gauss transform, by `convolution`.

Per-point data is on the device, and `lists` says which rows are each cell's. Per-cell data is on
the host, where `_planning` is given these `costs`.
"""
