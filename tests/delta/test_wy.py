"""WY factors and summaries against `sfda`, dense products and the NumPy recursion."""

import functools
import itertools
import operator
import tracemalloc

import numpy as np
import pytest

from sfda_numba import chunk_summary, prefix_factors, prefix_outputs, sfda, wy_factors
from sfda_numba.delta import DenseOperator, WYFactors
from tests.delta.cases import (
    CONTROLS,
    DTYPES,
    assert_close,
    assert_identical,
    each_backend,
    each_control,
    each_device,
    problem,
    tokens,
)


def without(arguments, *names):
    return {name: x for name, x in arguments.items() if name not in names}


def factors_of(arguments, function=wy_factors, **keywords):
    return function(**without(arguments, "q", "v", "initial_state"), **keywords)


def summary_of(arguments, **keywords):
    return chunk_summary(**without(arguments, "q", "initial_state"), **keywords)


def transition_of(arguments):
    """From the token loop, with no values and the identity for a state."""
    (batch, length, heads, _), d = arguments["v"].shape, arguments["k"].shape[3]
    changes = {"v": np.zeros((batch, length, heads, d))}
    changes["initial_state"] = np.broadcast_to(np.eye(d), (batch, heads, d, d))
    return sfda(**arguments | changes, backend="reference")[1]


@each_backend
@each_control
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("T", [0, 1, 9, 35])
def test_factors_and_summaries(backend, controls, dtype, T):
    arguments = problem(T, 22, 5, B=2, HV=4, dtype=dtype, controls=controls) | {"normalize": True}
    state, expected = arguments["initial_state"], sfda(**arguments, backend="reference")
    factors, summary = (
        factors_of(arguments, backend=backend),
        summary_of(arguments, backend=backend),
    )
    assert factors.Y.shape == factors.W.shape == (2, 4, 22, T)
    assert {x.dtype for x in (factors.Y, factors.M, factors.W)} == {expected[0].dtype}
    assert isinstance(summary.transition, WYFactors if T <= 22 else DenseOperator)

    dense = transition_of(arguments)
    explicit = factors.gamma.dense() - factors.Y @ factors.M @ factors.W.mT.conj()
    assert_close([explicit, factors.dense(), summary.transition.dense()], [dense] * 3)
    products = [factors.apply(state), factors.apply_adjoint(state), summary.apply(state)]
    assert_close(products, [dense @ state, dense.mT.conj() @ state, expected[1]])
    assert_close([prefix_outputs(**arguments, backend=backend)], expected[:1])


@each_device
@each_control
@pytest.mark.parametrize("d", [2, 6, 66])
def test_the_kernel_gives_the_references_factors(backend, controls, d):
    arguments = problem(41, d, dtype="complex128", controls=controls)
    ours, theirs = (
        factors_of(arguments, prefix_factors, backend=x) for x in (backend, "reference")
    )
    for x, y in zip(
        [*ours, factors_of(arguments, backend=backend)], [*theirs, theirs[-1]], strict=True
    ):
        assert_close([x.gamma.dense(), x.Y, x.M, x.W], [y.gamma.dense(), y.Y, y.M, y.W])
    assert_close([ours[16].dense()], [transition_of(tokens(arguments, slice(17)))])


@each_backend
def test_the_papers_factors_for_two_tokens(backend):
    k, decay, beta = np.array([[1, 2j], [3, 1j]]), np.array([[0.5, 0.25], [0.1, 1]]), [0.2, 0.1]
    factors = wy_factors(k, np.log(decay), beta, backend=backend)
    u, r = k * np.c_[beta], k * decay
    expected = (
        np.c_[decay[1] * u[0], u[1]],
        [[1, 0], [-r[1].conj() @ u[0], 1]],
        np.c_[r[0], decay[0] * r[1]],
    )
    assert_close([factors.Y, factors.M, factors.W], map(np.array, expected))


@pytest.mark.parametrize(("first", "second"), list(itertools.product(CONTROLS, repeat=2)), ids=str)
@pytest.mark.parametrize("T", [3, 5])
def test_composition(first, second, T):
    earlier, later = (
        problem(length, 8, dtype="float64", controls=controls, seed=length)
        for length, controls in [(4, first), (T, second)]
    )
    a, b = summary_of(earlier), summary_of(later)
    both = b @ a
    assert isinstance(both.transition, WYFactors if 4 + T <= 8 else DenseOperator)
    state = sfda(**later | {"initial_state": sfda(**earlier)[1]})[1]
    assert_close([both.apply(earlier["initial_state"])], [state])
    operators = a.transition, a.transition.gamma, b.transition, b.transition.gamma, both.transition
    for x, y in itertools.product(operators, repeat=2):
        assert_close([(x @ y).dense()], [x.dense() @ y.dense()])


@each_control
def test_composed_factors_are_those_of_the_whole(controls):
    arguments = problem(12, 12, dtype="complex128", controls=controls)
    parts = [factors_of(tokens(arguments, slice(t, t + 4))) for t in (8, 4, 0)]
    x, y = functools.reduce(operator.matmul, parts), factors_of(arguments)
    assert_close([x.gamma.factors, x.Y, x.M, x.W], [y.gamma.factors, y.Y, y.M, y.W])


