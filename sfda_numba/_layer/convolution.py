"""The short causal convolution."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.arguments import INTEGER, Backend, as_array
from .._core.differentiation import Buffers, Gradients, Rule, Spec, Wanted
from .._core.layer import Convolution
from .._core.problems import Array
from .._core.signatures import Arguments
from .checks import check_activation, check_operand, check_overflow, kernels_for


def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    initial_state: Array | None = None,
    cu_seqlens: Array | None = None,
    backend: Backend = "auto",
    workers: int = -1,
    progress: bool = False,
    check_values: bool = True,
) -> Sequence[Array]:
    """The output and the final state."""
    return _forward(locals(), False, {})


def state_shape(arguments: Arguments) -> tuple[Any, ...]:
    """Check all that needs no data, so that the arguments may be arrays, tensors or `Spec`."""
    x, weight, bounds = arguments["x"], arguments["weight"], arguments["cu_seqlens"]
    check_activation(arguments["activation"])
    check_operand("x", x, "B", "T", "C")
    sequences, _, channels = x.shape
    check_operand("weight", weight, channels, "width")
    if weight.shape[1] == 0:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; expected a width of at least 1")
    if bounds is not None:
        if len(bounds.shape) != 1 or bounds.shape[0] == 0:
            raise ValueError(
                f"cu_seqlens has shape {tuple(bounds.shape)}; expected (N + 1,) for N sequences"
            )
        if sequences != 1:
            raise ValueError(f"cu_seqlens is given with B = {sequences}; expected B = 1")
        sequences = bounds.shape[0] - 1
    shape = sequences, weight.shape[1] - 1, channels
    for name, sizes in ("bias", (channels,)), ("initial_state", shape):
        if arguments[name] is not None:
            check_operand(name, arguments[name], *sizes)
    return shape


def packed_bounds(cu_seqlens: Any, length: int, name: str = "cu_seqlens") -> Array:
    """They are checked whatever `check_values` is, as a kernel reads where they say."""
    bounds = as_array(name, cu_seqlens, INTEGER).astype(np.int64)
    if bounds[0] != 0 or bounds[-1] != length or (bounds[1:] < bounds[:-1]).any():
        raise ValueError(f"{name} is {bounds}; expected running totals from 0 to {length}")
    return bounds


def _problem(arguments: Arguments) -> Convolution:
    shape, x, bounds = state_shape(arguments), arguments["x"], arguments["cu_seqlens"]
    (batch, length, _), bias, initial = x.shape, arguments["bias"], arguments["initial_state"]
    return Convolution(
        x,
        arguments["weight"],
        np.zeros(shape[2], np.float32) if bias is None else bias,
        np.broadcast_to(np.float32(0), shape) if initial is None else initial,
        np.arange(batch + 1) * length if bounds is None else packed_bounds(bounds, length),
        arguments["activation"],
    )


def _forward(arguments: Arguments, saves: bool, buffers: Buffers) -> Sequence[Array]:
    (kernels, how), problem = kernels_for(arguments), _problem(arguments)
    output, state, is_finite = kernels.convolve(problem, how.workers, how.progress)
    if how.check_values and not is_finite:
        check_overflow(output, [problem.x, problem.weight, problem.bias, problem.initial_state])
    return output, state


def _specs(arguments: Arguments) -> tuple[list[Spec], list[Spec]]:
    return [arguments["x"], Spec(state_shape(arguments), arguments["x"].dtype)], []


def _backward(
    arguments: Arguments,
    saved: Sequence[Array],
    cotangents: Sequence[Array],
    buffers: Buffers,
    _wanted: Wanted,
) -> Gradients:
    (kernels, how), (d_output, d_state) = kernels_for(arguments), cotangents
    problem = _problem(arguments)
    found = kernels.convolution_gradients(problem, d_output, d_state, how.workers, how.progress)
    return dict(zip(RULE.variables, found, strict=True))


RULE = Rule(
    causal_conv1d,
    ("x", "weight", "bias", "initial_state"),
    ("cu_seqlens",),
    _forward,
    _specs,
    _backward,
    takes_half=True,
)
