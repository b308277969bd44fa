"""The rest of a delta layer: kernels on the CPU, and PyTorch's own operators on a GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._core.arguments import Backend, check_choice
from .._core.signatures import Arguments
from .._layer import convolution, norm
from ._operators import Operator
from ._passes import HostPasses, at_least_single
from ._state import with_state

_convolve = Operator(convolution.RULE, results=2, kind=HostPasses)
_normalize = Operator(norm.RULE, results=1, kind=HostPasses)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    overwrite_state: bool = False,
    cu_seqlens: Tensor | None = None,
    backend: Backend = "auto",
    workers: int | None = None,
    progress: bool = False,
    check_values: bool = True,
) -> tuple[Tensor, Tensor]:
    """The short convolution that comes before a delta rule, with a filter for each channel.

    ``y[t] = activation(bias + sum(weight[:, j] * x[t - (width - 1) + j] for j in range(width)))``

    Parameters
    ----------
    x : Tensor, shape (B, T, C)
        The inputs, in half, single or double precision. Half is computed in single.
    weight : Tensor, shape (C, width)
        The taps, of which the last is the current token's, as in ``torch.nn.Conv1d``.
    bias : Tensor, shape (C,), optional
        Added before the activation.
    activation : {None, 'silu', 'swish', 'sigmoid'}, optional
        'swish' is another name for 'silu'.
    initial_state : Tensor, shape (N, width - 1, C), optional
        The inputs before the first token, oldest first; zero by default. ``N`` is ``B``, or the
        number of packed sequences.
    overwrite_state : bool, optional
        Update `initial_state` in place and return it. It must have the dtype of `x`, and overlap
        neither itself nor another argument.
    cu_seqlens : Tensor of int, shape (N + 1,), optional
        Where each of ``N`` packed sequences starts, and then ``T``. It needs ``B = 1``.
    backend, workers, progress, check_values : optional
        As in `sfda`. A call on a GPU checks no values.

    Returns
    -------
    y : Tensor, shape (B, T, C)
        Contiguous, so that slices of it are `q`, `k` and `v` as `sfda` reads them fastest.
    state : Tensor, shape (N, width - 1, C)
        The last inputs of each sequence. Both results have the dtype of `x`.

    Examples
    --------
    >>> import torch
    >>> from sfda_numba.torch import causal_conv1d
    >>> difference = torch.tensor([[-1.0, 1.0]])
    >>> y, state = causal_conv1d(torch.tensor([[[1.0], [4.0], [9.0]]]), difference)
    >>> y.ravel()
    tensor([1., 3., 5.])
    >>> causal_conv1d(torch.tensor([[[16.0]]]), difference, initial_state=state)[0].ravel()
    tensor([7.])
    """
    given = {
        "x": x, "weight": weight, "bias": bias, "activation": activation,
        "initial_state": initial_state, "cu_seqlens": cu_seqlens, "backend": backend,
        "workers": workers, "progress": progress, "check_values": check_values,
    }  # fmt: skip
    return with_state(
        _convolve if _is_on_host(given) else _convolve_natively, given, overwrite_state
    )


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    *,
    activation: str | None = "silu",
    eps: float = 1e-6,
    backend: Backend = "auto",
    workers: int | None = None,
    progress: bool = False,
    check_values: bool = True,
) -> Tensor:
    """The gated norm that comes after a delta rule, along the last axis.

    ``y = x / sqrt(mean(x ** 2) + eps) * weight * activation(gate)``

    Parameters
    ----------
    x, gate : Tensor, shape (..., d)
        In half, single or double precision. Half is computed in single, and rounded once.
    weight : Tensor, shape (d,), optional
        One by default.
    activation : {'silu', 'swish', 'sigmoid', None}, optional
        'swish' is another name for 'silu'.
    eps : float, optional
        Added to the mean square.
    backend, workers, progress, check_values : optional
        As in `sfda`. A call on a GPU checks no values.

    Returns
    -------
    Tensor, shape (..., d)
        In the dtype of `x`.

    Examples
    --------
    >>> import torch
    >>> from sfda_numba.torch import gated_rms_norm
    >>> gated_rms_norm(torch.tensor([1.0, 7.0]), torch.zeros(2), activation="sigmoid")
    tensor([0.1000, 0.7000])
    """
    given = {
        "x": x, "gate": gate, "weight": weight, "activation": activation, "eps": eps,
        "backend": backend, "workers": workers, "progress": progress, "check_values": check_values,
    }  # fmt: skip
    if _is_on_host(given):
        return _normalize(given)[0]
    norm.check_arguments(given)
    wide = at_least_single(x)
    y = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    y = y * _activated(activation, gate.to(y.dtype))
    return (y if weight is None else y * weight).to(x.dtype)


def _is_on_host(given: Arguments) -> bool:
    devices = {
        name: x.device
        for name, x in given.items()
        if isinstance(x, Tensor) and name != "cu_seqlens"
    }
    if "x" not in devices:
        raise TypeError(f"x is a {type(given['x']).__name__}; expected a tensor")
    for name, device in devices.items():
        if device != devices["x"]:
            raise ValueError(
                f"{name} is on {device}, but x is on {devices['x']}; expected one device"
            )
    if devices["x"].type == "cpu":
        return True
    check_choice("backend", given["backend"], ("auto", "cuda"))
    return False


def _activated(activation: str | None, z: Tensor) -> Tensor:
    if activation is None:
        return z
    return z.sigmoid() if activation == "sigmoid" else functional.silu(z)


def _convolve_natively(given: Arguments, _: Callable[[], None] | None) -> tuple[Tensor, Tensor]:
    """Put each sequence after its state, and convolve them end to end."""
    shape: Any = convolution.state_shape(given)
    x, bias, initial, bounds = (
        given[name] for name in ("x", "bias", "initial_state", "cu_seqlens")
    )
    wide, (sequences, history, channels) = at_least_single(x), shape
    initial = wide.new_zeros(shape) if initial is None else initial.to(wide.dtype)
    if bounds is None:
        inputs, length = torch.cat([initial, wide], 1), x.shape[1]
        windows = [inputs[:, j : j + length] for j in range(history + 1)]
        state = inputs[:, length:]
    else:
        # Nothing waits to check the bounds, so bad ones must still index inside the tensors.
        bounds = bounds.to(x.device, torch.int64).clamp(0, x.shape[1])
        tokens, offsets = (torch.arange(n, device=x.device) for n in (x.shape[1], history))
        shifts = history * torch.arange(sequences, device=x.device)
        places = tokens + shifts[torch.searchsorted(bounds[1:-1], tokens, right=True)]
        inputs = wide.new_zeros(x.shape[1] + sequences * history, channels)
        inputs[(bounds[:-1] + shifts)[:, None] + offsets] = initial
        inputs[places + history] = wide[0]
        windows = [inputs[None, places + j] for j in range(history + 1)]
        state = inputs[(bounds[1:] + shifts)[:, None] + offsets]
    y = wide.new_zeros(()) if bias is None else bias.to(wide.dtype)
    for window, tap in zip(windows, given["weight"].to(wide.dtype).T, strict=True):
        y = torch.addcmul(y, window, tap)
    y = _activated(given["activation"], y).to(x.dtype).contiguous()
    return y, state.to(x.dtype, memory_format=torch.contiguous_format, copy=True)
