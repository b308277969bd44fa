"""Requests that are too large fail before any work is done, and odd ones don't hang."""

import tracemalloc

import numpy as np
import pytest

import sfda_numba
from sfda_numba import attention, kernel_log_density, memories, template


def zeros(*shape, dtype="f"):
    return np.broadcast_to(np.zeros((), dtype), shape)


HUGE = 2**46
TALL, FEW = zeros(HUGE, 2), np.ones((3, 2), "f")
WIDE = zeros(3, 2**24)
REQUESTS = {
    "GaussTransform": (TALL, FEW, 1),
    "KeyIndex": (TALL,),
    "attention": (TALL, FEW, FEW),
    "attention_vjp": (zeros(2**20, 1, 2**10, 2), zeros(2**20, 3, 2), FEW),
    "merge_attention": ([zeros(2**28, 2**20)] * 2, [zeros(2**28)] * 2),
    "kernel_regression": (zeros(2**24, 2), FEW, WIDE, 1),
    "kernel_regression_vjp": (TALL, FEW, FEW, 1),
    "kernel_log_density": (TALL, FEW, 1),
    "kernel_log_density_vjp": (TALL, FEW, 1),
    "sfda": (*[zeros(2**28, 1, 1, 1)] * 2, zeros(2**28, 1, 1, 2**20), None, 1),
    "sfda_vjp": (WIDE, WIDE, WIDE, None, 1),
    "wy_factors": (zeros(2**24, 1), None, 1),
    "prefix_factors": (zeros(2**16, 2**16), None, 1),
    "prefix_outputs": (*[zeros(2**16, 2**16)] * 2, zeros(2**16, 1), None, 1),
    "chunk_summary": (zeros(2**25, 2**24), zeros(2**25, 1), None, 1),
    "attention_loss_gradient": (TALL, FEW, FEW, np.eye(2), np.eye(2), TALL),
}


def assert_refused(function, *arguments, **keywords):
    tracemalloc.start()
    with pytest.raises(MemoryError, match=r"would have shape \(.*\) and take [\d,]+ GiB"):
        function(*arguments, **keywords)
    held = tracemalloc.take_snapshot().statistics("lineno")
    tracemalloc.stop()
    assert sum(x.size for x in held if x.size < 2**40) < 2**24


@pytest.mark.parametrize("name", sfda_numba.__all__)
def test_a_result_that_cannot_fit(name):
    assert_refused(getattr(sfda_numba, name), *REQUESTS[name])


def test_states_and_memories_that_cannot_fit():
    x, symbols = zeros(2**22, 2**13), zeros(2**22, dtype=int)
    v, matrices = x[:, :16], zeros(1, 2**13, 2**13)
    assert_refused(template.dense_delta, x, x, v, matrices, symbols, 1, every_state=True)
    assert_refused(memories.Registers(2).run, symbols, zeros(2**22, 2**26))


def test_a_few_very_wide_points():
    d = 10**6
    log_pdf = kernel_log_density(zeros(2, d), zeros(3, d), 1)
    np.testing.assert_allclose(log_pdf, -d / 2 * np.log(2 * np.pi))


def test_an_error_with_a_huge_number_of_workers():
    with pytest.raises(ValueError, match="rank one"):
        attention(np.eye(9, 2), np.eye(9, 2), np.ones(9), method="prefix", workers=2**40)


def test_a_low_rank_in_extended_precision():
    x = np.random.default_rng(0).standard_normal((3000, 1)).repeat(2, axis=1)
    np.testing.assert_allclose(attention(*[x.astype("g")] * 3), attention(x, x, x), atol=1e-7)
