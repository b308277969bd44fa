"""The recurrent method: two sweeps over the state for each token.

A few tokens update the state where it lies, which is what decoding needs. A long sequence works
on a double-precision copy, because single precision would round away steps that are small.
"""

import numpy as np

from ..elementary import exp
from ..jit import inline, step
from ..simd import Span, View, any_lane, astype, clip, conj, fma, lanes, prefetch, span, spans, zeros
from ..transfer import is_finite, not_finite
from .frame import checked
from .workspace import Tokens

# This many independent sums hide the latency of a multiply-add.
_STRIP = 4


@inline
def _apply_token(
    state: View, columns: Span, tokens: Tokens, t: int, decay: View, scale: float, upcoming: View
) -> bool:
    """Update a strip of the state's columns and read it. Return whether it was finite before."""
    d = state.shape[0]
    rounded, error = decay[0, t * d :], decay[1, t * d :]
    write = tokens.beta[t, 0] * conj(astype(tokens.v[t, columns], state))
    for i in range(d):
        write = fma(-rounded[i] * tokens.erase[t, i].conjugate(), state[i, columns], write)
    # A fault in the state shows in the write, which saves a sweep to look for one.
    strip = slice(columns.start, columns.stop)
    was_finite = t > 0 or not any_lane(not_finite(write)) or is_finite(state[:, strip])

    output = zeros(state, columns)
    for i in range(d):
        prefetch(upcoming[i, strip])
        old = state[i, columns]
        new = fma(tokens.k[t, i], write, fma(rounded[i], old, error[i] * old))
        state[i, columns] = new
        output = fma(tokens.q[t, i].conjugate(), new, output)
    tokens.output[t, columns] = scale * conj(output)
    return was_finite


@step
def apply_tokens(state: View, tokens: Tokens, count: int, decay: View, scale: float, upcoming: View) -> bool:
    """Advance the state through the staged tokens, and fill in their outputs.

    The two rows of `decay` have the state's precision. They get each decay and its rounding error,
    so that a sequence that comes a token at a time gathers no bias.
    """
    d, size = state.shape
    width = lanes(decay, 1)
    for t in range(count):  # end to end, so that small heads fill their vectors
        for c in spans(d, width):
            decay[0, span(t * d + c.start, width)] = tokens.log_decay[t, c]
    for c in spans(count * d, width):
        decay[0, c] = exact = exp(astype(checked(decay[0, c]), np.float64))
        decay[1, c] = exact - decay[0, c]

    wide, narrow = lanes(state, _STRIP), lanes(state, 1)
    was_finite = True
    whole = size // wide * wide
    for columns in spans(whole, wide):
        for t in range(count):
            was_finite &= _apply_token(state, columns, tokens, t, decay, scale, upcoming)
    for start in range(whole, size, narrow):
        for t in range(count):
            was_finite &= _apply_token(state, clip(span(start, narrow), size), tokens, t, decay, scale, upcoming)
    return was_finite
