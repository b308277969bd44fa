"""Delta attention in double precision: the token loop, and the paper's chunk algorithm.

Both follow "Semidirect Fourier Delta Attention: Phase-Controlled Delta Memory with Constructive
Chunk-WY Kernels", arXiv:2607.11897. Vectors are columns, and a leading axis runs over the heads.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .._core.backend import Execution
from .._core.blas import serial_blas
from .._core.problems import LARGEST_ANGLE, LARGEST_LOG_DECAY, Array, DeltaProblem, DeltaResult
from .progress import counted

CHUNK = 16


class Token(NamedTuple):
    """One step S ← (I − k e*) Λ S + β k v*, for every head."""

    q: Array  # (heads, d, 1)
    k: Array  # (heads, d, 1)
    erase: Array  # (heads, d, 1)
    v: Array  # (heads, dv, 1)
    beta: Array  # (heads, 1, 1)
    diagonal: Array  # (heads, d, 1): decay and phase
    rotation: Array | None  # (heads, d/2, 1)
    permutation: Array | None  # (heads, d, 1)

    def control(self, x: Array) -> Array:
        """Λ x."""
        if self.permutation is not None:
            x = np.take_along_axis(x, self.permutation, axis=1)
        if self.rotation is not None:
            cos, sin = np.cos(self.rotation), np.sin(self.rotation)
            even, odd = x[:, 0::2], x[:, 1::2]
            x = np.stack([cos * even - sin * odd, sin * even + cos * odd], axis=2).reshape(x.shape)
        return np.asarray(self.diagonal * x)

    def control_star(self, x: Array) -> Array:
        """Λ* x."""
        rotation = None if self.rotation is None else -self.rotation
        undone = self._replace(diagonal=self.diagonal.conj(), rotation=rotation, permutation=None)
        x = undone.control(x)
        if self.permutation is not None:
            x = np.take_along_axis(x, self.permutation.argsort(axis=1), axis=1)
        return x

    def apply(self, state: Array) -> Array:
        """Move and decay the state, then write what it fails to predict."""
        moved = self.control(state)
        return np.asarray(moved + self.k @ (self.beta * star(self.v) - star(self.erase) @ moved))


def star(x: Array) -> Array:
    """The conjugate transpose."""
    return x.conj().swapaxes(-1, -2)


def recurrent(tokens: Iterable[Token], state: Array) -> tuple[list[Array], Array]:
    """The outputs and the final state, a token at a time."""
    outputs = []
    for token in tokens:
        state = token.apply(state)
        outputs.append(star(state) @ token.q)
    return outputs, state


def prefix_factors(tokens: Iterable[Token], heads: int, d: int) -> Iterator[tuple[Array, ...]]:
    """Γ, Y, M and W for each prefix's transition P = Γ − Y M W* (Theorem 4.2)."""
    gamma: Array = np.tile(np.eye(d), (heads, 1, 1))
    Y = W = np.zeros((heads, d, 0))
    M = np.zeros((heads, 0, 0))
    for t, token in enumerate(tokens):
        gamma, Y = token.control(gamma), token.control(Y)
        above = np.zeros((heads, t, 1))
        M = np.block([[M, above], [-star(token.erase) @ Y @ M, np.ones((heads, 1, 1))]])
        Y = np.block([Y, token.k])
        W = np.block([W, star(gamma) @ token.erase])
        yield gamma, Y, M, W


def chunk(tokens: Iterable[Token], state: Array) -> tuple[list[Array], Array]:
    """The same as `recurrent`, from those factors (Theorems 4.4 and 4.5)."""
    tokens, (heads, d, _) = list(tokens), state.shape
    writes = np.zeros_like(state)  # the state that the chunk makes of a zero one
    outputs = []
    for token, (gamma, Y, M, W) in zip(tokens, prefix_factors(tokens, heads, d), strict=True):
        writes = token.apply(writes)
        pulled_back = star(gamma) @ token.q - W @ (star(M) @ (star(Y) @ token.q))  # P* q
        outputs.append(star(state) @ pulled_back + star(writes) @ token.q)
    return outputs, gamma @ state - Y @ (M @ (star(W) @ state)) + writes


def columns(rows: Array, heads: int) -> Array:
    """One token's vectors, in double precision, as a column for each value head."""
    x = rows[..., None].astype(complex if rows.dtype.kind == "c" else float)
    return x.repeat(heads // len(x), axis=0)


def norm(x: Array) -> Array:
    """What `normalize` divides by."""
    return np.asarray(np.hypot.reduce(abs(x), axis=1, keepdims=True, initial=1e-3))


def token_at(problem: DeltaProblem, b: int, t: int) -> Token:
    """One token of the problem. Values that are out of range make its decay NaN."""
    heads, d = problem.state_shape[1:3]

    def column(array: Array) -> Array:
        return columns(array[b, t], heads)

    def angles(array: Array) -> Array:
        return np.where(abs(column(array)) > LARGEST_ANGLE, np.nan, column(array))

    q, k, beta = column(problem.q), column(problem.k), column(problem.beta[..., None])
    if problem.normalize:
        q, k = q / norm(q), k / norm(k)
    erase = beta * k if problem.erase is None else column(problem.erase)

    log_decay = column(problem.log_decay)
    diagonal = np.where(log_decay > LARGEST_LOG_DECAY, np.nan, np.exp(np.minimum(log_decay, 0)))
    rotation = permutation = None
    if problem.phase is not None:
        diagonal = diagonal * np.exp(1j * angles(problem.phase))
    if problem.rotation is not None:
        rotation, diagonal = angles(problem.rotation), diagonal.repeat(2, axis=1)
    if problem.permutation is not None:
        rows = problem.permutation[b, t]
        is_valid = (np.sort(rows) == np.arange(d)).all(axis=1)[:, None, None]
        permutation = np.where(is_valid, rows[..., None].astype(np.intp), 0)
        diagonal = np.where(is_valid, diagonal, np.nan)
    v = np.zeros((heads, problem.state_shape[3], 1), np.promote_types(problem.dtype, float))
    v[:, : problem.v.shape[3]] = column(problem.v)
    return Token(q, k, erase, v, beta, diagonal, rotation, permutation)


def chunks_of(problem: DeltaProblem) -> Iterator[tuple[int, int, range]]:
    """Each chunk's sequence, batch entry and tokens."""
    batch, length = problem.v.shape[:2]
    for n, (start, stop) in enumerate(itertools.pairwise(problem.bounds)):
        b = n if batch > 1 else 0
        tokens = range(start - b * length, stop - b * length)
        for first in range(0, len(tokens), CHUNK):
            yield n, b, tokens[first : first + CHUNK]


@serial_blas()
def solve(
    problem: DeltaProblem,
    method: str,
    in_place: bool,
    output: Array,
    checkpoints: Array | None,
    how: Execution,
) -> DeltaResult:
    """Run a problem in double precision, and round the results to its dtype."""
    advance = chunk if method == "chunk" else recurrent
    state = np.zeros(problem.state_shape, np.promote_types(problem.dtype, float))
    if problem.initial_state is not None:
        state[...] = problem.initial_state

    with np.errstate(all="ignore"):
        for n, b, times in counted(chunks_of(problem), "chunk", how.progress):
            outputs, state[n] = advance((token_at(problem, b, t) for t in times), state[n])
            output[b, times] = problem.scale * np.stack(outputs)[:, :, : output.shape[3], 0]
        state = state.astype(problem.dtype)
    return DeltaResult(output, state, bool(np.isfinite(output).all() and np.isfinite(state).all()))
