"""How a softmax sum is cut up and which way each part is summed, for any backend.

A backend brings its `costs`. `methods` says whether anything can beat the sum over all pairs, and
`basis` and `columns` drop the axes that carry no score. `causal` cuts a triangle of pairs into
rectangles, and `prefix` a line into groups. `cells` says what becomes of a box of queries, and
`grids` sizes its `splines`. `convolution` and `gaussian_taps` plan the Gauss transform.
`report` records what was chosen.
"""
