"""The reference's implementation of `BackendProtocol`."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.backend import Execution
from .._core.problems import Array, DeltaProblem
from ..softmax import _merging
from ..softmax._problem import Results
from . import delta, delta_gradients, gauss, softmax, softmax_gradients, template, wy
from . import layer as layer

xp = np


def checksum(x: Array) -> bytes:
    return hashlib.sha256(x.tobytes()).digest()


def works_in_place(problem: DeltaProblem, how: Execution) -> bool:
    return False


def merge(
    outputs: Sequence[Array], lses: Sequence[Array], dtype: np.dtype[Any], workers: int
) -> Results:
    return _merging.merge(outputs, [x.astype(float) for x in lses])


def _decline(*_: Any, **__: Any) -> None:
    return None


delta_forward = delta.solve
delta_backward = delta_gradients.gradients
wy_factors = wy.factorize
dense_delta = template.solve
attend = softmax.attend
add_pairwise_gradients = softmax_gradients.add_gradients
plan_gauss_transform = gauss.plan
checkpoints_shape = _decline
try_unchecked = try_unchecked_gradients = try_gaussian_gradients = _decline
