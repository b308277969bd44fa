"""From a problem to jobs, and from their results to the problem's."""

import functools
from typing import Any, NamedTuple

import numpy as np

from ...._core.backend import Execution
from ....softmax._budget import Budget
from ....softmax._planning.report import Choice, current_plan
from ....softmax._problem import Results, SoftmaxProblem
from ...primitives.packing import STRIP, readable
from ...runtime import replay, threads
from ...runtime.recording import Launch
from ...runtime.scratch import padded
from ..costs import COSTS
from ..merging import merge_stacked
from ..online_softmax import KEYS, LATER_KEYS, NO_PAIRS, OWN_KEY, QUERIES
from . import decode, prefill
from .jobs import Head, JobSpec, Options

_NO_WIDTHS = np.empty(0)
# A sum is cut into up to `_ENOUGH_JOBS` jobs, each of at least `_SHORTEST_JOB` seconds.
_ENOUGH_JOBS, _SHORTEST_JOB = 32, 3e-4
# The keys are split, as in flash decoding, if they outnumber the queries by this factor.
_LOPSIDED = 16


class _Request(NamedTuple):
    #: Of the outputs.
    dtype: np.dtype[Any]
    wants_lse: bool
    workers: int
    progress: bool


def attend(
    problem: SoftmaxProblem, budget: Budget, wants_lse: bool, workers: int, progress: bool
) -> Results:
    """The results in float64, for a dot-product score and values that have been checked."""
    request = _Request(np.dtype(float), wants_lse, workers, progress)
    results = _solve(problem, budget, request, aborts_if_unsafe=False)
    assert results
    return results


def try_attend(
    problem: SoftmaxProblem, dtype: np.dtype[Any], wants_lse: bool, how: Execution
) -> Results | None:
    """The results for unchecked values, or None if they aren't safe.

    Gaussian scores are unsafe too if the points are so far apart that their terms would cancel.
    """
    budget = Budget.for_pairs(problem.eps, problem.dtype)
    request = _Request(dtype, wants_lse, how.workers, how.progress)
    results = _solve(problem, budget, request, aborts_if_unsafe=True)
    if results and (plan := current_plan()):
        plan.choices.append(Choice("dense", len(problem.which), problem.q.shape[2]))
    return results


def _solve(
    problem: SoftmaxProblem,
    budget: Budget,
    request: _Request,
    aborts_if_unsafe: bool,
    may_split_keys: bool = True,
) -> Results | None:
    q, k, v, which = problem.q, problem.k, problem.v, problem.which
    (scale, gain), diagonal, precision = problem.score, problem.diagonal, problem.dtype
    dtype, wants_lse, workers, progress = request
    batch, (_, n, d), (_, m, dv) = len(which), q.shape, v.shape
    moments = problem.gradient_moments
    columns = dv + 2 * d if moments else dv
    inverse_widths, rule = _NO_WIDTHS, LATER_KEYS if diagonal < m - 1 else NO_PAIRS
    if gain is not None:
        rule, diagonal = OWN_KEY if problem.skips_own else NO_PAIRS, 0
        inverse_widths = np.zeros(padded(d, STRIP))
        np.sqrt(gain, out=inverse_widths[:d])
    spec, parts, load = _plan(batch, n, m, d, columns, budget, may_split_keys)
    options = Options(scale, inverse_widths, rule, diagonal, aborts_if_unsafe, spec)

    output = np.empty((parts * batch, n, columns), dtype if parts == 1 else float)
    lse = np.empty((parts * batch, n if wants_lse or parts > 1 else 0))
    inputs = readable(q, precision), readable(k, precision), readable(v, precision)
    head = Head(*inputs, moments.cotangents if moments else output, problem.bias, output, lse)

    def is_safe(kernel: Any, *work: Any) -> bool:
        return replay.run(Launch(kernel, (head, which, options), work, load, workers), progress)

    has_few = n <= decode.MOST_QUERIES and not moments and rule != OWN_KEY
    is_done = has_few and is_safe(decode.solve, decode.scratch, d, dv)
    is_done = is_done or is_safe(prefill.solve, prefill.scratch, budget.dtype, d, dv, bool(moments))
    if aborts_if_unsafe and not is_done:
        return None
    if parts > 1:
        stacks = output.reshape(parts, batch * n, columns), lse.reshape(parts, batch * n)
        output, lse = np.empty((batch, n, columns), dtype), np.empty((batch, n))
        merge_stacked(*stacks, output.reshape(batch * n, columns), lse.ravel())
        # A huge `lse` has rounded away how many keys tie in its part.
        if abs(lse).max(initial=0, where=lse > -np.inf) > spec.largest_terms:
            return _solve(problem, budget, request, aborts_if_unsafe, may_split_keys=False)
    return output, lse if wants_lse else lse[:, :0]


@functools.lru_cache(maxsize=64)
def _plan(
    batch: int, n: int, m: int, d: int, columns: int, budget: Budget, may_split_keys: bool
) -> tuple[JobSpec, int, threads.Load]:
    """The job's size, the number of key splits and the load. None may depend on the workers."""
    seconds = batch * (n + STRIP) * (m + 8) * COSTS.pair_seconds(d, columns, budget)
    wanted = min(_ENOUGH_JOBS, 2 * int(1 + seconds / _SHORTEST_JOB / 2)) // batch
    blocks, keys = -(-n // QUERIES), m
    if may_split_keys and m >= _LOPSIDED * n and seconds > _SHORTEST_JOB:
        keys = padded(-(-m // max(1, wanted // blocks)), KEYS)
    elif n > 2 * STRIP:
        blocks = padded(max(blocks, min(wanted, max(2, n // (QUERIES // 2)))), 1 + batch % 2)
    queries, parts = min(QUERIES, padded(-(-n // blocks), STRIP)), -(-m // keys)
    spec = JobSpec(queries, keys, budget.single_scores(d), budget.largest_terms(d))
    return spec, parts, threads.Load(batch * parts * -(-n // queries), seconds, batch * parts * n)
