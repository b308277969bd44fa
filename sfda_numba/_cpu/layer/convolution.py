"""The short causal convolution.

A job takes a block of channels through every sequence, so it alone sums the gradients of their
taps. Channels are independent, and the size of the blocks doesn't affect the results.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._core.layer import Convolution
from ..._core.problems import Array
from ..primitives.packing import copy, gather_any, readable_or_half, scatter_any
from ..runtime import threads
from ..runtime.jit import REAL_DTYPES, inline, kernel, step
from ..runtime.machine import flush_denormals, restore_mode
from ..runtime.scratch import aligned, padded
from ..runtime.threads import WorkerContext, claim, flag_error, hand_over, report
from ..simd import AnyView, View, any_lane, fma, lanes, prefetch, span, spans, zeros
from .elementwise import (
    CODES,
    ENTRY_SECONDS,
    UNIT,
    UNROLL,
    activation,
    exceeds,
    largest,
    working_dtype,
)
from .filters import Filters, filtered, load_filters, new_filters

# A window of this many tokens and channels stays in the first-level cache.
_TOKENS, _MOST_CHANNELS = 16, 256
# The backward pass takes about this many times as long as the forward one.
_BACKWARD_COST = 2


class Operands(NamedTuple):
    x: AnyView  # (B, T, C)
    weight: AnyView  # (1, C · width)
    bias: AnyView  # (1, C)
    initial: AnyView  # (N, width - 1, C)
    bounds: View  # (N + 1,)
    activation: int


class Results(NamedTuple):
    """The output and the final state, or their cotangents."""

    output: AnyView  # (B, T, C)
    state: AnyView  # (N, width - 1, C)


class Gradients(NamedTuple):
    x: AnyView  # (B, T, C)
    initial: AnyView  # (N, width - 1, C)
    #: (width + 1, padded C), float64: those of the taps, and then of the bias.
    filters: View


class Workspace(NamedTuple):
    filters: Filters
    #: (width - 1 + tokens, channels): some tokens' inputs, after those that came before them.
    window: View
    #: (tokens, channels): the cotangents of those tokens' sums.
    d_sums: View
    #: (width - 1, channels): what later tokens add to the gradients of the window's last rows.
    carry: View


def _workspace(dtype: np.dtype[Any], width: int, channels: int) -> Workspace:
    heights = width - 1 + _TOKENS, _TOKENS, width - 1
    matrices = (aligned(dtype, height, channels) for height in heights)
    return Workspace(new_filters(dtype, width, channels), *matrices)


def convolve(problem: Convolution, workers: int, progress: bool) -> tuple[Array, Array, bool]:
    x = problem.x
    results = Results(np.empty(x.shape, x.dtype), np.empty(problem.initial_state.shape, x.dtype))
    fits = _run(_forward, problem, (results, largest(x.dtype)), 1, workers, progress)
    return results.output, results.state, fits


def convolution_gradients(
    problem: Convolution, d_output: Array, d_state: Array, workers: int, progress: bool
) -> tuple[Array, Array, Array, Array]:
    x, (channels, width) = problem.x, problem.weight.shape
    dtype = working_dtype(x.dtype)
    cotangents = Results(readable_or_half(d_output, dtype), readable_or_half(d_state, dtype))
    d_filters = np.zeros((width + 1, channels + _MOST_CHANNELS))
    found = Gradients(np.empty(x.shape, x.dtype), np.empty(d_state.shape, dtype), d_filters)
    _run(_backward, problem, (cotangents, found), _BACKWARD_COST, workers, progress)
    return found.x, d_filters[:-1, :channels].T, d_filters[-1, :channels], found.initial


def _run(
    function: Any, problem: Convolution, rest: Any, cost: int, workers: int, progress: bool
) -> bool:
    x, (channels, width) = problem.x, problem.weight.shape
    if not channels:
        return True
    dtype, seconds = working_dtype(x.dtype), cost * x.size * ENTRY_SECONDS
    arrays = x, problem.weight.reshape(1, -1), problem.bias[None], problem.initial_state
    readables = (readable_or_half(array, dtype) for array in arrays)
    operands = Operands._make([*readables, problem.bounds, CODES[problem.activation]])
    count = threads.useful_threads(workers, seconds)
    block = padded(-(-channels // padded(-(-channels // _MOST_CHANNELS), count)), UNIT)
    jobs = -(-channels // block)
    load = threads.Load(jobs, seconds, jobs * x.shape[0] * x.shape[1])
    spec = _workspace, dtype, width, block
    return threads.run(function, (operands, *rest), spec, load, workers, progress)


@inline
def _sequence(array: View, bounds: View, n: int, channels: slice) -> View:
    """These channels of the `n`-th sequence in a (B, T, C) array."""
    batch, length, _ = array.shape
    b = n if batch > 1 else 0
    return array[b, bounds[n] - b * length : bounds[n + 1] - b * length, channels]


@step
def _fill_window(initial: View, x: View, start: int, stop: int, window: View) -> None:
    """Pack the inputs that these tokens see, of which the first may be in the initial state."""
    from_state = max(initial.shape[0] - start, 0)
    gather_any(initial[initial.shape[0] - from_state :], window)
    gather_any(x[max(start - initial.shape[0], 0) : stop], window[from_state:])


@inline
def _prefetch_row(matrix: View, row: int) -> None:
    """A block's rows are too short and far apart for the processor to foresee."""
    if 0 <= row < matrix.shape[0]:
        prefetch(matrix[row])


