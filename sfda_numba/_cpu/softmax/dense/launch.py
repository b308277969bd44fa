"""From a problem to jobs, and from their results to the problem's."""

import functools
from typing import Any, NamedTuple

import numpy as np

from ...._budget import Budget
from ...._problems import ONLY_ENTRY, Array, AttentionProblem, GaussianProblem
from ... import threads
from ...machine import VECTOR_BYTES
from ...scratch import padded
from ...simd import Erased
from ...transfer import readable
from ..costs import COSTS
from ..direct import KEYS, LATER_KEYS, NO_PAIRS, OWN_KEY, QUERIES
from ..merging import merge_stacked
from . import rows, strips
from .jobs import Head, Options

_NO_ROOTS = np.empty(0)
_STRIP = VECTOR_BYTES // 2
# A sum is cut into up to so many jobs, if each would take so many seconds.
_ENOUGH_JOBS, _SHORTEST_JOB = 32, 3e-4
# The keys are cut rather than the queries if they outnumber them so many times.
_LOPSIDED = 16


class Results(NamedTuple):
    output: Array
    lse: Array
    is_plain: bool


def attend(
    problem: AttentionProblem,
    budget: Budget,
    dtype: np.dtype[Any],
    wants_lse: bool,
    is_wary: bool,
    workers: int,
    progress: bool,
) -> Results:
    """With outputs of this dtype. Unless it `is_wary`, they are right for any finite values."""
    rule = LATER_KEYS if problem.diagonal < problem.k.shape[1] - 1 else NO_PAIRS
    return _solve(problem, _NO_ROOTS, rule, budget, dtype, wants_lse, is_wary, workers, progress)


def gaussian(
    problem: GaussianProblem,
    budget: Budget,
    dtype: np.dtype[Any],
    wants_lse: bool,
    workers: int,
    progress: bool,
) -> Results:
    """It is always wary, as points may be too many bandwidths apart for it. It takes no probes."""
    q, k, v, bias, gain, skips_own, eps, precision, _ = problem
    roots = np.zeros(padded(len(gain), _STRIP))
    np.sqrt(gain, out=roots[: len(gain)])
    entry = AttentionProblem(
        q[None], k[None], v[None], bias[None], ONLY_ENTRY, 1, 0, eps, precision
    )
    rule = OWN_KEY if skips_own else NO_PAIRS
    output, lse, is_plain = _solve(
        entry, roots, rule, budget, dtype, wants_lse, True, workers, progress
    )
    return Results(output[0], lse[0], is_plain)


def _solve(
    problem: AttentionProblem,
    roots: Array,
    rule: int,
    budget: Budget,
    dtype: np.dtype[Any],
    wants_lse: bool,
    is_wary: bool,
    workers: int,
    progress: bool,
) -> Results:
    q, k, v, bias, which, scale, diagonal, _, precision, probes = problem
    batch, (_, n, d), (_, m, dv) = len(which), q.shape, v.shape
    columns = dv + 2 * d if probes else dv
    queries, keys, parts, jobs, seconds, rates, terms = _plan(batch, n, m, d, columns, budget)
    options = Options(float(scale), roots, rule, diagonal, rates, terms, is_wary, queries, keys)

    output = np.empty((parts * batch, n, columns), dtype if parts == 1 else float)
    lse = np.empty((parts * batch, n if wants_lse or parts > 1 else 0))
    erased = output.view(Erased)
    inputs = readable(q, precision), readable(k, precision), readable(v, precision)
    head = Head(*inputs, probes.vectors.view(Erased) if probes else erased, bias, erased, lse)

    def by_rows(shift: threads.Shift) -> bool:
        return rows.solve(head, which, options, rows.scratch(d, dv), shift)

    def by_strips(shift: threads.Shift) -> bool:
        room = strips.scratch(budget.dtype, d, dv, bool(probes))
        return strips.solve(head, which, options, room, shift)

    shares = min(threads.useful_threads(workers, seconds), jobs), seconds, len(output) * n
    has_few = n <= rows.QUERIES and not probes and rule != OWN_KEY
    is_plain = has_few and all(threads.run(by_rows, *shares, progress, jobs))
    is_plain = is_plain or all(threads.run(by_strips, *shares, progress, jobs))
    if parts > 1 and (is_plain or not is_wary):
        stacks = output.reshape(parts, batch * n, columns), lse.reshape(parts, batch * n)
        output, lse = np.empty((batch, n, columns), dtype), np.empty((batch, n))
        merge_stacked(*stacks, output.reshape(batch * n, columns), lse.ravel())
    return Results(output, lse if wants_lse else lse[:, :0], is_plain)


@functools.lru_cache(maxsize=64)
def _plan(batch: int, n: int, m: int, d: int, columns: int, budget: Budget) -> tuple[Any, ...]:
    """The queries and keys in a job; the parts of the keys; the jobs; their time; their limits.

    The cut affects the rounding, so it can't depend on the workers.
    """
    seconds = batch * (n + _STRIP) * (m + 8) * COSTS.pair_seconds(d, columns, budget)
    wanted = min(_ENOUGH_JOBS, 2 * int(1 + seconds / _SHORTEST_JOB / 2)) // batch
    blocks, keys = -(-n // QUERIES), m
    if m >= _LOPSIDED * n and seconds > _SHORTEST_JOB:
        keys = padded(-(-m // max(1, wanted // blocks)), KEYS)
    elif n > 2 * _STRIP:
        blocks = padded(max(blocks, min(wanted, max(2, n // (QUERIES // 2)))), 1 + batch % 2)
    queries, parts = min(QUERIES, padded(-(-n // blocks), _STRIP)), -(-m // keys)
    jobs = batch * parts * -(-n // queries)
    return queries, keys, parts, jobs, seconds, budget.single_scores(d), budget.largest_terms(d)
