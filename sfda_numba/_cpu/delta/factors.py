"""The WY factors of a chunk, in the notation of `chunk`.

They take products of decays and never quotients, so no decay is too strong. With a decay for each
channel, y_ts comes from the paper's recursion Y_t = [λ_t Y_{t−1}, k_t]. With one for the whole
head, the overlaps are the entries of K K* and Q K*, each times a scalar.
"""

import math

from ..primitives.elementary import exp
from ..runtime.jit import inline, step
from ..simd import (
    Tile,
    View,
    conj,
    fma,
    lane_max,
    lane_sum,
    lanes,
    maximum,
    positions,
    row_sums,
    span,
    spans,
    where,
    zeros,
)
from .frame import checked, defer_decay
from .workspace import CHUNK, Factors, Frame, Tokens

# A greater beta goes with a key so small that its terms in K K* may underflow.
_LARGEST_BETA = 2.0**64


@inline
def by_channel(
    tokens: Tokens, count: int, d: int, frame: Frame, factors: Factors, is_last: bool
) -> float:
    """Build the factors of `count` tokens with `d` channels. `tokens.log_decay` becomes λ.

    Return the log decay over the chunk of the channel that decays least.
    """
    weakest = _build_readers(tokens, count, d, frame, factors, is_last)
    _build_writers(tokens, count, frame.deferred, factors)
    return weakest


@step
def _build_readers(
    tokens: Tokens, count: int, d: int, frame: Frame, factors: Factors, is_last: bool
) -> float:
    """Decay the erase keys and queries from the chunk's start."""
    decay, readers, deferred = tokens.log_decay, factors.readers, frame.deferred
    channels, width = decay.shape[1], lanes(decay, 1)
    weakest = zeros(decay, span(0, width)) - math.inf
    for c in spans(channels, width):
        log_gamma = zeros(decay, c)
        for t in range(count):
            log_gamma += checked(decay[t, c])
        factors.gamma[0, c] = log_gamma
        weakest = maximum(where(positions(c) < d, log_gamma, -math.inf), weakest)
    for rows in spans(count, 4):  # several rows at once, for the exponential's long latency
        for c in spans(channels, width):
            decay[rows, c] = exp(checked(decay[rows, c]))
    for c in spans(channels, width):
        gamma = deferred[c]
        for t in range(count):
            gamma *= decay[t, c]
            readers[t, c] = gamma * conj(tokens.erase[t, c])
            readers[CHUNK + t, c] = gamma * conj(tokens.q[t, c])
    for c in spans(channels, width):
        defer_decay(frame, c, factors.gamma[0, c], factors.gamma, is_last)
    return lane_max(weakest)


@step
def _build_writers(tokens: Tokens, count: int, deferred: View, factors: Factors) -> None:
    """Run the recursion for Y, and take its products with each erase key and query on the way."""
    writers, overlaps, decay = factors.writers, factors.overlaps, tokens.log_decay
    channels, width = writers.shape[1], lanes(writers, 1)
    for t in range(count):
        for earlier in spans(t, 4):
            with_erase = with_query = zeros(writers, (earlier, span(0, width)))
            for c in spans(channels, width):
                writers[earlier, c] = y = decay[t, c] * writers[earlier, c]
                with_erase = fma(conj(tokens.erase[t, c]), y, with_erase)
                with_query = fma(conj(tokens.q[t, c]), y, with_query)
            overlaps[t, earlier] = row_sums(with_erase)
            overlaps[CHUNK + t, earlier] = row_sums(with_query)
        own = zeros(writers, span(0, width))
        for c in spans(channels, width):
            writers[t, c] = k = tokens.k[t, c]
            own = fma(conj(tokens.q[t, c]), k, own)
        overlaps[CHUNK + t, t] = lane_sum(own)
    for c in spans(channels, width):
        inverse = 1.0 / deferred[c]
        for t in range(count):
            writers[t, c] *= inverse


@step
def multiply_keys(tokens: Tokens, count: int, products: View) -> None:
    """Find K K* and Q K* for `by_head`. Entries above the diagonal mean nothing."""
    k, width = tokens.k, lanes(products, 1)
    for t in range(count):
        for earlier in spans(t + 1, 4):
            with_key = with_query = zeros(k, (earlier, span(0, width)))
            for c in spans(k.shape[1], width):
                with_key = fma(conj(k[t, c]), k[earlier, c], with_key)
                with_query = fma(conj(tokens.q[t, c]), k[earlier, c], with_query)
            products[t, earlier] = row_sums(with_key)
            products[CHUNK + t, earlier] = row_sums(with_query)


@step
def _multiply_erase(tokens: Tokens, t: int, row: View) -> None:
    """Row t of K K* times beta, with beta applied first."""
    k, width = tokens.k, lanes(row, 1)
    for earlier in spans(t + 1, 4):
        total = zeros(k, (earlier, span(0, width)))
        for c in spans(k.shape[1], width):
            total = fma(conj(tokens.erase[t, c]), k[earlier, c], total)
        row[earlier] = row_sums(total)


@inline
def _weighted(products: Tile, weights: Tile) -> Tile:
    """A reset, or a beta of zero, also removes a product that has overflowed."""
    return where(weights == 0.0, 0.0, weights * products)


@step
def by_head(tokens: Tokens, count: int, frame: Frame, factors: Factors, is_last: bool) -> float:
    """`by_channel`, after `multiply_keys`, if the channels share a decay and erase is beta·k."""
    decays, products, overlaps = factors.decays, factors.products, factors.overlaps
    channels, width, every = tokens.k.shape[1], lanes(decays, 1), span(0, CHUNK)
    for t in range(CHUNK):
        decays[t] = tokens.log_decay[t, 0] if t < count else 0.0
    log_decays = checked(decays[every])
    log_gamma, decays[every] = lane_sum(log_decays), exp(log_decays)

    gamma, since = frame.deferred[0], zeros(decays, every)  # the latter from each s to t
    for t in range(count):
        decay, beta = decays[t], tokens.beta[t, 0]
        gamma, since = gamma * decay, where(positions(every) == t, 1.0, decay * since)
        if abs(beta) > _LARGEST_BETA:
            _multiply_erase(tokens, t, overlaps[t])
        else:  # in two steps, as a tiny beta times the decay would underflow
            overlaps[t, every] = _weighted(products[t, every], zeros(decays, every) + beta)
        overlaps[t, every] = _weighted(overlaps[t, every], since)
        overlaps[CHUNK + t, every] = _weighted(products[CHUNK + t, every], since)
        for c in spans(channels, width):
            factors.readers[t, c] = gamma * conj(tokens.erase[t, c])
            factors.readers[CHUNK + t, c] = gamma * conj(tokens.q[t, c])
            tokens.log_decay[t, c] = decay

    first = span(0, width)
    defer_decay(frame, first, zeros(decays, first) + log_gamma, factors.gamma, is_last)
    due, error, deferred = factors.gamma[0, first], factors.gamma[1, first], frame.deferred[first]
    for c in spans(channels, width):
        factors.gamma[0, c], factors.gamma[1, c], frame.deferred[c] = due, error, deferred

    decays[every] = since / frame.deferred[0]
    for t in range(count):
        weight = decays[t]
        for c in spans(channels, width):
            factors.writers[t, c] = weight * tokens.k[t, c]
    return log_gamma
