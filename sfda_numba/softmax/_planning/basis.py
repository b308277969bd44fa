"""Fewer coordinates for the same scores, when the queries or the keys have low rank.

Whatever has a row for each point stays where the call runs. The small matrices are on the host.
"""

from typing import Literal, NamedTuple

import numpy as np

from ..._core.arrays import namespace, to_device, to_host
from ..._core.blas import serial_blas, serial_blas_for
from ..._core.problems import Array

_SAMPLE = 24


class Reduction(NamedTuple):
    """``q @ k.T`` is within `error` of ``queries @ keys.T + row_terms[:, None]``."""

    queries: Array
    keys: Array
    row_terms: Array
    error: float


def sample(x: Array, count: int, order: Literal["K", "F"] = "K") -> Array:
    """Up to `count` evenly spaced rows, on the host."""
    rows: Array = to_host(x[:: -(-len(x) // count)])
    return rows.astype(float, order)


@np.errstate(all="ignore")
def sampled_rank(q: Array, k: Array, allowance: float) -> int:
    """Part of the data can only have a lower rank, so a sample rules out most inputs quickly."""
    few_k = sample(k, _SAMPLE)
    with serial_blas_for(few_k.size):
        scores = sample(q, _SAMPLE) @ (few_k - few_k[0]).T
    if not (largest := float(abs(scores).max())) < np.inf:
        return _SAMPLE
    sizes = np.linalg.svd(scores, compute_uv=False)
    noise = _SAMPLE * (2 * allowance + 1e-14 * largest)
    return int(np.count_nonzero(sizes > noise))


def reduce(
    q: Array, k: Array, is_kept: Array, most_axes: int, allowance: float
) -> Reduction | None:
    """The fewest axes that keep the kept keys' scores within the allowance, if few enough."""
    k = k if is_kept.all() else k[is_kept]
    if sampled_rank(q, k, allowance) > most_axes:
        return None
    with np.errstate(all="ignore"), serial_blas():
        q, centre = q.astype(float, copy=False), k.mean(axis=0, dtype=float)
        q_unit, q_axes = _principal(q)
        k_unit, k_axes = _principal(np.subtract(k, centre, dtype=float))
        row_terms = q @ centre
        left, strengths, right = np.linalg.svd(q_axes @ k_axes.T)
        roots = np.sqrt(strengths)
        queries, keys = (
            to_device(left * roots, namespace(q_unit)).T @ q_unit,
            to_device(right.T * roots, namespace(k_unit)).T @ k_unit,
        )
        errors = _greatest_norms(queries, most_axes) * _greatest_norms(keys, most_axes)
        # The change of basis spreads the rounding of the largest points over all the others.
        errors += 2.0**-52 * q.shape[1] * np.linalg.norm(q_axes) * np.linalg.norm(k_axes)
    if not errors[-1] <= allowance:
        return None
    rank = max(1, int(np.argmax(errors <= allowance)))
    all_keys = namespace(is_kept).zeros((len(is_kept), rank))
    all_keys[is_kept] = keys[:rank].T
    return Reduction(queries[:rank].T, all_keys, row_terms, float(errors[rank]))


def _greatest_norms(coordinates: Array, most_axes: int) -> Array:
    """For r from 0 to `most_axes`, the greatest norm of a point's coordinates after the first r."""
    squares = np.einsum("ij,ij->j", coordinates[most_axes:], coordinates[most_axes:])
    suffixes = np.vstack([squares, coordinates[:most_axes][::-1] ** 2]).cumsum(axis=0)[::-1]
    greatest: Array = to_host(suffixes.max(axis=1))
    return np.sqrt(greatest)


def _principal(x: Array) -> tuple[Array, Array]:
    """Coordinates in [-1, 1], as rows, and orthogonal axes with ``x = coordinates.T @ axes``."""
    scaled = x / max(float(x.max()), -float(x.min()), 1e-300)
    directions = np.linalg.eigh(to_host(scaled.T @ scaled))[1].T
    coordinates = to_device(directions, namespace(x)) @ x.T
    sizes = np.maximum(coordinates.max(axis=1), -coordinates.min(axis=1)).clip(1e-300)[:, None]
    coordinates /= sizes
    return coordinates, directions * to_host(sizes)
