"""One token through a delta layer, from its input projections to its output one, in place.

A job is one sequence and one key head, with the value heads that share it. It alone has their
channels of the convolution, so both states can be overwritten as they are read.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ..._core.problems import Array
from ..delta.recurrent import apply_directly
from ..delta.staging import NORM_FLOOR
from ..delta.workspace import Tokens, new_tokens
from ..primitives.packing import gather_any, scatter_any
from ..runtime import replay, threads
from ..runtime.jit import REAL_DTYPES, inline, kernel, step
from ..runtime.machine import VECTOR_BYTES, flush_denormals, restore_mode
from ..runtime.recording import Launch
from ..runtime.scratch import aligned, padded
from ..runtime.threads import WorkerContext, claim, hand_over, report
from ..simd import AnyView, View, clip, lanes, spans
from .elementwise import UNIT, UNROLL, activation
from .filters import Filters, filtered, load_filters, new_filters, transpose_taps
from .norm import dot, normalize_row

# A rough time for one vector of a state that has left the cache to take part in a step.
_VECTOR_SECONDS = 4e-9


class Operands(NamedTuple):
    """Each is a matrix, with a row for each sequence or a single row. Those absent are empty."""

    qkv: AnyView  # (B, C), for C = 2 H · d + HV · dv
    gate: AnyView  # (B, HV · dv)
    #: (B, HV): the logits of beta.
    strength: AnyView
    #: (B, HV): what `log_rate` and `decay_bias` make into log decays; without those, the log
    #: decays themselves, (B, HV · d).
    decay: AnyView
    log_rate: AnyView  # (1, HV)
    decay_bias: AnyView  # (1, HV)
    conv_weight: AnyView  # (1, C · width)
    conv_bias: AnyView  # (1, C)
    norm_weight: AnyView  # (1, dv)
    #: (B, C · width): each channel's last inputs, as transformers keeps them. Rows are contiguous.
    conv_state: AnyView


class Options(NamedTuple):
    conv_activation: int
    norm_activation: int
    eps: float
    largest_beta: float


class Workspace(NamedTuple):
    tokens: Tokens
    decay: View
    #: For a query or a key, and for a value.
    key_filters: Filters
    value_filters: Filters
    #: (width, channels): the inputs that one of those sees.
    window: View
    #: (4, heads): the strengths, decays, log rates and biases of the job's value heads.
    gates: View
    #: (2, columns): the norm's gate and weight.
    norm: View


def _workspace(dtype: np.dtype[Any], width: int, d: int, dv: int, group: int) -> Workspace:
    channels, columns = padded(d, UNIT), padded(dv, UNIT)
    return Workspace(
        new_tokens(dtype, channels, columns, 1),
        aligned(dtype, 2, channels),
        new_filters(dtype, width, channels),
        new_filters(dtype, width, columns),
        window=aligned(dtype, width, max(channels, columns)),
        gates=aligned(dtype, 4, group),
        norm=aligned(dtype, 2, columns),
    )


@functools.lru_cache(maxsize=16)
def _plan(
    dtype: np.dtype[Any], state_shape: tuple[int, ...], channels: int, taps: int
) -> tuple[Any, threads.Load]:
    batch, heads, d, dv = state_shape
    key_heads = (channels - heads * dv) // (2 * d)
    seconds = math.prod(state_shape) * dtype.itemsize / VECTOR_BYTES * _VECTOR_SECONDS
    spec = _workspace, dtype, taps // channels, d, dv, heads // key_heads
    return spec, threads.Load(batch * key_heads, seconds, 0)


def decode(operands: Operands, state: Array, options: Options, workers: int) -> Array:
    """Advance the contiguous (B, HV, d, dv) `state` and the convolution's. Return (B, HV · dv)."""
    qkv = operands.qkv
    spec, load = _plan(state.dtype, state.shape, qkv.shape[1], operands.conv_weight.shape[1])
    output = np.empty(operands.gate.shape, qkv.dtype)
    launch = Launch(_decode, (operands, state, output, options), spec, load, workers)
    replay.run(launch, progress=False, in_place=True)
    return output


