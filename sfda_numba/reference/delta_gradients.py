"""The gradients of delta attention in double precision: the token loop, backwards.

The gradient of a complex x is ∂L/∂Re x + i ∂L/∂Im x.
"""

import itertools
from typing import NamedTuple

import numpy as np

from .._core.backend import Execution
from .._core.blas import serial_blas
from .._core.problems import Array, DeltaGradients, DeltaProblem
from .delta import Token, chunks_of, columns, norm, recurrent, star, token_at


class TokenGradients(NamedTuple):
    """One token's gradients, as columns, with the erase key as an argument of its own."""

    q: Array
    k: Array
    v: Array
    erase: Array
    beta: Array
    #: Of the complex exponent ``log_decay + i·phase``.
    exponent: Array
    rotation: Array


def pull_back(
    token: Token, before: Array, d_state: Array, d_output: Array
) -> tuple[TokenGradients, Array]:
    """From the cotangents of a token's results to its gradients and that of the state before."""
    moved = token.control(before)
    write = token.beta * star(token.v) - star(token.erase) @ moved
    d_state = d_state + token.q @ star(d_output)
    d_write = star(token.k) @ d_state
    d_moved = d_state - token.erase @ d_write

    def row_products(x: Array, y: Array) -> Array:
        return np.asarray((x.conj() * y).sum(axis=2, keepdims=True))

    even, odd = slice(0, moved.shape[1] - 1, 2), slice(1, None, 2)
    turning = row_products(moved[:, even], d_moved[:, odd])
    turning -= row_products(moved[:, odd], d_moved[:, even])
    found = TokenGradients(
        q=(moved + token.k @ write) @ d_output,
        k=d_state @ star(write),
        v=token.beta * star(d_write),
        erase=-moved @ star(d_write),
        beta=(d_write @ token.v).real,
        exponent=row_products(moved, d_moved),
        rotation=turning.real,
    )
    return found, token.control_star(d_moved)


def _record(
    problem: DeltaProblem,
    b: int,
    t: int,
    token: Token,
    found: TokenGradients,
    result: DeltaGradients,
) -> None:
    """Carry one token's gradients back to the arguments."""
    q, k, v, erase, beta, exponent, rotation = found
    heads = len(q)
    if problem.erase is None:
        k, beta = k + token.beta * erase, beta + (star(token.k) @ erase).real
    if problem.normalize:
        q, k = (
            (slope - unit * (star(unit) @ slope).real) / norm(columns(raw[b, t], heads))
            for slope, unit, raw in [(q, token.q, problem.q), (k, token.k, problem.k)]
        )
    angle = exponent.imag if problem.rotation is None else rotation
    for target, slope in zip(result, (q, k, v, exponent.real, beta, angle, erase), strict=False):
        rows, size = target.shape[2:]
        if size:  # heads that share a key add up, and so do channels that share a decay
            total = slope.reshape(rows, heads // rows, size, -1).sum(axis=(1, 3))
            target[b, t] = total if target.dtype.kind == "c" else total.real


@serial_blas()
def gradients(
    problem: DeltaProblem,
    checkpoints: Array | None,
    d_output: Array,
    result: DeltaGradients,
    how: Execution,
) -> None:
    """Fill in the gradients, whose `initial_state` comes holding the final state's cotangent."""
    heads, double = problem.state_shape[1], np.promote_types(problem.dtype, float)
    with np.errstate(all="ignore"):
        for n, group in itertools.groupby(chunks_of(problem), key=lambda chunk: chunk[0]):
            chunks = [(b, times) for _, b, times in group]
            starts = [np.zeros(problem.state_shape[1:], double)]
            if problem.initial_state is not None:
                starts[0][...] = problem.initial_state[n]
            for b, times in chunks[:-1]:
                starts.append(recurrent((token_at(problem, b, t) for t in times), starts[-1])[1])

            d_state = result.initial_state[n].astype(double)
            for b, times in reversed(chunks):
                tokens, states = [token_at(problem, b, t) for t in times], [starts.pop()]
                for token in tokens[:-1]:
                    states.append(token.apply(states[-1]))
                for t, token in zip(reversed(times), reversed(tokens), strict=True):
                    d_read = problem.scale * columns(d_output[b, t], heads)
                    found, d_state = pull_back(token, states.pop(), d_state, d_read)
                    _record(problem, b, t, token, found, result)
            result.initial_state[n] = d_state
