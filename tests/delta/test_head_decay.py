"""One decay for each head, whose factors the chunk method builds from plain products."""

import numpy as np
import pytest

from sfda_numba import sfda, sfda_vjp
from tests.delta.cases import (
    DTYPES,
    assert_close,
    assert_identical,
    assert_matches_reference,
    each_control,
    problem,
    tokens,
)


def by_head(*sizes, **options):
    arguments = problem(*sizes, **options)
    return arguments | {"log_decay": arguments["log_decay"][..., 0].copy()}


@each_control
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("decay", [1e-4, 0.3, 200])
def test_against_the_reference(controls, dtype, decay):
    arguments = by_head(43, 22, 19, H=2, HV=6, dtype=dtype, controls=controls, decay=decay)
    assert_matches_reference(arguments, method="chunk")


@each_control
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_gradients(controls, dtype):
    arguments = by_head(150, 10, 7, H=2, HV=6, dtype=dtype, controls=controls)
    if "erase" in controls:
        arguments["erase"] = arguments["erase"].astype(dtype)
    results, pullback = sfda_vjp(**arguments, normalize=True)
    exact = sfda_vjp(**arguments, normalize=True, backend="reference")[1]
    assert_close(pullback(*results).values(), exact(*results).values())


@pytest.mark.parametrize("log_decay", [0, -1e-7, -1e-4])
def test_a_long_memory_gathers_no_bias(log_decay):
    arguments = by_head(10_000, 16, 16, H=1)
    arguments["log_decay"][:], arguments["beta"][...] = log_decay, 1e-4
    double = {name: x.astype(float) for name, x in arguments.items()}
    assert_close(sfda(**arguments, method="chunk"), sfda(**double, method="recurrent"))


@pytest.mark.parametrize("name", ["q", "k", "v", "log_decay", "beta"])
@pytest.mark.parametrize("value", [np.nan, -np.inf, -1e30])
def test_a_token_changes_no_earlier_output(name, value):
    arguments = by_head(24, 22, 19, HV=4)
    expected = sfda(**arguments)[0]
    arguments[name][:, 13] = value
    assert_identical([sfda(**arguments, check_values=False)[0][:, :13]], [expected[:, :13]])


def test_a_reset_forgets_huge_keys():
    arguments = by_head(16, 22, 19)
    arguments["k"][:, 2] *= 1e30
    arguments["q"][:, 5] *= 1e30
    arguments["beta"][:, 2], arguments["log_decay"][:, 4] = 0, -np.inf
    assert_close([sfda(**arguments)[0][:, 4:]], [sfda(**tokens(arguments, np.s_[4:]))[0]])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("exponent", [-0.49, -0.46, 0.46, 0.49])
def test_keys_whose_squares_are_near_the_ends_of_the_range(dtype, exponent):
    arguments = by_head(48, 64, 8, HV=4, dtype=dtype, decay=3)
    arguments["beta"] = arguments["beta"].clip(1)  # a smaller one would become denormal
    arguments["beta"][:, 7] = 0  # so that a chunk mixes ordinary and extreme rows
    expected, size = sfda(**arguments), 2.0 ** round(exponent * np.finfo(dtype).maxexp)
    for name, factor in ("k", size), ("v", size), ("beta", size**-2):
        arguments[name] *= factor
    assert_close(sfda(**arguments), expected)


@pytest.mark.parametrize("group", [2, 3, 16])
def test_a_group_shares_its_keys_however_the_work_is_cut(group):
    arguments = by_head(200, 64, 48, H=2, HV=2 * group)
    repeated = {name: arguments[name].repeat(group, axis=2) for name in "qk"}
    expected = sfda(**arguments | repeated, normalize=True, workers=1)
    for workers in 1, 2, 5, 64:
        assert_identical(sfda(**arguments, normalize=True, workers=workers), expected)
