"""The kernels of softmax attention.

A launch serves many cells, which are boxes of queries with the keys that can matter to them. It is
cut into `jobs` of one warp each. `cells` has the form that scores take in a box, and `pruning`
drops the keys that can't matter there. The `leaves` stage their `operands` and run the
`online_softmax`. Other cells are spread on grids by `splines`, go through a `transform`, and are
interpolated into `results`. The `dense` method runs the same online softmax after its `staging`.

In the tree, queries and keys are float64 rows of d coordinates. A key's row ends with its bias, and
a query's with 1. No size is compiled in, so each kernel has one variant for each precision.
"""
