"""The short convolution and the gated norm, and their gradients, in double precision."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from scipy.special import expit

from .._core.layer import Convolution, Norm
from .._core.problems import Array
from .progress import counted


def _activation(name: str | None, z: Array) -> tuple[Array, Array]:
    """Its value and its derivative."""
    if name is None:
        return z, np.ones_like(z)
    sigmoid, slope = expit(z), expit(z) * expit(-z)
    return (sigmoid, slope) if name == "sigmoid" else (z * sigmoid, sigmoid + z * slope)


def _sequences(problem: Convolution, progress: bool) -> Iterator[tuple[slice, Array, Array]]:
    """Each one's tokens, its inputs with its state before them, and its sums."""
    batch, length, channels = problem.x.shape
    x, weight = problem.x.astype(float).reshape(batch * length, channels), problem.weight
    for n, (start, stop) in counted(enumerate(pairwise(problem.bounds)), "sequence", progress):
        inputs = np.concatenate([problem.initial_state[n].astype(float), x[start:stop]])
        terms = (tap * inputs[j : j + stop - start] for j, tap in enumerate(weight.astype(float).T))
        yield slice(start, stop), inputs, sum(terms, problem.bias.astype(float))


@np.errstate(all="ignore")
def convolve(problem: Convolution, workers: int, progress: bool) -> tuple[Array, Array, bool]:
    batch, length, channels = problem.x.shape
    output, state = np.empty((batch * length, channels)), np.empty(problem.initial_state.shape)
    for n, (tokens, inputs, sums) in enumerate(_sequences(problem, progress)):
        output[tokens], state[n] = _activation(problem.activation, sums)[0], inputs[len(sums) :]
    dtype = problem.x.dtype
    return output.reshape(problem.x.shape).astype(dtype), state.astype(dtype), False


@np.errstate(all="ignore")
def convolution_gradients(
    problem: Convolution, d_output: Array, d_state: Array, workers: int, progress: bool
) -> tuple[Array, Array, Array, Array]:
    (batch, length, channels), weight = problem.x.shape, problem.weight.astype(float)
    d_output = d_output.astype(float).reshape(batch * length, channels)
    d_x, d_initial = np.empty_like(d_output), np.empty(d_state.shape)
    d_weight, d_bias = np.zeros(weight.shape), np.zeros(channels)
    for n, (tokens, inputs, sums) in enumerate(_sequences(problem, progress)):
        d_sums = d_output[tokens] * _activation(problem.activation, sums)[1]
        d_inputs = np.concatenate([np.zeros_like(sums), d_state[n].astype(float)])
        for j, tap in enumerate(weight.T):
            d_inputs[j : j + len(sums)] += tap * d_sums
            d_weight[:, j] += (d_sums * inputs[j : j + len(sums)]).sum(axis=0)
        d_bias += d_sums.sum(axis=0)
        d_initial[n], d_x[tokens] = np.split(d_inputs, [weight.shape[1] - 1])
    return d_x.reshape(problem.x.shape), d_weight, d_bias, d_initial


def _factors(problem: Norm) -> tuple[Array, Array, Array, Array]:
    """Each row's RMS, the rows divided by it, and the gate's activation and its derivative."""
    x = problem.x.astype(float)
    rms = np.sqrt((x * x).sum(axis=1, keepdims=True) / x.shape[1] + problem.eps)
    return rms, x / rms, *_activation(problem.activation, problem.gate.astype(float))


@np.errstate(all="ignore")
def normalize(problem: Norm, workers: int, progress: bool) -> tuple[Array, bool]:
    _, unit, gate, _ = _factors(problem)
    return (unit * problem.weight.astype(float) * gate).astype(problem.x.dtype), False


@np.errstate(all="ignore")
def norm_gradients(
    problem: Norm, d_output: Array, workers: int, progress: bool
) -> tuple[Array, Array, Array]:
    rms, unit, gate, slope = _factors(problem)
    weight, d_output = problem.weight.astype(float), d_output.astype(float)
    d_unit = d_output * weight * gate
    d_x = (d_unit - unit * (d_unit * unit).sum(axis=1, keepdims=True) / len(weight)) / rms
    return d_x, d_output * unit * weight * slope, (d_output * unit * gate).sum(axis=0)