@each_backend
@pytest.mark.parametrize("decay", [-25, -1000, -np.inf])
def test_any_decay(backend, decay):
    arguments = problem(30, controls=("phase",))
    arguments["log_decay"][np.random.default_rng(0).random((1, 30, 2, 6)) < 0.05] = decay
    assert_close([factors_of(arguments, backend=backend).dense()], [transition_of(arguments)])


def test_a_million_tokens_take_no_memory_that_grows():
    short = problem(1000, 8, 3, H=1, controls=("phase",), decay=1e-7)
    short["beta"] *= 1e-5
    long = tokens(short, np.arange(10**6) % 1000)
    summary_of(short)
    tracemalloc.start()
    summary = summary_of(long)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000
    precise = summary_of({**short, "k": short["k"].astype(float)})
    expected = functools.reduce(operator.matmul, [precise] * 1000)
    assert_close(
        [summary.transition.dense(), summary.writes], [expected.transition.dense(), expected.writes]
    )


@pytest.mark.parametrize(("T", "d", "dv"), [(300, 60, 3), (3, 1, 100), (200, 33, 70), (20, 3, 0)])
def test_workers_change_nothing(T, d, dv):
    arguments = problem(T, d, dv, H=1)
    one, many = (summary_of(arguments, workers=workers) for workers in (1, 5))
    assert_identical([one.writes, one.transition.dense()], [many.writes, many.transition.dense()])
    assert_close(
        [many.apply(arguments["initial_state"])], sfda(**arguments, backend="reference")[1:]
    )


@each_backend
@pytest.mark.parametrize("T", [3, 20])
def test_bare_and_broadcast_arguments(backend, T):
    k, v = (problem(T, H=1)[name] for name in "kv")
    bare, full = (
        chunk_summary(x, y, None, 0.5, backend=backend)
        for x, y in [(k[0, :, 0], v[0, :, 0]), (k, v)]
    )
    assert_close(
        [bare.writes, bare.transition.dense()], [full.writes[0, 0], full.transition.dense()[0, 0]]
    )
    assert wy_factors(k, None, np.ones((1, 1, 3)), backend=backend).M.shape == (1, 3, T, T)


@each_backend
@pytest.mark.parametrize("shape", [(0, 4, 2, 3), (1, 4, 0, 3), (1, 4, 2, 0), (1, 0, 2, 3)])
def test_empty_inputs(backend, shape):
    k, (batch, _, heads, d) = np.ones(shape), shape
    assert wy_factors(k, None, 1, backend=backend).dense().shape == (batch, heads, d, d)
    assert chunk_summary(k, k, None, 1, backend=backend).writes.shape == (batch, heads, d, d)
    assert prefix_outputs(k, k, k, None, 1, backend=backend).shape == shape


@each_backend
@pytest.mark.parametrize("function", [factors_of, summary_of])
def test_bad_values(backend, function):
    arguments = problem(60, 64, controls=("permutation",))
    for changes, error, message in [
        ({"log_decay": -arguments["log_decay"]}, ValueError, "Was a decay passed"),
        ({"permutation": arguments["permutation"] // 2}, ValueError, "permutation is"),
        ({"k": 100 * arguments["k"]}, OverflowError, "normalize=True"),
        ({"k": arguments["k"][0]}, ValueError, r"k has shape .* pass k\[None\]"),
    ]:
        with pytest.raises(error, match=message):
            function(arguments | changes, backend=backend)


def test_bad_states_and_compositions():
    summary, other = summary_of(problem(3)), summary_of(problem(3, H=1))
    with pytest.raises(ValueError, match=r"state has shape \(6, 5\); expected \(1, 2, 6, dv\)"):
        summary.transition.apply(np.ones((6, 5)))
    with pytest.raises(ValueError, match="state has shape"):
        summary.apply(np.ones((1, 2, 6, 1)))
    for x, y in (summary, other), (summary.transition, other.transition):
        with pytest.raises(ValueError, match="expected the same"):
            x @ y
    with pytest.raises(TypeError):
        summary.transition @ summary.writes


@each_backend
@pytest.mark.parametrize("name", ["q", "k", "v", "log_decay", "beta"])
def test_a_nan_reaches_no_earlier_prefix(backend, name):
    arguments = problem(12)
    expected = prefix_outputs(**arguments, backend=backend)
    arguments[name][:, 9] = np.nan
    output = prefix_outputs(**arguments, backend=backend)
    assert_identical([output[:, :9]], [expected[:, :9]])
    assert np.isnan(output[:, 9]).all()


@each_backend
def test_results_that_overflow_only_single_precision(backend):
    q, k, v = np.random.default_rng(0).standard_normal((3, 64, 64), np.float32)
    with pytest.raises(OverflowError):
        prefix_outputs(q, k, v, None, 1, backend=backend)
    with pytest.raises(OverflowError):
        wy_factors(np.float32([[1e30, 0]]), None, 1e10, backend=backend)


def test_gates_with_heads_that_do_not_fit():
    with pytest.raises(ValueError, match="beta has shape"):
        wy_factors(np.ones((1, 3, 2, 2)), None, np.ones((1, 3, 3)))
    assert wy_factors(np.ones((1, 2, 0, 2)), None, np.ones((1, 1, 1))).M.shape == (1, 0, 2, 2)
