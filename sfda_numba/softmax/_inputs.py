"""The arguments of a softmax sum after their shapes are checked, and before their values are."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._core.arrays import namespace, without_bfloat16
from .._core.problems import Array
from ._problem import ONLY_ENTRY, Score, SoftmaxProblem

_DOUBLE = np.dtype(float)


class SoftmaxInputs(NamedTuple):
    """The caller's arrays, in any real dtype, with leading axes that broadcast to the batch."""

    q: Array  # (..., n, d)
    k: Array  # (..., m, d)
    v: Array  # (..., m, dv)
    bias: Array | None  # (..., m)
    mask: Array | None  # (..., m)
    batch: tuple[int, ...]
    #: The shape of `lse`. It is (*batch, n), except that grouped heads share one axis.
    rows: tuple[int, ...]
    #: The output's last axes: (dv,), or () if `v` was given with one axis. With no `v`, None.
    value_shape: tuple[int, ...] | None
    score: Score
    diagonal: int
    eps: float
    dtype: np.dtype[Any]
    method: str
    skips_own: bool = False

    @property
    def entries(self) -> int:
        return math.prod(self.batch)

    def masked_bias(self) -> NDArray[np.float64]:
        """The bias in float64, with -inf for masked keys."""
        bias = self.bias
        if bias is None:
            bias = namespace(self.k).zeros(self.k.shape[-2])
        elif bias.dtype is not _DOUBLE or not bias.flags.c_contiguous:
            with np.errstate(under="ignore"):
                bias = namespace(bias).ascontiguousarray(without_bfloat16(bias), _DOUBLE)
        if self.mask is not None:
            bias = namespace(bias).ascontiguousarray(np.where(self.mask, bias, -np.inf))
        return bias

    def problem(self) -> SoftmaxProblem:
        """With each array's leading axes flattened into one."""
        q, k, v, bias, batch = self.q, self.k, self.v, self.masked_bias(), self.batch
        rest = self.score, self.diagonal, self.eps, self.dtype, self.skips_own
        if not batch:
            return SoftmaxProblem(q[None], k[None], v[None], bias[None], ONLY_ENTRY, *rest)
        (n, d), (m, dv) = q.shape[-2:], v.shape[-2:]
        which, counts = _which(batch, q.shape[:-2], k.shape[:-2], v.shape[:-2], bias.shape[:-1])
        q, k = q.reshape(counts[0], n, d), k.reshape(counts[1], m, d)
        v, bias = v.reshape(counts[2], m, dv), bias.reshape(counts[3], m)
        return SoftmaxProblem(q, k, v, bias, which, *rest)


@functools.lru_cache(maxsize=4)
def _which(batch: tuple[int, ...], *leading: tuple[int, ...]) -> tuple[Array, list[int]]:
    """`SoftmaxProblem.which` for arrays with these leading axes, and their numbers of entries."""
    which, counts = np.empty((*batch, 4), np.intp), [math.prod(shape) for shape in leading]
    for column, (shape, count) in enumerate(zip(leading, counts, strict=True)):
        which[..., column] = np.arange(count).reshape(shape)
    return which.reshape(-1, 4), counts


#: The output in the inputs' dtype, `lse`, and whether some value may be bad. That flag may be an
#: array on the GPU, so reading it waits.
UncheckedResults = tuple[Array, Array, Any]
