"""A small call of each differentiable function, in double precision."""

import numpy as np
import pytest

from tests.delta.cases import problem

_rng = np.random.default_rng(0)


def _normal(**shapes):
    return {name: _rng.standard_normal(shape) for name, shape in shapes.items()}


def _delta(T=5, **keywords):
    arguments = problem(T, 2, 3, H=1, **{"dtype": "float64", **keywords})
    return {**arguments, "log_decay": arguments["log_decay"] - 0.01}


_bare = {name: x[0, 0] if name == "initial_state" else x[0, :, 0] for name, x in _delta().items()}
_cloud = _normal(queries=(5, 2), points=(5, 2))

CALLS = {
    "complex": ("sfda", _delta(dtype="complex128", controls=("phase", "permutation", "erase"))),
    "real": ("sfda", _delta(B=2, HV=2, controls=("rotation",)) | {"normalize": True}),
    "mixed": ("sfda", _delta(controls=("phase",)) | {"log_decay": None, "beta": 0.3}),
    "packed": ("sfda", _delta(70, N=2) | {"cu_seqlens": np.array([0, 1, 70]), "scale": 2.0}),
    "bare": ("sfda", _bare),
    "attention": (
        "attention",
        _normal(q=(2, 1, 4, 2), k=(3, 5, 2), v=(5, 3), bias=5)
        | {"mask": np.arange(5) != 3, "causal": "lower_right", "return_lse": True},
    ),
    "columns": ("attention", _normal(q=4, k=4, v=4) | {"causal": True, "scale": 3}),
    "regression": (
        "kernel_regression",
        _cloud
        | _normal(values=5)
        | {"bandwidth": np.array([0.7, 1]), "weights": np.arange(1.0, 6)},
    ),
    "density": (
        "kernel_log_density",
        _cloud | _normal(log_weights=5) | {"bandwidth": 0.7, "leave_one_out": True},
    ),
    "grouped": (
        "attention",
        _normal(q=(2, 4, 3, 2), k=(2, 2, 5, 2), v=(2, 2, 5, 1), bias=(1, 4, 1, 5))
        | {"mask": np.arange(10).reshape(2, 1, 1, 5) % 4 > 0, "enable_gqa": True},
    ),
    "mesh": (
        "kernel_regression",
        _normal(queries=(2, 3, 2), points=(5, 2), values=(5, 2)) | {"bandwidth": 0.7},
    ),
    "one query": ("kernel_log_density", _normal(queries=2, points=(5, 2)) | {"bandwidth": 0.7}),
}

each_call = pytest.mark.parametrize(("name", "arguments"), CALLS.values(), ids=CALLS)


def split(arguments, convert):
    """The arrays that have gradients, and the other arguments, with all arrays converted."""
    arrays = {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)}
    variables = {name: convert(x) for name, x in arrays.items() if x.dtype.kind in "fc"}
    others = arguments | {name: convert(x) for name, x in arrays.items()}
    return variables, {name: x for name, x in others.items() if name not in variables}


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)
