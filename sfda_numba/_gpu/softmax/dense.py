"""The dense method, in two launches. It takes unchecked values, and never waits or copies."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._core.arrays import stretched
from ..._core.problems import Array
from ..._cuda.jit import WARP, Static
from ..._cuda.softmax.dense import Buffers, Limits, Problem, attend_densely
from ..._cuda.softmax.online_softmax import Operands, Variant, shared_bytes
from ..._cuda.softmax.staging import COLUMNS, Inputs, Layout, Workspace, stage_inputs
from ..._cuda.views import PACKET
from ...softmax._budget import GREATEST_SCORE, LARGEST_SINGLE_SCORE, Budget
from ..arrays import xp
from ..replay import CUPY, replayed
from .pairs import MOST_PARTS, packets_for, part_keys, single_rates

# A warp stages at least this many keys, so that writing their summary costs little.
_LEAST_CHUNK = 256
# Calls with up to this many batch axes share their compiled code.
_BATCH_AXES = 2
# The greatest power of two whose inverse is a normal number too, by the size of an element.
_GREATEST_SCALING = {4: 2.0**126, 8: 2.0**1022}


class Arrays(NamedTuple):
    """Of any real dtypes and any strides, with leading axes that broadcast to the batch."""

    q: Array
    k: Array
    v: Array
    bias: Array | None
    mask: Array | None = None
    #: As in `GradientMoments`.
    cotangents: Array | None = None


class DenseResults(NamedTuple):
    #: (batch · n, columns) and (batch · n,). A row that meets an invalid input is NaN.
    output: Array
    lse: Array
    #: (1,): False if no key, value or bias is bad, and no score can be too large.
    error_flag: Array


def solve(
    arrays: Arrays,
    batch: tuple[int, ...],
    scale: float,
    diagonal: int,
    budget: Budget,
    dtype: np.dtype[Any],
) -> DenseResults:
    """The output has this dtype. There must be a query and a key."""

    def call(values: Sequence[Any]) -> DenseResults:
        return _launch(Arrays._make(values), batch, scale, diagonal, budget, dtype)

    name = _launch, batch, scale, diagonal, budget, dtype
    return DenseResults._make(replayed(CUPY, name, arrays, lambda: call(arrays), call))


def _launch(
    arrays: Arrays,
    batch: tuple[int, ...],
    scale: float,
    diagonal: int,
    budget: Budget,
    dtype: np.dtype[Any],
) -> DenseResults:
    (n, d), (m, dv) = arrays.q.shape[-2:], arrays.v.shape[-2:]
    batch = (1,) * (_BATCH_AXES - len(batch)) + batch
    inputs, sets = _broadcast(arrays, batch)
    chunk_keys = max(_LEAST_CHUNK, WARP * -(-m // (WARP * MOST_PARTS)))
    layout = Layout(n, m, -(-n // WARP), -(-m // chunk_keys), chunk_keys)
    work = _workspace(arrays, math.prod(batch), math.prod(sets), layout, budget.dtype)
    warps, staged = len(work.tickets), work.operands
    stage_inputs[math.prod(sets) * layout.chunks + warps, WARP](
        inputs, batch, sets, scale, layout, work
    )

    part_chunks = -(-part_keys(warps * m) // chunk_keys)
    problem = Problem(d, dv, diagonal, -(-layout.chunks // part_chunks), part_chunks)
    has_cotangents, rows = arrays.cotangents is not None, len(work.query_sizes)
    packets, jobs = len(staged.values) + 2 * len(staged.coordinates), warps * problem.parts
    buffers = Buffers(
        xp.empty((len(work.summaries), len(staged.values), PACKET), budget.dtype),
        xp.empty((jobs, packets * PACKET + 1, WARP)),
        xp.empty((rows, dv + 2 * d * has_cotangents), dtype),
        xp.empty(rows),
    )
    fast = Variant(budget.dtype == np.float32, False, has_cotangents, needs_scaling=True)
    variants = Static(fast), Static(fast._replace(is_single=False))
    attend_densely[jobs, WARP, shared_bytes(packets)](
        *variants, problem, _limits(d, scale, budget), layout, work, buffers
    )
    return DenseResults(buffers.output, buffers.lse, work.error_flag)


def _broadcast(arrays: Arrays, batch: tuple[int, ...]) -> tuple[Inputs, tuple[int, ...]]:
    """Views with all their leading axes, and the shape of the sets of keys."""
    q, k, v, bias, mask, cotangents = arrays
    leading = {k.shape[:-2], v.shape[:-2], *(x.shape[:-1] for x in (bias, mask) if x is not None)}
    ones = (1,) * len(batch)
    sets = tuple(map(max, ones, *(ones[len(shape) :] + shape for shape in leading)))

    def view(x: Array | None, axes: tuple[int, ...], rank: int, dtype: Any = float) -> Array:
        if x is None:
            return xp.empty((0,) * (len(axes) + rank), dtype)
        return stretched(x, axes + x.shape[-rank:])

    matrices = view(q, batch, 2), view(k, sets, 2), view(v, sets, 2)
    per_key = view(bias, sets, 1, k.dtype), view(mask, sets, 1, bool)
    return Inputs(*matrices, *per_key, view(cotangents, batch, 2)), sets


def _workspace(
    arrays: Arrays, entries: int, sets: int, layout: Layout, real: np.dtype[Any]
) -> Workspace:
    d, dv, has_cotangents = arrays.k.shape[-1], arrays.v.shape[-1], arrays.cotangents is not None
    terms = max(d + (arrays.bias is not None or arrays.mask is not None), 1)
    queries, keys, single_terms = entries * layout.n, sets * layout.m, terms * (real == np.float32)
    operands = Operands(
        packets_for(queries, terms, float),
        packets_for(keys, terms, float),
        packets_for(keys, dv + 1, real),
        packets_for(queries, dv * has_cotangents, real),
        packets_for(keys, d * has_cotangents, real),
    )
    return Workspace(
        operands,
        packets_for(queries, single_terms, np.float32),
        packets_for(keys, single_terms, np.float32),
        xp.empty((queries, 2)),
        xp.empty((sets, layout.chunks + 1, COLUMNS + len(operands.values) * PACKET)),
        xp.empty((entries * layout.warps, 2), int),
        xp.empty(1, bool),
    )


def _limits(d: int, scale: float, budget: Budget) -> Limits:
    rates = single_rates(budget, d)
    return Limits(
        product_rate=rates.product,
        bias_rate=rates.bias,
        single_score=float(LARGEST_SINGLE_SCORE),
        gain=max(abs(scale), 1.0) * d,
        score=GREATEST_SCORE,
        scaling=_GREATEST_SCALING[budget.dtype.itemsize],
    )