@kernel(key=lambda *arguments: arguments[-2].window.dtype, variants=REAL_DTYPES)
def _forward(
    operands: Operands, results: Results, limit: float, work: Workspace, context: WorkerContext
) -> None:
    """Flag an error if an output `exceeds` the limit."""
    if hand_over(context.mailbox):
        return
    window, bounds, mode = work.window, operands.bounds, flush_denormals()
    block, wide = window.shape[1], lanes(window, UNROLL)
    is_bad = exceeds(zeros(window, span(0, wide)), limit)
    first = block * claim(context)
    while first < operands.x.shape[2] and report(context, 0):
        channels = slice(first, first + block)
        load_filters(operands.weight, operands.bias, channels, work.filters)
        for n in range(bounds.shape[0] - 1):
            x, initial = (
                _sequence(operands.x, bounds, n, channels),
                operands.initial[n, :, channels],
            )
            output, length = _sequence(results.output, bounds, n, channels), x.shape[0]
            for start in range(0, length, _TOKENS):
                count = min(_TOKENS, length - start)
                _fill_window(initial, x, start, start + count, window)
                for t in range(count):
                    _prefetch_row(x, start + _TOKENS + t)
                    for c in spans(block, wide):  # no later token sees the row that this replaces
                        y, _ = activation(operands.activation, filtered(work.filters, window, t, c))
                        window[t, c] = y
                        is_bad |= exceeds(y, limit)
                scatter_any(window[:count], output[start:])
                if not report(context, count):
                    break
            _fill_window(initial, x, length, length, window)
            scatter_any(window[: initial.shape[0]], results.state[n, :, channels])
        first = block * claim(context)
    restore_mode(mode)
    if any_lane(is_bad):
        flag_error(context)


@kernel(key=lambda *arguments: arguments[-2].window.dtype, variants=REAL_DTYPES)
def _backward(
    operands: Operands,
    cotangents: Results,
    gradients: Gradients,
    work: Workspace,
    context: WorkerContext,
) -> None:
    """Take each sequence from its last tokens to its first."""
    if hand_over(context.mailbox):
        return
    window, bounds, mode = work.window, operands.bounds, flush_denormals()
    history, block = work.carry.shape
    first = block * claim(context)
    while first < operands.x.shape[2] and report(context, 0):
        channels = slice(first, first + block)
        load_filters(operands.weight, operands.bias, channels, work.filters)
        for n in range(bounds.shape[0] - 1):
            x, initial = (
                _sequence(operands.x, bounds, n, channels),
                operands.initial[n, :, channels],
            )
            d_output = _sequence(cotangents.output, bounds, n, channels)
            d_x = _sequence(gradients.x, bounds, n, channels)
            gather_any(cotangents.state[n, :, channels], work.carry)
            for stop in range(x.shape[0], 0, -_TOKENS):
                start = max(stop - _TOKENS, 0)
                d_sums = work.d_sums[: stop - start]
                _fill_window(initial, x, start, stop, window)
                gather_any(d_output[start:stop], d_sums)
                for t in range(stop - start):
                    _prefetch_row(x, start - _TOKENS + t)
                    _prefetch_row(d_output, start - _TOKENS + t)
                    for c in spans(block, lanes(window, UNROLL)):
                        sums = filtered(work.filters, window, t, c)
                        d_sums[t, c] *= activation(operands.activation, sums)[1]
                _add_filter_gradients(d_sums, window, gradients.filters[:, channels])
                _input_gradients(d_sums, work.filters.taps, work.carry, window)
                scatter_any(window[history : history + stop - start], d_x[start:])
                copy(window[:history], work.carry)
                if not report(context, stop - start):
                    break
            scatter_any(work.carry, gradients.initial[n, :, channels])
        first = block * claim(context)
    restore_mode(mode)


@inline
def _add_filter_gradients(d_sums: View, window: View, totals: View) -> None:
    (count, block), width = d_sums.shape, totals.shape[0] - 1
    for c in spans(block, lanes(window, UNROLL)):
        for j in range(width):
            d_tap = zeros(window, c)
            for t in range(count):
                d_tap = fma(d_sums[t, c], window[t + j, c], d_tap)
            totals[j, c] += d_tap
        d_bias = zeros(window, c)
        for t in range(count):
            d_bias += d_sums[t, c]
        totals[width, c] += d_bias


@inline
def _input_gradients(d_sums: View, taps: View, carry: View, d_window: View) -> None:
    (count, block), width = d_sums.shape, taps.shape[0]
    for row in range(width - 1 + count):
        for c in spans(block, lanes(taps, UNROLL)):
            total = carry[row - count, c] if row >= count else zeros(taps, c)
            for j in range(max(row + 1 - count, 0), min(row + 1, width)):
                total = fma(taps[j, c], d_sums[row - j, c], total)
            d_window[row, c] = total
