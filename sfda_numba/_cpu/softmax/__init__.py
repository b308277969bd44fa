"""Softmax attention and Gaussian kernels on the CPU.

`launch` has the entry points, and `steps` is what the shared driver calls. `dense` sums every pair.
For the other methods, `packing` prepares the keys, and `tree` or `prefix` cuts the queries into
`cells`. After `pruning`, a cell is summed pair by pair (`leaves`) or through `moments`, whose grids
`peeling` keeps free of outliers. Gaussian kernels first try one Gauss transform, by `convolution`.
Pairs go through `online_softmax`, and `grids` and `splines` spread and interpolate. The rules for
all those choices are in `_planning`, which is given these kernels' `costs`.

Gradients whose scores are too large for one origin are cut up by `backward` and summed by `sparse`.
"""
