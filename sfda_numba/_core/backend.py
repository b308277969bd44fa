"""What the public functions ask of a backend. `_backends` picks one for each call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from ..softmax._inputs import SoftmaxInputs, UncheckedResults
from ..softmax._problem import (
    CompactCell,
    GradientRequest,
    Results,
    SoftmaxGradients,
    SoftmaxProblem,
)
from .layer import LayerKernels
from .problems import Array, DeltaGradients, DeltaProblem, DeltaResult, FactorArrays


class Execution(NamedTuple):
    """The options that every public function has, checked, with the backend chosen."""

    backend: "BackendProtocol"
    workers: int
    progress: bool
    check_values: bool


#: Given the problem, matrices and symbols, it fills in the output, the final state and the history.
DenseDelta: TypeAlias = Callable[[DeltaProblem, Array, Array, Array, Array, Array, Execution], None]


class GaussOperator(Protocol):
    """The matrix of a Gauss transform, (n, m), as a backend has planned it."""

    def apply(self, weights: Array, how: Execution) -> Array:
        """The products (c, n) with the rows of finite, contiguous weights (c, m), in float64."""

    def transposed(self) -> "GaussOperator": ...


#: It takes finite queries (n, d) and points (m, d), the bandwidths (d,) and `eps`.
GaussPlanner: TypeAlias = Callable[[Array, Array, Array, float, Execution], GaussOperator]


class BackendProtocol(Protocol):
    """A backend is a module with these members."""

    @property
    def xp(self) -> Any:
        """The array namespace of its results, to which arguments on the host are copied."""

    def checksum(self, x: Array) -> bytes:
        """A hash of a NumPy array's entries, by which a pullback tells whether they changed."""

    # Delta attention. The state is never empty.

    def checkpoints_shape(self, tokens: int, heads: int, d: int, dv: int) -> tuple[int, ...] | None:
        """The shape of the states that `delta_forward` saves for `delta_backward`, if any."""

    def works_in_place(self, problem: DeltaProblem, how: Execution) -> bool:
        """Whether `delta_forward` should update a state that may be overwritten where it lies."""

    def delta_forward(
        self,
        problem: DeltaProblem,
        method: str,
        in_place: bool,
        output: Array,
        checkpoints: Array | None,
        how: Execution,
    ) -> DeltaResult:
        """Fill in the output and any checkpoints."""

    def delta_backward(
        self,
        problem: DeltaProblem,
        checkpoints: Array | None,
        d_output: Array,
        result: DeltaGradients,
        how: Execution,
    ) -> None:
        """Fill in the gradients, whose `initial_state` arrives as the final state's cotangent."""

    def wy_factors(self, problem: DeltaProblem, result: FactorArrays, how: Execution) -> None:
        """Fill in the factors of one chunk."""

    @property
    def dense_delta(self) -> DenseDelta | None:
        """The template's recurrence, if it has a kernel for that."""

    @property
    def layer(self) -> LayerKernels | None:
        """The rest of a delta layer, if it has kernels for that."""

    # Softmax sums.

    def attend(
        self, problem: SoftmaxProblem, method: str, wants_lse: bool, how: Execution
    ) -> Results:
        """The outputs and `lse` of a problem with finite values, in float64."""

    def merge(
        self, outputs: Sequence[Array], lses: Sequence[Array], dtype: np.dtype[Any], workers: int
    ) -> Results:
        """Merge results over disjoint keys. The output is at least as precise as `dtype`."""

    def add_pairwise_gradients(
        self,
        problem: SoftmaxProblem,
        request: GradientRequest,
        rows: Array,
        may_defer: bool,
        gradients: SoftmaxGradients,
        how: Execution,
    ) -> list[CompactCell]:
        """Add the gradients from these queries of a batch of one, all on the host.

        If it `may_defer`, it returns the cells that are cheaper by two forward sums.
        """

    @property
    def plan_gauss_transform(self) -> GaussPlanner | None:
        """The plan of a Gauss transform, if it has kernels for that."""

    # Shortcuts through the dense method. A backend may decline any of them by returning None.

    def try_unchecked(
        self, inputs: SoftmaxInputs, wants_lse: bool, how: Execution
    ) -> UncheckedResults | None:
        """The results from values that haven't been validated."""

    def try_unchecked_gradients(
        self, inputs: SoftmaxInputs, request: GradientRequest, how: Execution
    ) -> tuple[Array, Array, Array, Array] | None:
        """Each batch entry's gradients of q, k, v and the bias, for dot products."""

    def try_gaussian_gradients(
        self, problem: SoftmaxProblem, request: GradientRequest, how: Execution
    ) -> tuple[Array, Array, Array, Array] | None:
        """The gradient moments over keys and over queries, and the gradients of v and the bias."""
