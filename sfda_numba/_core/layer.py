"""The rest of a delta layer, as a backend is given it: a short convolution and a gated norm."""

from typing import NamedTuple, Protocol

from .problems import Array

#: "swish" is transformers' other name for "silu".
ACTIVATIONS = None, "silu", "swish", "sigmoid"


class Convolution(NamedTuple):
    """The arguments of `causal_conv1d`, with zeros for those left out."""

    x: Array  # (B, T, C)
    weight: Array  # (C, width)
    bias: Array  # (C,)
    initial_state: Array  # (N, width - 1, C)
    #: (N + 1,): where each sequence starts, counting through the batch.
    bounds: Array
    activation: str | None


class Norm(NamedTuple):
    """The arguments of `gated_rms_norm`, with their leading axes merged."""

    x: Array  # (rows, d)
    gate: Array  # (rows, d)
    weight: Array  # (d,)
    activation: str | None
    eps: float


class LayerKernels(Protocol):
    """Results are contiguous, and in the dtype of `x`. A flag is False if one may not be finite."""

    def convolve(
        self, problem: Convolution, workers: int, progress: bool
    ) -> tuple[Array, Array, bool]:
        """The output, the final state and the flag."""

    def convolution_gradients(
        self, problem: Convolution, d_output: Array, d_state: Array, workers: int, progress: bool
    ) -> tuple[Array, Array, Array, Array]:
        """Those of `x`, `weight`, `bias` and `initial_state`."""

    def normalize(self, problem: Norm, workers: int, progress: bool) -> tuple[Array, bool]:
        """The output and the flag."""

    def norm_gradients(
        self, problem: Norm, d_output: Array, workers: int, progress: bool
    ) -> tuple[Array, Array, Array]:
        """Those of `x`, `gate` and `weight`."""
