"""The kernels of softmax attention.

A launch serves many cells, which are boxes of queries with the keys that can matter to them. It is
cut into `jobs` for one warp each. `cells` has the form that scores take in a box, and `pruning`
drops the keys that can't matter there. The `leaves` are summed over their `online_softmax`, once their
`operands` are staged; other cells through `splines`, with a `transform` between their grids and
`results` to write the result. The `dense` method sums `online_softmax` too, after its own `staging`.

In the tree, queries and keys are float64 rows of d coordinates. A key's row ends with its bias, and
a query's with 1. No size is compiled in, so each kernel has one variant for each precision.
"""
