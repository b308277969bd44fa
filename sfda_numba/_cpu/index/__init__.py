"""The key index: k-d trees over the keys, with Chebyshev moments in their nodes.

`store` holds the keys as they were given. `forest` keeps a few trees over runs of them, which
`tree` builds and `walk` queries. The arithmetic of the moments is in `moments` and `expansion`.
"""
