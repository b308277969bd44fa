"""The CPU's implementation of `BackendProtocol`."""

import numpy as np

from . import delta, gauss
from . import layer as layer
from .delta import template
from .runtime.checksum import checksum as checksum
from .softmax import backward, launch, merging

xp = np


def checkpoints_shape(tokens: int, heads: int, d: int, dv: int) -> tuple[int, ...] | None:
    return tokens // delta.segment_length(d), heads, d, dv


works_in_place = delta.works_in_place
delta_forward = delta.solve
delta_backward = delta.gradients
wy_factors = delta.factorize
dense_delta = template.solve
attend = launch.attend
merge = merging.merge
add_pairwise_gradients = backward.add_pairwise_gradients
plan_gauss_transform = gauss.plan
try_unchecked = launch.try_unchecked
try_unchecked_gradients = launch.try_unchecked_gradients
try_gaussian_gradients = launch.try_gaussian_gradients
