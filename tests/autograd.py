"""The four functions in plain PyTorch, and their gradients by its autograd in double precision."""

import math

import numpy as np
import torch


def sfda(
    q, k, v, log_decay, beta, *, phase=None, rotation=None, permutation=None, erase=None,
    scale=None, normalize=False, initial_state=None,
):  # fmt: skip
    (B, T, HV, dv), d = v.shape, q.shape[3]
    given = [x for x in (q, k, v, erase, initial_state) if x is not None]
    is_complex = phase is not None or any(x.is_complex() for x in given)
    dtype = torch.complex128 if is_complex else torch.float64
    if normalize:
        q, k = (x / ((x * x.conj()).real.sum(3, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(HV // x.shape[2], 2).to(dtype) for x in (q, k))
    beta = torch.as_tensor(beta, dtype=torch.float64).expand(B, T, HV)[..., None]
    erase = beta * k if erase is None else erase.to(dtype).expand(k.shape)

    factor = torch.ones(k.shape, dtype=dtype)
    if log_decay is not None:
        decay = (log_decay if log_decay.ndim == 4 else log_decay[..., None]).exp()
        factor = factor * decay.repeat_interleave(d // decay.shape[3], 3)
    if phase is not None:
        factor = factor * (1j * phase).exp()

    state = torch.zeros(B, HV, d, dv, dtype=dtype) + (0 if initial_state is None else initial_state)
    outputs = []
    for t in range(T):
        if permutation is not None:
            state = state.take_along_dim(permutation[:, t, :, :, None], 2)
        if rotation is not None:
            cos, sin = (
                f(rotation.expand(B, T, HV, -1)[:, t, :, :, None]) for f in (torch.cos, torch.sin)
            )
            x, y = state[:, :, 0::2], state[:, :, 1::2]
            state = torch.stack([cos * x - sin * y, sin * x + cos * y], 3).flatten(2, 3)
        state = factor[:, t, :, :, None] * state
        write = (beta * v.conj())[:, t, :, None] - erase[:, t, :, None].conj() @ state
        state = state + k[:, t, :, :, None] * write
        outputs.append((state.mH @ q[:, t, :, :, None])[..., 0])
    return torch.stack(outputs, 1) * (d**-0.5 if scale is None else scale), state


def _softmax(scores, v):
    has_key = (scores > -math.inf).any(-1, keepdim=True)
    scores = scores.where(has_key, 0)
    return scores.softmax(-1) @ v * has_key, scores.logsumexp(-1) * has_key[..., 0]


def attention(q, k, v, *, scale=None, bias=None, mask=None, causal=False):
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if bias is not None:
        scores = scores + bias[..., None, :]
    if mask is not None:
        scores = scores.where(mask[..., None, :], -math.inf)
    if causal:
        n, m = scores.shape[-2:]
        is_seen = torch.ones(n, m, dtype=bool).tril((m - n) * (causal == "lower_right"))
        scores = scores.where(is_seen, -math.inf)
    return _softmax(scores, v)


def _gaussian(
    queries, points, values, bandwidth=None, *,
    covariance=None, weights=None, log_weights=None, leave_one_out=False,
):  # fmt: skip
    (n, d), m = queries.shape, len(points)
    if covariance is None:
        covariance = torch.diag(torch.as_tensor(bandwidth, dtype=torch.float64).expand(d) ** 2)
    gaps = queries[:, None] - points
    scores = -(gaps @ ((covariance + covariance.T) / 2).inverse() * gaps).sum(2) / 2
    if weights is None:
        weights = torch.ones(m, dtype=torch.float64) if log_weights is None else log_weights.exp()
    weights = weights * (1 - leave_one_out * torch.eye(n, m))
    top = scores.where(weights > 0, -math.inf).amax(1, keepdim=True).detach()
    terms = weights * (scores - top).clamp(max=700).exp()
    log_pdf = top[:, 0] + (terms.sum(1) / weights.sum(1)).log()
    return terms @ values / terms.sum(1, keepdim=True), log_pdf - (
        math.tau * covariance
    ).logdet() / 2


def kernel_regression(queries, points, values, *positional, **keywords):
    return _gaussian(queries, points, values, *positional, **keywords)[:1]


def kernel_log_density(queries, points, *positional, **keywords):
    return _gaussian(queries, points, points, *positional, **keywords)[1:]


def gradients(function, arguments, cotangents):
    """Those of every floating-point array among the keyword arguments."""
    tensors = dict(arguments)
    for name, x in arguments.items():
        if isinstance(x, np.ndarray):
            is_variable = x.dtype.kind in "fc"
            x = x.astype(np.promote_types(x.dtype, float)) if is_variable else x
            tensors[name] = torch.tensor(x, requires_grad=is_variable)
    pairs = zip(function(**tensors), cotangents, strict=False)
    sum((x * torch.tensor(np.conj(g))).real.sum() for x, g in pairs if g is not None).backward()
    variables = {name: x for name, x in tensors.items() if getattr(x, "requires_grad", False)}
    return {
        name: np.zeros(x.shape) if x.grad is None else x.grad.resolve_conj().numpy()
        for name, x in variables.items()
    }


def cotangents_for(results, seed=1):
    rng = np.random.default_rng(seed)
    parts = [(rng.standard_normal((2, *x.shape)), x.dtype) for x in results]
    return [(x + 1j * y if dtype.kind == "c" else x).astype(dtype) for (x, y), dtype in parts]


def assert_gradients(got, want, tolerance, floor=0.0):
    """Each is within the tolerance of its largest entry, or of the floor if that is larger."""
    assert want.keys() <= got.keys()
    for name, exact in want.items():
        assert got[name].shape == exact.shape, name
        error, largest = abs(got[name] - exact).max(initial=0), abs(exact).max(initial=0)
        assert error <= tolerance * max(largest, floor), f"{name}: {error=}, {largest=}"
