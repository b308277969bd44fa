"""The rest of a delta layer on NumPy arrays, as a `Rule` for each part. `torch` makes them public.

Each takes half precision as it lies, and gives results in the dtype of its `x`.
"""
