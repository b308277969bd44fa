"""The forward pass."""

from ..._core.problems import Array, DeltaProblem, DeltaResult
from ..arrays import converted, xp
from . import passes, plan
from .operands import Operands


def initial_of(problem: DeltaProblem, final: Array) -> Array:
    state = problem.initial_state
    return final[..., :0] if state is None else converted(state, problem.dtype)


def solve(
    problem: DeltaProblem, method: str, in_place: bool, output: Array, may_wait: bool
) -> DeltaResult:
    """Run a problem whose state isn't empty. It can tell what is finite only if it `may_wait`."""
    if not output.shape[3]:  # a summary's queries are a stand-in, and this one is as quick to read
        problem = problem._replace(q=problem.k)
    operands, (batch, length, _) = Operands.of(problem, output=output), problem.beta.shape
    final = problem.initial_state if in_place else xp.empty(problem.state_shape, problem.dtype)
    assert final is not None
    inner = xp.empty_like(final) if operands.frame else final
    if plan.is_recurrent(method, batch * length, len(final)):
        passes.by_tokens(operands, output, initial_of(problem, final), inner)
    else:
        passes.by_chunks(operands, operands.v, output, initial_of(problem, final), inner)
    if operands.frame:
        operands.frame.turn(operands.frame.ends, inner, final, is_reverse=False)
    is_finite = may_wait and bool(xp.isfinite(output).all() & xp.isfinite(final).all())
    return DeltaResult(output, final, is_finite)
