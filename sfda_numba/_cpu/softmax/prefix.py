"""The prefix method, for scores on a line: moments that accumulate along the sorted keys.

Let t in [0, 1] be a key's distance from the end of the keys that a query prefers, over their range.
Its weight is exp(−σt), where σ is the query's *size*, and only the prefix t < window / σ matters.
For a prefix of length L, with z = σL,

    Σ_j v_j exp(−σ t_j) = exp(−z) Σ_n zⁿ moments[n],        moments[n] = Σ_j v_j (1 − t_j/L)ⁿ / n!

So a query is one polynomial. Unlike powers of the keys themselves, these terms can't cancel, and
each prefix's moments follow from those of the one before.

The keys are sorted only into bins, which widen with t as floating-point numbers do. Each key goes
into a bin of its nearer end, so one pass serves queries of both signs.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from ..._core.problems import Array
from ...softmax._budget import Budget
from ...softmax._planning.costs import CHANNELS
from ...softmax._problem import Results
from ..primitives.packing import readable
from ..runtime.fork_join import ForkJoinPool, pieces
from ..runtime.jit import inline, kernel, step
from ..runtime.scratch import aligned, padded, reused
from ..simd import AnyView, View, column_sum, fma, holds, lanes, span, spans, typed
from .packing import PreparedKeys

# An octave of t has this many bins, and a prefix ends after every `_BINS_PER_PREFIX` of them.
_BINS, _BINS_PER_PREFIX = 16, 4
# The bits of a float64 below those that number its bin.
_FRACTION_BITS = 52 - int(math.log2(_BINS))
# Below this the bins stop narrowing, at the latest, so that the prefixes from one end of the keys
# end between two bins of the other.
_GREATEST_FLOOR = 0.5 / (_BINS // _BINS_PER_PREFIX)
_BELOW_HALF, _BELOW_ONE = math.nextafter(0.5, 0), math.nextafter(1, 0)
# A polynomial is evaluated as this many interleaved ones, which hides a multiply-add's latency.
_CHAINS = 8
# Queries are answered this many at a time.
_BLOCK = 64
# 1/n!, as far as float64 holds it. No z needs more terms: it is at most 1.25 windows.
_INVERSE_FACTORIALS = np.array([1 / math.factorial(n) for n in range(21 * _CHAINS)])
# A task has about this many keys or queries. The keys have few tasks, as each has its own bins.
_TASK_POINTS, _MOST_KEY_TASKS = 2**16, 16
# The least number of keys that are summed before their bins are added to the task's.
_LEAST_RUN = 2**12


class Line(NamedTuple):
    """The greatest and the least key, and how the distances from them are binned."""

    top: float
    bottom: float
    #: A power of two. The bins below it are as wide as those of the octave above.
    floor: float
    #: A key whose score is this far below the best can be dropped.
    window: float


class Workspace(NamedTuple):
    #: (_BLOCK,): each query times the scale, and the number of its prefix.
    slopes: View
    prefixes: View
    #: (_CHAINS + 1, _BLOCK): the powers of its z.
    powers: View
    #: (_BLOCK, channels): the values of its polynomials.
    totals: View


def _scratch(channels: int) -> Workspace:
    powers, totals = aligned(float, _CHAINS + 1, _BLOCK), aligned(float, _BLOCK, channels)
    return Workspace(np.empty(_BLOCK), np.empty(_BLOCK, np.intp), powers, totals)


def solve(
    q: Array,
    scale: float,
    prepared: PreparedKeys,
    budget: Budget,
    wants_lse: bool,
    dv: int,
    pool: ForkJoinPool,
) -> Results:
    """The results of the queries `q`, (n,), in the units of `prepared`. No key has a bias."""
    keys, channels = prepared.keys, prepared.values.shape[1]
    top, bottom = float(keys[0].max()), float(keys[0].min())
    # The cut takes half of the weights' share too. A dropped weight costs twice its error.
    window = math.log(keys.shape[1] / (budget.tail + budget.weights / 4))
    size = abs(scale) * max(float(q.max()), -float(q.min())) * (top - bottom)
    floor = min(_GREATEST_FLOOR, 2.0 ** math.floor(math.log2(window / max(size, 1))))
    line, octaves = Line(top, bottom, floor, window), 1 - round(math.log2(floor))

    # The rest is for the bins' series and the prefixes', equally.
    reach = min(window, size / 4) / (2 * _BINS)
    error = budget.weights / 4 * math.exp(-2 * reach)
    bin_shape = 2, (octaves - 1) * _BINS, padded(_terms(np.array([reach]), error)[0], 2), channels
    bins = _binned(prepared, line, bin_shape, budget, pool)
    terms = _terms_by_size(math.floor(math.log2(error)))
    most = terms[int(min(size, window * (1 + _BINS_PER_PREFIX / _BINS)))]
    count = octaves * _BINS // _BINS_PER_PREFIX
    prefixes = aligned(float, 2, count, most + _CHAINS, channels)
    _accumulate(bins, line, _INVERSE_FACTORIALS[:most], np.zeros(most + _CHAINS), prefixes)

    q, output, lse = readable(q, float), np.empty((len(q), dv)), np.empty(len(q) * wants_lse)

    def answer(part: slice) -> None:
        work = reused((_scratch, channels))
        _answer(q[part], scale, line, prefixes[:, :, :most], terms, work, output[part], lse[part])
        pool.advance(part.stop - part.start)

    pool.map(answer, pieces(len(q), _TASK_POINTS))
    return output, lse


def _terms(sizes: Array, error: float) -> Array:
    """For each z, how many terms of the series of exp(z) leave a relative error within `error`."""
    ratios = sizes[:, None] / np.arange(1, len(_INVERSE_FACTORIALS))
    tails = ratios.cumprod(axis=1)[:, ::-1].cumsum(axis=1) * np.exp(-sizes)[:, None]
    counts: Array = 1 + (tails > error).sum(axis=1)
    return counts


@functools.cache
def _terms_by_size(log2_error: int) -> Array:
    """`_terms` for any z, by its whole part, in multiples of `_CHAINS`."""
    counts = _terms(np.arange(1.0, len(_INVERSE_FACTORIALS)), 2.0**log2_error)
    return np.array([padded(count, _CHAINS) for count in counts])


def _binned(
    prepared: PreparedKeys, line: Line, shape: tuple[int, ...], budget: Budget, pool: ForkJoinPool
) -> Array:
    """(2, bins, terms, channels): for each end and bin, Σ v xⁿ/n!, with x in [−1, 1] across it."""
    m = prepared.keys.shape[1]
    # Equal keys all round the same way, so a small eps needs short sums.
    run = max(_LEAST_RUN, int(budget.weights * 2**50))

    def total(part: slice) -> Array:
        keys, sums = prepared.keys[:, part], np.zeros(shape)
        for piece in pieces(keys.shape[1], run):
            _add_powers(keys[:, piece], prepared.values, line, bins := aligned(float, *shape))
            sums += bins
        return sums

    parts = pieces(m, max(_TASK_POINTS, -(-m // _MOST_KEY_TASKS)))
    sums: Array = functools.reduce(np.add, pool.map(total, parts))
    return sums * _INVERSE_FACTORIALS[: shape[2], None]


@inline
def _bin_of(t: float, line: Line) -> tuple[int, float]:
    """The bin that holds a distance, and how far into it that is, as a fraction."""
    spread = t + line.floor if t < line.floor else 2 * t
    bits = np.float64(spread).view(np.int64) - np.float64(line.floor).view(np.int64)
    return int(bits >> _FRACTION_BITS), (bits & (2**_FRACTION_BITS - 1)) * 2.0**-_FRACTION_BITS


@inline
def _start_of(number: int, line: Line) -> float:
    """The distance at which a bin starts."""
    bits = np.float64(line.floor).view(np.int64) + (number << _FRACTION_BITS)
    spread = np.int64(bits).view(np.float64)
    return float(spread - line.floor if number < _BINS else spread / 2)


@inline
def _prefix_length(number: int, line: Line) -> float:
    return _start_of((number + 1) * _BINS_PER_PREFIX, line)


@kernel()
def _add_powers(keys: View, values: View, line: Line, bins: View) -> None:
    extent = line.top - line.bottom if line.top > line.bottom else 1.0
    for j in range(keys.shape[1]):
        from_top, from_bottom = line.top - keys[0, j], keys[0, j] - line.bottom
        number, fraction = _bin_of(min(min(from_top, from_bottom) / extent, _BELOW_HALF), line)
        sums, x = bins[int(from_bottom < from_top), number], 1 - 2 * fraction
        for c in spans(values.shape[1], CHANNELS):
            even = values[int(keys[2, j]), c]
            for n in range(0, sums.shape[0], 2):
                sums[n, c] += even
                sums[n + 1, c] = fma(x, even, sums[n + 1, c])
                even *= x * x


@kernel()
def _accumulate(bins: View, line: Line, factors: View, powers: View, prefixes: View) -> None:
    """Add each bin to the first prefix that holds it, and then each prefix to the next."""
    for end in range(2):
        for side in range(2):
            for number in range(bins.shape[1]):
                start = _start_of(number, line)
                half = (_start_of(number + 1, line) - start) / 2
                centre, half = (start + half, half) if side == end else (1 - start - half, -half)
                first = _bin_of(min(centre, _BELOW_ONE), line)[0] // _BINS_PER_PREFIX
                length, moments = _prefix_length(first, line), prefixes[end, first]
                offset = 1 - centre / length
                _add_shifted(bins[side, number], half / length, offset, factors, powers, moments)
        for number in range(1, prefixes.shape[1]):
            ratio = _prefix_length(number - 1, line) / _prefix_length(number, line)
            before = prefixes[end, number - 1]
            _add_shifted(before, ratio, 1 - ratio, factors, powers, prefixes[end, number])


@step
def _add_shifted(
    source: View, slope: float, offset: float, factors: View, powers: View, target: View
) -> None:
    """Given Σ v xⁿ/n!, add Σ v (slope·x + offset)ⁿ/n!, by the binomial theorem."""
    terms, channels, is_empty = factors.shape[0], source.shape[1], True
    for channel in range(channels):
        is_empty &= source[0, channel] == 0
    if is_empty:
        return
    power = 1.0
    for n in range(terms):
        powers[n], power = power * factors[n], power * offset
    for c in spans(channels, CHANNELS):
        power = 1.0
        for n in range(min(source.shape[0], terms)):
            moment, higher, power = source[n, c] * power, target[n:], power * slope
            for rows in spans(terms - n, _CHAINS):
                higher[rows, c] = fma(powers[rows, None], moment, higher[rows, c])


@kernel()
def _answer(
    q: AnyView,
    scale: float,
    line: Line,
    prefixes: View,
    terms: View,
    work: Workspace,
    output: View,
    lse: View,
) -> None:
    """Each step is a loop over a block of queries, so that their latencies overlap."""
    dv = output.shape[1]
    for first in range(0, q.shape[0], _BLOCK):
        count, z = min(_BLOCK, q.shape[0] - first), work.powers[1]
        for i in range(count):
            work.slopes[i] = slope = scale * float_at(q, first + i)
            size = abs(slope) * (line.top - line.bottom)
            number = _bin_of(min(line.window / size, _BELOW_ONE), line)[0] // _BINS_PER_PREFIX
            work.prefixes[i], z[i] = number, size * _prefix_length(number, line)
        _evaluate(count, prefixes, terms, work)
        for i in range(count):
            totals, slope = work.totals[i], work.slopes[i]
            inverse = 1 / totals[dv]
            for column in range(dv):
                output[first + i, column] = totals[column] * inverse
            if lse.shape[0]:
                best = max(slope * line.top, slope * line.bottom)
                lse[first + i] = best + (math.log(totals[dv]) - z[i])


@inline
def float_at(x: View, i: int) -> float:
    """An entry of an `AnyView` of float32 or float64."""
    return float(typed(x, np.float32)[i] if holds(x, np.float32) else typed(x, np.float64)[i])


@inline
def _evaluate(count: int, prefixes: View, terms: View, work: Workspace) -> None:
    """The polynomial of each query's prefix, at its z."""
    powers, chains, greatest = work.powers, span(0, _CHAINS), 0.0
    for c in spans(count, lanes(powers, 2)):
        powers[0, c], power = 1.0, powers[1, c]
        for n in range(2, _CHAINS + 1):
            powers[n, c] = power = power * powers[1, c]
    for i in range(count):
        greatest = max(greatest, powers[1, i])
    # One count for the whole block is cheaper than a loop whose end can't be predicted.
    used = min(terms[int(greatest)], prefixes.shape[2])
    for c in spans(prefixes.shape[3], CHANNELS):
        for i in range(count):
            moments = prefixes[int(work.slopes[i] < 0), work.prefixes[i]]
            sums = moments[span(used - _CHAINS, _CHAINS), c]
            for n in range(used - 2 * _CHAINS, -1, -_CHAINS):
                sums = fma(powers[_CHAINS, i], sums, moments[span(n, _CHAINS), c])
            work.totals[i, c] = column_sum(sums * powers[chains, i, None])
