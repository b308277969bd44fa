"""The paper's bounds and identities, as properties of the kernels in double precision."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from asv_benchmarks.benchmarks.delta_peers import realify
from sfda_numba import chunk_summary, prefix_factors, sfda, wy_factors
from tests.delta.cases import CONTROLS, problem

TOLERANCE = 1e-13


def chunks(controls=tuple(x for x in CONTROLS if x != ("erase",)), T=None):
    """Chunks with ``0 ≤ beta·|k|² ≤ 2``."""
    return st.builds(
        problem,
        T=st.integers(1, 24) if T is None else st.just(T),
        d=st.integers(1, 8).map(lambda pairs: 2 * pairs),
        dv=st.integers(1, 5),
        dtype=st.just("complex128"),
        controls=st.sampled_from(controls),
        decay=st.sampled_from([0, 1e-3, 0.3, 30]),
        seed=st.integers(0, 2**32),
    )


def of_keys(arguments):
    return {name: x for name, x in arguments.items() if name not in ("q", "v", "initial_state")}


def norms(matrices, order="fro"):
    return np.linalg.matrix_norm(matrices, ord=order)


def assert_equal(got, want):
    assert abs(got - want).max() <= TOLERANCE * max(abs(want).max(), 1)


@given(chunks())
def test_no_transition_expands(arguments):
    bounds = np.exp(arguments["log_decay"].max(axis=3).cumsum(axis=1))
    for t, factors in enumerate(prefix_factors(**of_keys(arguments))):
        assert (norms(factors.dense(), 2) <= bounds[:, t] + TOLERANCE).all()


@given(st.floats(2.001, 10), st.integers(1, 8))
def test_a_transition_expands_beyond_the_stable_range(strength, d):
    dense = wy_factors(np.ones((1, d)), None, strength / d).dense()
    assert_equal(norms(dense, 2), np.array(strength - 1))


@given(chunks(), st.floats(0.05, 1))
def test_the_state_is_bounded_by_its_writes(arguments, rho):
    """By their sum, and under a decay of at most rho, by a geometric series."""
    arguments["log_decay"] += np.log(rho)
    length = arguments["k"].shape[1]
    sizes = arguments["beta"] * np.linalg.norm(arguments["v"], axis=3)
    size, first = norms(sfda(**arguments)[1]) / (1 + TOLERANCE), norms(arguments["initial_state"])
    assert (size <= first + sizes.sum(axis=1)).all()
    assert (size <= rho**length * first + sizes.max(axis=1) * sum(rho ** np.arange(length))).all()


@given(chunks(CONTROLS))
def test_the_correction_keeps_to_its_rank_budget(arguments):
    """The transition here comes from the recurrence, which knows nothing of the factors."""
    _, length, heads, d = arguments["k"].shape
    identity = np.broadcast_to(np.eye(d), (1, heads, d, d))
    dense = sfda(**arguments | {"v": np.zeros((1, length, heads, d)), "initial_state": identity})[1]
    factors = wy_factors(**of_keys(arguments))
    assert_equal(factors.dense(), dense)
    assert (np.linalg.svdvals(dense - factors.gamma.dense())[..., length:] <= TOLERANCE).all()


@given(st.integers(1, 16), st.integers(1, 24))
def test_orthogonal_keys_attain_the_rank_budget(d, length):
    k = np.eye(d)[np.arange(length) % d]
    correction = np.eye(d) - chunk_summary(k, k, None, 1).transition.dense()
    assert_equal(correction, np.diag(np.arange(d) < length))
    assert np.linalg.matrix_rank(correction) == min(length, d)


@given(chunks([()]))
def test_zero_phase_is_kimi_delta_attention(arguments):
    q, k, v, log_decay, beta, state = (x.real[0] for x in arguments.values())
    real = {name: x.real for name, x in arguments.items()}
    output, final = sfda(**real, phase=np.zeros((1, 1, 1, 1)), scale=1)
    for t in range(len(q)):
        state = np.exp(log_decay[t, :, :, None]) * state
        residual = v[t] - np.einsum("hi,hij->hj", k[t], state)
        state = state + np.einsum("h,hi,hj->hij", beta[t], k[t], residual)
        assert_equal(output[0, t], np.einsum("hi,hij->hj", q[t], state))
    assert_equal(final[0], state)


@given(chunks([()], T=1))
def test_a_complex_delta_is_a_real_one_of_rank_two(arguments):
    k = arguments["k"][0, 0, 0]
    correction = np.eye(len(k)) - wy_factors([k], None, 1).dense()
    real = np.block([[correction.real, -correction.imag], [correction.imag, correction.real]])
    a, turned = np.r_[k.real, k.imag], np.r_[-k.imag, k.real]
    assert_equal(real, np.outer(a, a) + np.outer(turned, turned))
    assert np.linalg.matrix_rank(real, tol=TOLERANCE) == 2


@given(chunks([("phase",)]))
def test_a_complex_step_is_two_real_steps(arguments):
    del arguments["initial_state"]
    output, _ = sfda(**arguments, scale=1)
    assert_equal(sfda(*realify(**arguments), scale=1)[0][:, 1::2], output.real)
