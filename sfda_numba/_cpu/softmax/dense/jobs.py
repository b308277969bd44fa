"""What the forward kernels are given. A job is some queries and some keys of one batch entry."""

from typing import NamedTuple

from ....softmax._budget import SingleScores
from ...runtime.jit import inline
from ...simd import AnyView, View

#: Factors beyond this could overflow or underflow in single precision, whatever their product.
LARGEST_SAFE = 1e30


class Head(NamedTuple):
    """The arrays of all batch entries, or of one job."""

    q: AnyView
    k: AnyView
    v: AnyView
    cotangents: AnyView
    bias: View
    #: These two have all the batch entries once for each part of the keys.
    output: AnyView
    #: Its last axis is empty if it isn't wanted.
    lse: View


class JobSpec(NamedTuple):
    """The size of a job, and the limits on its scores."""

    queries: int
    keys: int
    rates: SingleScores
    #: A Gaussian score from products cancels. This is the limit on its terms.
    largest_terms: float


class Options(NamedTuple):
    #: Of a dot product.
    scale: float
    #: The inverse bandwidths of a Gaussian kernel, padded with zeros. It is empty for attention.
    inverse_widths: View
    #: Which pairs `online_softmax` masks, where query i has the id of key i + diagonal.
    rule: int
    diagonal: int
    #: Whether to give up at the first value that isn't safe.
    aborts_if_unsafe: bool
    spec: JobSpec


@inline
def job_count(whole: Head, options: Options) -> int:
    return whole.output.shape[0] * -(-whole.q.shape[1] // options.spec.queries)


@inline
def job(
    whole: Head, which: View, options: Options, number: int, is_causal: bool
) -> tuple[Head, int]:
    """A job's arrays, and the id of its first query among its keys."""
    n, m = whole.q.shape[1], whole.k.shape[1]
    blocks = -(-n // options.spec.queries)
    target, block = divmod(number, blocks)
    part, b = divmod(target, which.shape[0])
    # The last queries come first, because under a causal mask they take longest.
    first, start = (blocks - 1 - block) * options.spec.queries, part * options.spec.keys
    rows = slice(first, min(first + options.spec.queries, n))
    seen = max(0, rows.stop + options.diagonal) if is_causal else m
    keys = slice(start, min(start + options.spec.keys, seen))
    head = Head(
        whole.q[which[b, 0], rows],
        whole.k[which[b, 1], keys],
        whole.v[which[b, 2], keys],
        whole.cotangents[b, rows],
        whole.bias[which[b, 3], keys],
        whole.output[target, rows],
        whole.lse[target, rows],
    )
    return head, first + options.diagonal - start
