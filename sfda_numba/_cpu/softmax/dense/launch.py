"""From a problem to jobs, and from their results to the problem's."""

import functools
from typing import Any, NamedTuple

import numpy as np

from ....softmax._budget import Budget
from ....softmax._planning.report import Choice, current_plan
from ....softmax._problem import Results, SoftmaxProblem
from ...primitives.packing import STRIP, readable
from ...runtime import threads
from ...runtime.scratch import padded
from ..costs import COSTS
from ..direct import KEYS, LATER_KEYS, NO_PAIRS, OWN_KEY, QUERIES
from ..merging import merge_stacked
from . import rows, strips
from .jobs import Cut, Head, Options

_NO_ROOTS = np.empty(0)
# A sum is cut into up to so many jobs, if each would take so many seconds.
_ENOUGH_JOBS, _SHORTEST_JOB = 32, 3e-4
# The keys are cut rather than the queries if they outnumber them so many times.
_LOPSIDED = 16


class Request(NamedTuple):
    #: Of the outputs.
    dtype: np.dtype[Any]
    wants_lse: bool
    workers: int
    progress: bool


def attend(problem: SoftmaxProblem, budget: Budget, request: Request) -> Results:
    """The results for a dot-product score, and values that have been checked."""
    results = _solve(problem, budget, request, is_wary=False)
    assert results
    return results


def try_attend(problem: SoftmaxProblem, request: Request) -> Results | None:
    """Those of any problem, or None if its values aren't plain.

    Points that are too many bandwidths apart aren't plain.
    """
    results = _solve(problem, Budget.for_pairs(problem.eps, problem.dtype), request, is_wary=True)
    if results and (plan := current_plan()):
        plan.choices.append(Choice("dense", len(problem.which), problem.q.shape[2]))
    return results


def _solve(
    problem: SoftmaxProblem, budget: Budget, request: Request, is_wary: bool, may_part: bool = True
) -> Results | None:
    q, k, v, bias, which, (scale, gain), diagonal, _, precision, skips_own, probes = problem
    dtype, wants_lse, workers, progress = request
    batch, (_, n, d), (_, m, dv) = len(which), q.shape, v.shape
    columns = dv + 2 * d if probes else dv
    roots, rule = _NO_ROOTS, LATER_KEYS if diagonal < m - 1 else NO_PAIRS
    if gain is not None:
        roots, rule, diagonal = np.zeros(padded(d, STRIP)), OWN_KEY if skips_own else NO_PAIRS, 0
        np.sqrt(gain, out=roots[:d])
    cut, parts, load = _plan(batch, n, m, d, columns, budget, may_part)
    options = Options(scale, roots, rule, diagonal, is_wary, cut)

    output = np.empty((parts * batch, n, columns), dtype if parts == 1 else float)
    lse = np.empty((parts * batch, n if wants_lse or parts > 1 else 0))
    inputs = readable(q, precision), readable(k, precision), readable(v, precision)
    head = Head(*inputs, probes.cotangents if probes else output, bias, output, lse)

    def is_plain(kernel: Any, *work: Any) -> bool:
        return threads.run(kernel, (head, which, options), work, load, workers, progress)

    has_few = n <= rows.MOST_QUERIES and not probes and rule != OWN_KEY
    is_done = has_few and is_plain(rows.solve, rows.scratch, d, dv)
    is_done = is_done or is_plain(strips.solve, strips.scratch, budget.dtype, d, dv, bool(probes))
    if is_wary and not is_done:
        return None
    if parts > 1:
        stacks = output.reshape(parts, batch * n, columns), lse.reshape(parts, batch * n)
        output, lse = np.empty((batch, n, columns), dtype), np.empty((batch, n))
        merge_stacked(*stacks, output.reshape(batch * n, columns), lse.ravel())
        # A huge `lse` has rounded away how many keys tie in its part.
        if abs(lse).max(initial=0, where=lse > -np.inf) > cut.largest_terms:
            return _solve(problem, budget, request, is_wary, may_part=False)
    return output, lse if wants_lse else lse[:, :0]


@functools.lru_cache(maxsize=64)
def _plan(
    batch: int, n: int, m: int, d: int, columns: int, budget: Budget, may_part: bool
) -> tuple[Cut, int, threads.Load]:
    """The cut, the parts of the keys and the load. They can't depend on the workers."""
    seconds = batch * (n + STRIP) * (m + 8) * COSTS.pair_seconds(d, columns, budget)
    wanted = min(_ENOUGH_JOBS, 2 * int(1 + seconds / _SHORTEST_JOB / 2)) // batch
    blocks, keys = -(-n // QUERIES), m
    if may_part and m >= _LOPSIDED * n and seconds > _SHORTEST_JOB:
        keys = padded(-(-m // max(1, wanted // blocks)), KEYS)
    elif n > 2 * STRIP:
        blocks = padded(max(blocks, min(wanted, max(2, n // (QUERIES // 2)))), 1 + batch % 2)
    queries, parts = min(QUERIES, padded(-(-n // blocks), STRIP)), -(-m // keys)
    cut = Cut(queries, keys, budget.single_scores(d), budget.largest_terms(d))
    return cut, parts, threads.Load(batch * parts * -(-n // queries), seconds, batch * parts * n)
