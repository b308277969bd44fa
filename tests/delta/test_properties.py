"""The kernels agree with the reference on whatever Hypothesis draws."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sfda_numba import sfda
from tests.delta.cases import (
    CONTROLS,
    DTYPES,
    assert_close,
    assert_identical,
    assert_matches_reference,
    each_device,
    problem,
    tokens,
)


@st.composite
def problems(draw, dtype, packed=True):
    allowed = [c for c in CONTROLS if "phase" not in c or dtype.startswith("complex")]
    controls = draw(st.sampled_from(allowed)) + draw(st.sampled_from([(), ("erase",)]))
    T, H, d = draw(st.integers(0, 70)), draw(st.integers(1, 3)), draw(st.integers(1, 40))
    cuts = draw(st.none() | st.lists(st.integers(0, T), max_size=3)) if packed else None
    arguments = problem(
        T,
        d + d % 2 if "rotation" in controls else d,
        draw(st.integers(1, 70)),
        B=draw(st.integers(1, 2)) if cuts is None else 1,
        N=None if cuts is None else len(cuts) + 1,
        H=H,
        HV=H * draw(st.integers(1, 2)),
        dtype=dtype,
        controls=controls,
        decay=draw(st.sampled_from([0, 1e-3, 0.1, 3])),
        seed=draw(st.integers(0, 2**16)),
    )
    if cuts is not None:
        arguments["cu_seqlens"] = [0, *sorted(cuts), T]
    return arguments


@each_device
@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=120)
@given(data=st.data())
def test_matches_the_reference(backend, dtype, data):
    arguments = data.draw(problems(dtype))
    log_decay = arguments["log_decay"]
    arguments |= data.draw(
        st.fixed_dictionaries(
            {},
            optional={
                "log_decay": st.sampled_from([None, log_decay[..., 0], log_decay[:, :1, :1]]),
                "beta": st.sampled_from([0, 0.5, 1]),
                "initial_state": st.none(),
                "normalize": st.just(True),
                "scale": st.sampled_from([1, -0.3]),
            },
        )
    )
    method = data.draw(st.sampled_from(["chunk", "recurrent"]))
    assert_matches_reference(arguments, method=method, backend=backend)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@settings(max_examples=25)
@given(data=st.data())
def test_the_papers_chunk_algorithm_is_the_token_loop(dtype, data):
    assert_matches_reference(data.draw(problems(dtype)), method="chunk", backend="reference")


@each_device
@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=30)
@given(data=st.data())
def test_a_split_sequence_equals_one_call(backend, dtype, data):
    arguments = data.draw(problems(dtype, packed=False))
    cut = data.draw(st.integers(0, arguments["q"].shape[1]))
    state = arguments["initial_state"].copy()
    outputs = [
        sfda(**tokens(arguments, part, initial_state=state), overwrite_state=True, backend=backend)[
            0
        ]
        for part in (slice(cut), slice(cut, None))
    ]
    assert_close([np.concatenate(outputs, axis=1), state], sfda(**arguments, backend="reference"))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 400, 1, 100), (1, 300, 7, 24), (3, 2, 9, 130)])
@pytest.mark.parametrize("method", ["chunk", "recurrent"])
def test_workers_do_not_change_a_bit(dtype, shape, method):
    B, T, H, d = shape
    arguments = problem(T, d, d + 3, B=B, H=H, dtype=dtype, controls=("rotation",))
    alone = sfda(**arguments, method=method, workers=1)
    for workers in (2, 3, 16):
        assert_identical(sfda(**arguments, method=method, workers=workers), alone)
