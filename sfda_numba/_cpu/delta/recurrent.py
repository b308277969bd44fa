"""The recurrent method: two sweeps over the state for each token.

It works on the state where it lies, row by row, which is what decoding needs.
"""

from ..jit import step
from ..simd import View, clip, conj, fma, lanes, spans
from .frame import checked, defer_decay
from .workspace import Frame, Tokens


@step
def apply_tokens(
    state: View, tokens: Tokens, count: int, frame: Frame, gamma: View, scale: float, is_last: bool
) -> None:
    """Advance the state through the staged tokens, and fill in their outputs."""
    d, columns = state.shape
    width = lanes(state, 1)
    for t in range(count):
        q, k, erase = tokens.q[t], tokens.k[t], tokens.erase[t]
        write, output = tokens.v[t], tokens.output[t]

        for c in spans(d, lanes(gamma, 1)):
            log_decay = checked(tokens.log_decay[t, c])
            lag = defer_decay(frame, c, log_decay, gamma, is_last and t == count - 1)
            erase[c] = -(lag * gamma[0, c]) * conj(erase[c])
            k[c] *= 1.0 / lag
            q[c] = lag * conj(q[c])
        for j in spans(write.shape[0], width):
            write[j], output[j] = tokens.beta[t, 0] * conj(write[j]), 0.0

        for i in range(d):
            row, weight = state[i], erase[i]
            for j in spans(columns, width):
                write[j] = fma(weight, row[clip(j, columns)], write[j])

        for i in range(d):
            row, key, query, decay, error = state[i], k[i], q[i], gamma[0, i], gamma[1, i]
            for j in spans(columns, width):
                old = row[clip(j, columns)]
                row[clip(j, columns)] = new = fma(decay, old, fma(error, old, key * write[j]))
                output[j] = fma(query, new, output[j])

        for j in spans(columns, width):
            output[j] = scale * conj(output[j])
