"""`attention` and its kin, against PyTorch, or against JAX if that is how they are called."""

from functools import partial

import numpy as np
import torch

from sfda_numba import attention_loss_gradient, merge_attention

from ..frameworks import in_jax, in_torch, our_call
from ..measure import in_unit, shortened
from .cases import Case, normal, padded, speedup

# Beyond this, storing the scores is never the fastest way.
_MOST_SCORES = 3e7


def _torch_peers(arrays, cotangent, causal):
    """The fused kernel, and the plain formula."""
    q, k, v = arrays
    scale, widen = q.shape[3] ** -0.5, partial(padded, width=max(q.shape[3], v.shape[3]))
    fused = partial(torch.nn.functional.scaled_dot_product_attention, scale=scale, is_causal=causal)
    yield in_torch(fused, map(widen, arrays), None if cotangent is None else widen(cotangent))
    if not causal and q[..., 0].size * k.shape[2] < _MOST_SCORES:
        yield in_torch(lambda q, k, v: (scale * q @ k.mT).softmax(-1) @ v, arrays, cotangent)


def _jax_peers(arrays, cotangent, causal):
    import jax

    def attend(*arrays):
        tokens_first = (x.swapaxes(1, 2) for x in arrays)
        return jax.nn.dot_product_attention(*tokens_first, is_causal=causal).swapaxes(1, 2)

    yield in_jax(attend, arrays, cotangent)


def _speedup(shape, backward, dtype=np.float32, change=np.asarray, causal=False, through="numpy"):
    batch, n, m, d, dv = map(shortened, shape)
    matrices = (n, d), (m, d), (m, dv), (n, dv)
    *arrays, cotangent = map(change, normal(*((batch, 1, *x) for x in matrices), dtype=dtype))
    cotangent = cotangent if backward else None
    peers = _jax_peers if through == "jax" else _torch_peers
    ours = our_call("attention", arrays, cotangent, through, causal=causal)
    return speedup(ours, *peers(arrays, cotangent, causal))


class Forward:
    param_names = ("case (B, n, m, d, dv)",)
    params = (
        [
            Case("odd sizes", (1, 1237, 2011, 5, 7)),
            Case("many small heads", (4000, 11, 13, 8, 8)),
            Case("many tiny heads", (20_000, 3, 4, 2, 2)),
            Case("image windows", (500, 49, 49, 32, 32)),
            Case("wide values", (1, 3000, 3000, 2, 300)),
            Case("one query", (1, 1, 200_000, 64, 64)),
            Case("decoding", (32, 1, 4096, 128, 128)),
            Case("three queries", (1, 3, 10**6, 2, 2)),
            Case("few queries", (1, 40, 10**5, 16, 16)),
            Case("five keys", (1, 10**6, 5, 3, 3)),
            Case("few keys", (1, 10**5, 30, 48, 48)),
            Case("tiny", (1, 9, 9, 4, 4)),
            Case("small", (1, 300, 300, 16, 16)),
            Case("transformer heads", (8, 1024, 1024, 64, 64)),
            Case("wide transformer heads", (4, 1500, 1500, 128, 128)),
            Case("rank 6", (1, 3000, 3000, 6, 6)),
            Case("rank 12", (1, 3000, 3000, 12, 12)),
            Case("float64, odd sizes", (1, 1237, 2011, 5, 7), dtype=np.float64),
            Case("float64, transformer heads", (4, 700, 700, 64, 64), dtype=np.float64),
            Case("float64, many small heads", (4000, 11, 13, 8, 8), dtype=np.float64),
            Case("causal", (8, 777, 777, 48, 48), causal=True),
            Case("Fortran order", (4, 777, 777, 24, 24), change=np.asfortranarray),
            Case("entries three times as large", (4, 777, 777, 64, 64), change=lambda x: 3 * x),
            Case("through PyTorch, tiny", (1, 9, 9, 4, 4), through="torch"),
            Case("through PyTorch, causal", (6, 555, 555, 40, 40), through="torch", causal=True),
            Case("through JAX, tiny", (1, 9, 9, 4, 4), through="jax"),
            Case("through JAX, causal", (6, 555, 555, 40, 40), through="jax", causal=True),
        ],
    )

    @in_unit("times the peer")
    def track_speedup(self, case):
        return _speedup(case.shape, backward=False, **case.options)


class BothPasses:
    param_names = ("case (B, n, m, d, dv)",)
    params = (
        [
            Case("odd sizes", (1, 1237, 2011, 5, 7)),
            Case("many small heads", (4000, 11, 13, 8, 8)),
            Case("wide values", (1, 3000, 3000, 2, 300)),
            Case("decoding", (32, 1, 4096, 128, 128)),
            Case("five keys", (1, 10**5, 5, 3, 3)),
            Case("tiny", (1, 9, 9, 4, 4)),
            Case("transformer heads", (4, 1024, 1024, 64, 64)),
            Case("rank 12", (1, 3000, 3000, 12, 12)),
            Case("through PyTorch, tiny", (1, 9, 9, 4, 4), through="torch"),
            Case("through PyTorch, odd sizes", (6, 555, 701, 40, 40), through="torch"),
            Case("through JAX, odd sizes", (6, 555, 701, 40, 40), through="jax"),
        ],
    )

    @in_unit("times the peer")
    def track_speedup(self, case):
        return _speedup(case.shape, backward=True, **case.options)


class LossGradient:
    param_names = ("case (n, d)",)
    params = ([Case("small", (50, 4)), Case("narrow", (5000, 2)), Case("wide", (1500, 48))],)

    @in_unit("times the peer")
    def track_speedup(self, case):
        n, d = map(shortened, case.shape)
        a1, a2, a3, x, y, e = normal(*[(n, d)] * 3, (d, d), (d, d), (n, d))
        arrays = a1, a2, a3, x / d, y, e

        def autograd():
            a1, a2, a3, x, y, e = map(torch.from_numpy, arrays)
            head = (z[None, None] for z in (a1 @ x.requires_grad_(), a2, a3 @ y))
            output = torch.nn.functional.scaled_dot_product_attention(*head, scale=1)
            loss = (output - e).square().sum() / 2
            return loss.detach(), torch.autograd.grad(loss, x)

        return speedup(partial(attention_loss_gradient, *arrays), autograd)


class Merge:
    param_names = ("case (parts, n, dv)",)
    params = (
        [Case("large", (4, 10**5, 64)), Case("thin", (2, 10**6, 2)), Case("small", (16, 32, 64))],
    )

    @in_unit("times the peer")
    def track_speedup(self, case):
        shape = tuple(map(shortened, case.shape))
        outputs, lses = *normal(shape), *normal(shape[:2], dtype=np.float64)

        def formula(outputs, lses):
            return (lses.softmax(0).float()[..., None] * outputs).sum(0), lses.logsumexp(0)

        ours = partial(merge_attention, list(outputs), list(lses))
        return speedup(ours, in_torch(formula, [outputs, lses]))
