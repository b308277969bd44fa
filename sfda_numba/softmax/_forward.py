"""The forward pass of a softmax sum, for either score on any backend."""

from typing import Any

import numpy as np

from .._core.arrays import namespace, recast
from .._core.backend import Execution
from ._inputs import SoftmaxInputs
from ._problem import Results, SoftmaxProblem
from ._validation import Sanitized, Validate


def forward(
    inputs: SoftmaxInputs,
    validate: Validate,
    wants_lse: bool,
    how: Execution,
    may_try_unchecked: bool = True,
) -> tuple[Any, Any]:
    """The output and `lse` in the caller's shapes, or None for either that isn't wanted.

    The dense kernel is tried first, because it checks the values as it reads them.
    """
    if may_try_unchecked and (found := how.backend.try_unchecked(inputs, wants_lse, how)):
        output, lse, may_be_invalid = found
        if how.check_values and may_be_invalid:
            validate(inputs, True)
    else:
        with np.errstate(under="ignore", over="ignore"):
            output, lse = _solve_sanitized(validate(inputs, how.check_values), wants_lse, how)
    rows, value_shape = inputs.rows, inputs.value_shape
    shaped = None if value_shape is None else output.reshape(rows + value_shape)
    return shaped, lse.reshape(rows) if wants_lse else None


def solve(problem: SoftmaxProblem, method: str, wants_lse: bool, how: Execution) -> Results:
    """The results of a problem with finite values, in float64. It may be empty."""
    batch, n, m, _, _ = problem.shape
    if not (batch and n and m):
        xp = namespace(problem.q)
        return xp.zeros((batch, n, problem.columns)), xp.full((batch, n), -np.inf)
    return how.backend.attend(problem, method, wants_lse, how)


def _solve_sanitized(sanitized: Sanitized, wants_lse: bool, how: Execution) -> Results:
    inputs, largest = sanitized.inputs, sanitized.sizes.v
    output, lse = solve(inputs.problem(), inputs.method, wants_lse, how)
    if largest > 1e38:  # a mean's error mustn't make it overflow when it is rounded
        output = output.clip(-largest, largest)
    output = recast(output, inputs.dtype)
    for is_invalid in sanitized.invalid_rows(), sanitized.invalid_entries():
        if is_invalid is not None:
            for result in (output, lse) if wants_lse else (output,):
                result[is_invalid] = np.nan
    return output, lse
