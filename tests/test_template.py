import numpy as np
import pytest

from sfda_numba import sfda
from sfda_numba.template import (
    affine_lift,
    dense_delta,
    one_hot_matrices,
    run_affine,
    run_automaton,
)
from tests.delta.cases import DTYPES, assert_close, assert_identical, problem

each_backend = pytest.mark.parametrize("backend", ["cpu", "reference"])


def dense_problem(*sizes, alphabet=3, **options):
    """Keyword arguments with unitary matrices, which forget no error."""
    arguments = problem(*sizes, **options)
    rng, k = np.random.default_rng(1), arguments["k"]
    real, imaginary = rng.standard_normal((2, alphabet, k.shape[3], k.shape[3]))
    matrices = np.linalg.qr(real + 1j * imaginary if k.dtype.kind == "c" else real).Q
    symbols = rng.integers(alphabet, size=arguments.pop("log_decay").shape[:3])
    return {**arguments, "matrices": matrices, "symbols": symbols}


def assert_matches_reference(arguments, **options):
    results = dense_delta(**arguments, **options)
    expected = dense_delta(**arguments, **options, backend="reference")
    assert [x.dtype for x in results] == [x.dtype for x in expected]
    assert_close(results, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sizes", [(1, 1, 1), (17, 3, 5), (16, 16, 16), (35, 37, 33), (3, 2, 50)])
@pytest.mark.parametrize("every_state", [False, True])
def test_kernel_matches_reference(dtype, sizes, every_state):
    arguments = dense_problem(*sizes, B=2, H=2, HV=4, dtype=dtype)
    assert_matches_reference(arguments, every_state=every_state)
    assert dense_delta(**arguments)[0].dtype == dtype


@each_backend
def test_follows_the_equation(backend):
    arguments = dense_problem(9, 4, 3, H=1, dtype="complex128")
    q, k, v, beta, symbols = (arguments[x][0, :, 0] for x in ("q", "k", "v", "beta", "symbols"))
    matrices = arguments["matrices"] @ np.triu(np.ones((4, 4)))
    states = [arguments["initial_state"][0, 0]]
    for t in range(9):
        transition = (np.eye(4) - beta[t] * np.outer(k[t], k[t].conj())) @ matrices[symbols[t]]
        states.append(transition @ states[-1] + beta[t] * np.outer(k[t], v[t].conj()))
    output = np.einsum("tij,ti->tj", np.conj(states[1:]), q) / 2
    given = {"initial_state": states[0], "backend": backend}
    assert_close(dense_delta(q, k, v, matrices, symbols, beta, **given), (output, states[-1]))
    results = dense_delta(q, k, v, matrices, symbols, beta, **given, every_state=True)
    assert_close(results, (output, np.array(states[1:])))


def test_structured_matrices_give_sfda():
    arguments, rng = dense_problem(200, dtype="complex64"), np.random.default_rng(2)
    del arguments["matrices"]
    symbols = arguments.pop("symbols")
    log_decay, phase = -0.1 * rng.random((3, 6)), rng.uniform(-4, 4, (3, 6))
    permutation = rng.random((3, 6)).argsort()
    matrices = np.exp(log_decay + 1j * phase)[..., None] * np.eye(6)[permutation]
    gates = {"log_decay": log_decay, "phase": phase, "permutation": permutation}
    assert_close(
        dense_delta(**arguments, matrices=matrices, symbols=symbols),
        sfda(**arguments, **{name: table[symbols] for name, table in gates.items()}),
    )


def test_single_precision_does_not_drift():
    turn, steps = 0.1, 10**6
    matrix = [[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]]
    q = np.broadcast_to(np.float32([1, 0]), (steps, 2))
    output, _ = dense_delta(q, q, q[:, :1], [matrix], [0], 0, scale=1, initial_state=[[1], [0]])
    assert output.dtype == np.float32
    assert abs(output[:, 0] - np.cos(turn * np.arange(1, steps + 1))).max() < 1e-7


def test_packed_normalized_and_scaled():
    arguments = dense_problem(50, N=4, dtype="float64")
    arguments["k"] = 1e200 * arguments["k"]
    options = {"cu_seqlens": [0, 17, 17, 18, 50], "normalize": True, "scale": -3}
    assert_matches_reference(arguments, **options)
    assert_matches_reference(arguments, **options, every_state=True)


def test_complex_matrices_make_the_results_complex():
    arguments = dense_problem()
    arguments["matrices"] = 1j * arguments["matrices"]
    assert dense_delta(**arguments)[0].dtype == np.complex64
    assert_matches_reference(arguments)


def test_any_array_will_do_and_none_is_modified():
    arguments = dense_problem(dtype="float64")
    expected = dense_delta(**arguments)

    def read_only(x):
        return np.broadcast_to(x, x.shape)

    def swapped(x):
        return x.astype(x.dtype.newbyteorder())

    def strided(x):
        return x.repeat(2, axis=-1)[..., ::2]

    for change in (np.ndarray.tolist, np.asfortranarray, read_only, swapped, strided):
        assert_identical(dense_delta(**{n: change(x) for n, x in arguments.items()}), expected)
    assert_identical(arguments.values(), dense_problem(dtype="float64").values())


def test_symbols_broadcast():
    arguments = dense_problem(B=2)
    shared = arguments.pop("symbols")[:1, :, :1].astype(np.uint8)
    whole = np.tile(shared, (2, 1, 2))
    assert_identical(
        dense_delta(**arguments, symbols=shared), dense_delta(**arguments, symbols=whole)
    )


def test_workers_do_not_change_the_results():
    arguments = dense_problem(300, 20, 40, B=2)
    assert_identical(dense_delta(**arguments, workers=5), dense_delta(**arguments, workers=1))


def test_progress(capsys):
    dense_delta(**dense_problem(4000, 128, 32), progress=True)
    assert "100%" in capsys.readouterr().err


@each_backend
@pytest.mark.parametrize("axis", ["B", "T", "H", "d", "dv"])
def test_empty(backend, axis):
    B, T, H, d, dv = (0 if name == axis else 2 for name in ["B", "T", "H", "d", "dv"])
    q, v, start = np.ones((B, T, H, d)), np.ones((B, T, H, dv)), np.ones((B, H, d, dv))
    results = dense_delta(q, q, v, [np.eye(d)], [[[0]]], 1, initial_state=start, backend=backend)
    assert_identical(results, (0 * v, start))


@each_backend
@pytest.mark.parametrize("symbol", [-1, 3, 2**40])
def test_unknown_symbol(backend, symbol):
    arguments = dense_problem()
    arguments["symbols"][0, 7, 1] = symbol
    with pytest.raises(ValueError, match=rf"symbols\[0, 7, 1\] is {symbol}; expected 0 to 2"):
        dense_delta(**arguments, backend=backend)
    output, _ = dense_delta(**arguments, backend=backend, check_values=False)
    is_nan = np.zeros(output.shape, bool)
    is_nan[0, 7:, 1] = True
    np.testing.assert_array_equal(np.isnan(output), is_nan)


def test_nan_stays_in_its_head():
    arguments = dense_problem(B=2)
    arguments["k"][0, 5, 0, 0] = np.nan
    output, _ = dense_delta(**arguments, workers=1)
    is_nan = np.zeros(output.shape, bool)
    is_nan[0, 5:, 0] = True
    np.testing.assert_array_equal(np.isnan(output), is_nan)


@each_backend
def test_overflow(backend):
    arguments = dense_problem(60)
    arguments["matrices"] *= 100
    with pytest.raises(OverflowError, match=r"float32 within \d+ tokens.*norm above 1"):
        dense_delta(**arguments, backend=backend)
    assert not np.isfinite(dense_delta(**arguments, backend=backend, check_values=False)[0]).all()


def test_overflow_of_an_earlier_state():
    matrices, offsets = np.float32([[[1e30]], [[0]]]), np.zeros((2, 1), np.float32)
    with pytest.raises(OverflowError, match="within 2 tokens"):
        run_affine(matrices, offsets, [0, 0, 1], [1])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"matrices": np.eye(6)}, ValueError, r"shape \(6, 6\); expected \(alphabet, 6, 6\)"),
        ({"matrices": np.full((3, 6, 6), np.inf)}, ValueError, r"matrices\[0, 0, 0\] is inf"),
        ({"symbols": np.zeros((1, 20, 2))}, TypeError, "symbols has dtype float64"),
        ({"symbols": np.zeros(20, int)}, ValueError, r"symbols has shape \(20,\)"),
        ({"cu_seqlens": [0, 19]}, ValueError, "cu_seqlens runs from 0 to 19"),
        ({"every_state": "yes"}, TypeError, "every_state is 'yes'"),
        ({"backend": "gpu"}, ValueError, "backend is 'gpu'"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        dense_delta(**dense_problem() | change)


def plain_automaton(table, symbols, state):
    return [state := table[symbol][state] for symbol in symbols]


def test_automaton_is_exact_for_a_million_steps():
    rng = np.random.default_rng(0)
    # Two symbols permute the states, and the rare third merges some.
    table = [*rng.random((2, 11)).argsort().tolist(), rng.integers(11, size=11).tolist()]
    symbols = rng.choice(3, 10**6, p=[0.4999, 0.5, 0.0001])
    assert run_automaton(table, symbols, 4).tolist() == plain_automaton(table, symbols.tolist(), 4)


@each_backend
@pytest.mark.parametrize("states", [1, 2, 40])
def test_batch_of_automata(backend, states):
    rng = np.random.default_rng(states)
    table, symbols = rng.integers(states, size=(5, states)), rng.integers(5, size=(3, 70))
    expected = [plain_automaton(table, row, 0) for row in symbols]
    assert run_automaton(table, symbols, backend=backend).tolist() == expected


@each_backend
@pytest.mark.parametrize("dtype", DTYPES)
def test_affine_systems(backend, dtype):
    arguments = dense_problem(60, 5, B=2, H=1, dtype=dtype)
    matrices, symbols = (0.9 * arguments["matrices"]).astype(dtype), arguments["symbols"][..., 0]
    offsets, start = arguments["v"][0, :3, 0], np.arange(5.0)
    expected = []
    for row in symbols:
        x = start
        expected.append([x := matrices[symbol] @ x + offsets[symbol] for symbol in row])
    states = run_affine(matrices, offsets, symbols, start, backend=backend)
    assert states.dtype == dtype
    assert_close([states], [np.array(expected)])


def test_no_symbols():
    assert run_automaton([[0, 1]], []).shape == (0,)
    assert run_automaton([[0, 1]], np.zeros((0, 4), int)).shape == (0, 4)
    assert run_affine([np.eye(2)], [[1, 1]], []).shape == (0, 2)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (one_hot_matrices, ([[0, 2]],), r"table\[0, 1\] is 2; expected 0 to 1"),
        (one_hot_matrices, ([0, 1],), r"table has shape \(2,\)"),
        (run_automaton, ([[0, 1]], [0, 0, 1]), r"symbols\[2\] is 1; expected 0 to 0"),
        (run_automaton, ([[0, 1]], 0), r"symbols has shape \(\)"),
        (run_automaton, ([[0, 1]], [0], 2), "start is 2; expected 0 to 1"),
        (run_automaton, ([[0, 1]], [0], [0]), r"start has shape \(1,\)"),
        (affine_lift, ([[[1]]], [1]), r"offsets has shape \(1,\)"),
        (affine_lift, ([[[1]]], [[1], [2]]), r"offsets has shape \(2, 1\); expected \(1, 1\)"),
        (affine_lift, ([[[1]]], [[np.nan]]), r"offsets\[0, 0\] is nan"),
        (run_affine, ([[[1]]], [[1]], [0], [1, 2]), r"start has shape \(2,\); expected \(1,\)"),
        (run_affine, ([[[1]]], [[1]], [0], [np.inf]), r"start\[0\] is inf"),
    ],
)
def test_bad_systems(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)


@pytest.mark.parametrize("symbol", [1, 2, -1])
def test_an_unchecked_affine_system(symbol):
    states = run_affine([[[2]]] * 2, [[1], [np.nan]], [[0, symbol, 0], [0] * 3], check_values=False)
    np.testing.assert_array_equal(states[..., 0], [[1, np.nan, np.nan], [1, 3, 7]])
