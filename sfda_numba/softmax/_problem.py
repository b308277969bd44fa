"""What a backend is given: one kind of problem for attention and the Gaussian functions."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._core.arrays import namespace, stretched, to_device
from .._core.problems import Array

#: The outputs (batch, n, columns) and `lse` (batch, n). If `lse` isn't wanted, it may be empty.
Results: TypeAlias = tuple[Array, Array]

#: The `which` of a problem with one batch entry.
ONLY_ENTRY = np.zeros((1, 4), np.intp)
#: What a `GradientRequest` may want for a Gaussian kernel's gradient.
KERNEL = "trace", "diagonal", "spread"


class Score(NamedTuple):
    """``bias + scale * q·k``, or given a `gain`, ``bias - sum(gain * (q - k) ** 2) / 2``."""

    scale: float = 1.0
    #: (d,), on the host: the inverse squares of a Gaussian kernel's bandwidths.
    gain: NDArray[np.float64] | None = None

    @property
    def is_gaussian(self) -> bool:
        return self.gain is not None

    def gains(self, d: int) -> NDArray[np.float64]:
        """The factor on each axis's product of a query and a key, which both kinds contain."""
        return np.full(d, self.scale) if self.gain is None else self.gain


class GradientMoments(NamedTuple):
    """A request for the means from which gradients follow, as 2d more columns of the output.

    With t the product of a query's cotangent and a key's values, they are the means of k and t·k.
    """

    cotangents: NDArray[np.float64]  # (batch, n, dv)
    #: How many times a gradient can magnify the weight that is dropped.
    reach: float
    #: If not, the weights' totals needn't be summed. A row may then be divided by any positive
    #: number, whose logarithm is its `lse`, and its means of k alone are meaningless.
    needs_totals: bool = True

    def select(self, index: Any) -> "GradientMoments":
        return self._replace(cotangents=self.cotangents[index])


class SoftmaxProblem(NamedTuple):
    """A batch of softmax sums. Once checked, all is finite but a bias of -inf, which masks a key.

    With a Gaussian score there is one batch entry, and no causal mask.
    """

    q: Array  # (·, n, d)
    k: Array  # (·, m, d)
    v: Array  # (·, m, dv)
    bias: NDArray[np.float64]  # (·, m)
    #: (batch, 4), on the host: the matrix of each of those four that a batch entry uses.
    which: NDArray[np.intp]
    score: Score
    #: Query i sees the keys up to i + diagonal. At m - 1 or more, it sees them all.
    diagonal: int
    eps: float
    #: The dtype that the caller will round the output to.
    dtype: np.dtype[Any]
    #: Whether query i leaves out key i. Only a Gaussian sum does.
    skips_own: bool = False
    gradient_moments: GradientMoments | None = None

    @property
    def shape(self) -> tuple[int, int, int, int, int]:
        """(batch, n, m, d, dv)."""
        (_, n, d), (_, m, dv) = self.q.shape, self.v.shape
        return len(self.which), n, m, d, dv

    @property
    def columns(self) -> int:
        """The width of the output."""
        return int(self.v.shape[2] + (2 * self.q.shape[2] if self.gradient_moments else 0))

    @property
    def is_causal(self) -> bool:
        return bool(self.diagonal < self.k.shape[1] - 1)

    def entry(self, number: int) -> tuple[Array, Array, Array, Array]:
        """The queries, keys, values and bias of one batch entry."""
        q, k, v, bias = self.which[number]
        return self.q[q], self.k[k], self.v[v], self.bias[bias]

    def with_entry(self, q: Array, k: Array, v: Array, bias: Array) -> "SoftmaxProblem":
        """A batch of one, made of these arrays."""
        return self._replace(q=q[None], k=k[None], v=v[None], bias=bias[None], which=ONLY_ENTRY)

    def expanded(self) -> "SoftmaxProblem":
        """With a matrix of each kind for every batch entry, as gradients need."""
        if (batch := len(self.which)) == 1:
            return self
        q, k, v, bias = (
            stretched(x, (batch, *x.shape[1:]))
            if len(x) in (1, batch)
            else x[to_device(which, namespace(x))]
            for x, which in zip((self.q, self.k, self.v, self.bias), self.which.T, strict=True)
        )
        which = np.arange(batch).repeat(4).reshape(batch, 4)
        return self._replace(q=q, k=k, v=v, bias=bias, which=which)

    def block(self, rows: slice, keys: slice) -> "SoftmaxProblem":
        """These queries and keys of every batch entry."""
        moments = self.gradient_moments
        return self._replace(
            q=self.q[:, rows],
            k=self.k[:, keys],
            v=self.v[:, keys],
            bias=self.bias[:, keys],
            diagonal=self.diagonal + rows.start - keys.start,
            gradient_moments=moments and moments.select(np.s_[:, rows]),
        )


class GradientRequest(NamedTuple):
    """The cotangents of an `expanded` problem's results, and the gradients to find."""

    d_output: Array  # (batch, n, dv)
    d_lse: Array  # (batch, n)
    #: Fields of `SoftmaxGradients`, or "diagonal" for that of `spread`. Others may hold anything.
    wanted: frozenset[str]

    def wants(self, *names: str) -> bool:
        """Whether any of these is wanted."""
        return not self.wanted.isdisjoint(names)


class CompactCell(NamedTuple):
    """The sorted ids of some queries and their keys, and an origin that keeps scores moderate."""

    queries: Array
    keys: Array
    origin: Array


class SoftmaxGradients(NamedTuple):
    """Those of each batch entry. Each is a sum of the scores' gradients times a factor."""

    q: Array  # (batch, n, d)
    #: (batch, n): with no factor. It is `d_lse` for a query that sees a key, and otherwise zero.
    lse: Array
    k: Array  # (batch, m, d)
    v: Array  # (batch, m, dv)
    bias: Array  # (batch, m)
    #: (batch, m): of exp(bias), which may be zero.
    weights: Array
    #: (batch, d, d): times z zᵀ, for z a pair's gap in bandwidths. Attention's is (batch, 0, 0).
    spread: Array
    #: (batch,): times |z|². Far from the keys it can be much smaller than that diagonal's entries.
    trace: Array

    @classmethod
    def zeros(cls, problem: SoftmaxProblem, xp: Any) -> "SoftmaxGradients":
        """In float64, in this namespace."""
        batch, n, m, d, dv = problem.shape
        shapes = (n, d), (n,), (m, d), (m, dv), (m,), (m,), (d * problem.score.is_gaussian,) * 2, ()
        return cls(*(xp.zeros((batch, *shape)) for shape in shapes))
