"""Many short sequences of tiny heads, for which the CPU has a kernel with one in each lane."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asv_benchmarks.benchmarks.measure import peak_memory
from sfda_numba import chunk_summary, sfda, sfda_vjp
from sfda_numba._cpu.delta import batched_recurrent
from tests.delta.cases import assert_close, assert_identical, assert_matches_reference, problem

LAYOUTS = [
    np.asarray,
    np.asfortranarray,
    lambda x: x[::-1],
    lambda x: x.astype(">f8"),
    lambda x: x.repeat(2, axis=1)[:, ::2],
    lambda x: x.repeat(2, axis=2)[:, :, ::2],
]


def test_it_takes_such_problems(monkeypatch):
    calls = []
    monkeypatch.setattr(batched_recurrent, "solve", lambda *_: calls.append(1) or True)
    sfda(**problem(B=16))
    sfda(**problem(B=16), method="chunk")
    assert len(calls) == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@settings(max_examples=80)
@given(data=st.data())
def test_matches_the_reference(dtype, data):
    T, B, H, d, dv = data.draw(
        st.tuples(*(st.integers(*x) for x in [(0, 64), (16, 70), (1, 3), (1, 12), (1, 12)]))
    )
    arguments = problem(
        T,
        d,
        dv,
        B=B,
        H=H,
        HV=H * data.draw(st.integers(1, 2)),
        dtype=dtype,
        controls=data.draw(st.sampled_from([(), ("erase",)])),
        decay=data.draw(st.sampled_from([0, 0.1, 30])),
    )
    arguments = {name: data.draw(st.sampled_from(LAYOUTS))(x) for name, x in arguments.items()}
    arguments["beta"] = arguments["beta"] / 2
    log_decay = arguments["log_decay"]
    options = {
        "log_decay": st.sampled_from([None, log_decay[..., 0], log_decay[:1, :1]]),
        "beta": st.just(0.5),
        "initial_state": st.none(),
        "normalize": st.just(True),
        "scale": st.just(-0.3),
    }
    assert_matches_reference(arguments | data.draw(st.fixed_dictionaries({}, optional=options)))


@pytest.mark.parametrize("name", ["q", "k", "v", "log_decay", "beta", "initial_state"])
def test_a_bad_value_stays_in_its_sequence(name):
    arguments = problem(B=37)
    clean = sfda(**arguments, normalize=True)
    arguments[name][33, 1] = np.nan
    results = sfda(**arguments, normalize=True)
    expected = sfda(**arguments, normalize=True, backend="reference")
    for got, want, before in zip(results, expected, clean, strict=True):
        np.testing.assert_array_equal(got, np.where(np.isnan(want), np.nan, before))


def test_bad_values_are_named():
    arguments = problem(B=37)
    with pytest.raises(OverflowError, match="float32"):
        sfda(**arguments | {"beta": 1e6})
    arguments["log_decay"][36, -1, -1, -1] = 1e-3
    with pytest.raises(ValueError, match="log_decay has the positive entry"):
        sfda(**arguments)


@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e37), ("float64", 1e300)])
def test_huge_keys_are_normalised(dtype, size):
    arguments = problem(B=20, dtype=dtype) | {"normalize": True}
    huge, large = (arguments | {x: arguments[x] * s for x in "qk"} for s in (size, 1e8))
    assert_close(sfda(**huge), sfda(**large, backend="reference"))


def test_strided_and_broadcast_arrays_are_not_copied():
    q, k = np.split(np.zeros((500, 64, 2, 200), np.float32), 2, axis=3)
    v, log_decay = np.ones((500, 64, 2, 1), np.float32), np.full((1, 1, 2, 100), -0.1)
    assert peak_memory(lambda: sfda(q, k, v, log_decay, 0.5, workers=1)) < q.nbytes / 20


def test_workers_do_not_change_a_bit():
    arguments = problem(B=1000)
    assert_identical(sfda(**arguments, workers=3), sfda(**arguments, workers=1))


@pytest.mark.parametrize("T", [3, 64, 65])
def test_gradients_and_summaries(T):
    arguments = problem(T, B=20, dtype="float64")

    def results(backend):
        found, pullback = sfda_vjp(**arguments, backend=backend)
        parts = (arguments[name] for name in ("k", "v", "log_decay", "beta"))
        state = chunk_summary(*parts, backend=backend).apply(arguments["initial_state"])
        return *found, *pullback(*found).values(), state

    assert_close(results("cpu"), results("reference"))