@kernel(key=lambda operands, states, *_: states.dtype, variants=REAL_DTYPES)
def _decode(
    operands: Operands,
    states: View,
    output: AnyView,
    options: Options,
    work: Workspace,
    context: WorkerContext,
) -> None:
    if hand_over(context.mailbox):
        return
    (batch, heads, d, dv), group, tokens = states.shape, work.gates.shape[1], work.tokens
    key_heads, code, mode = heads // group, options.conv_activation, flush_denormals()
    gather_any(operands.norm_weight, work.norm[1:])
    job = claim(context)
    while job < batch * key_heads and report(context, 0):
        b, key_head = divmod(job, key_heads)
        for part, target in enumerate((tokens.q, tokens.k)):
            first = (part * key_heads + key_head) * d
            _convolve(operands, b, first, d, code, work.key_filters, work.window, target)
            _normalize(target[0])
        _gather_gates(operands, b, slice(key_head * group, (key_head + 1) * group), work.gates)
        for h in range(group):
            head = key_head * group + h
            first, columns = 2 * key_heads * d + head * dv, slice(head * dv, (head + 1) * dv)
            _convolve(operands, b, first, dv, code, work.value_filters, work.window, tokens.v)
            _set_gates(work.gates[:, h], options.largest_beta, tokens)
            if not operands.log_rate.shape[1]:
                gather_any(operands.decay[b : b + 1, head * d : (head + 1) * d], tokens.log_decay)
            apply_directly(states[b, head], tokens, 1, work.decay, 1 / math.sqrt(d))
            gather_any(operands.gate[b : b + 1, columns], work.norm)
            _finish(tokens.output[0], dv, work.norm, options)
            scatter_any(tokens.output, output[b : b + 1, columns])
        job = claim(context)
    restore_mode(mode)


@step
def _convolve(
    operands: Operands,
    b: int,
    first: int,
    size: int,
    code: int,
    filters: Filters,
    window: View,
    target: View,
) -> None:
    """Shift the token into `size` channels of the state, and put their outputs in `target`."""
    width, channels = window.shape[0], slice(first, first + size)
    state = operands.conv_state[b : b + 1, channels.start * width : channels.stop * width]
    load_filters(operands.conv_weight, operands.conv_bias, channels, filters)
    gather_any(operands.qkv[b : b + 1, channels], target)
    gather_any(state[:, 1:], filters.flat)
    for i in range(size):
        filters.by_channel[i, width - 1] = target[0, i]
    scatter_any(filters.flat, state)
    transpose_taps(filters.by_channel, window)
    for c in spans(size, lanes(target, UNROLL)):
        target[0, clip(c, size)] = activation(code, filtered(filters, window, 0, c))[0]


@inline
def _normalize(key: View) -> None:
    inverse = 1 / math.sqrt(dot(key, key) + NORM_FLOOR)
    for c in spans(key.shape[0], lanes(key, 1)):
        key[c] *= inverse


@inline
def _gather_gates(operands: Operands, b: int, heads: slice, gates: View) -> None:
    gather_any(operands.strength[b : b + 1, heads], gates)
    gather_any(operands.decay[b : b + 1, heads], gates[1:])
    gather_any(operands.log_rate[:, heads], gates[2:])
    gather_any(operands.decay_bias[:, heads], gates[3:])


@inline
def _set_gates(gates: View, largest_beta: float, tokens: Tokens) -> None:
    """From one head's column of `Workspace.gates`."""
    beta, z = largest_beta / (1 + math.exp(-gates[0])), gates[1] + gates[3]
    softplus = (z if z > 0 else 0.0) + math.log1p(math.exp(-abs(z)))
    log_decay = -math.exp(gates[2]) * softplus
    tokens.beta[0, 0] = beta
    for c in spans(tokens.k.shape[1], lanes(tokens.k, 1)):
        tokens.erase[0, c] = beta * tokens.k[0, c]
        tokens.log_decay[0, c] = log_decay


@inline
def _finish(output: View, dv: int, norm: View, options: Options) -> None:
    for i in range(dv, output.shape[0]):  # an earlier head may have left NaN in the padding
        output[i] = 0
    normalize_row(output, norm[0], norm[1], dv, options.norm_activation, options.eps, math.inf)
