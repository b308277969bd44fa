"""A call keeps to the threads that it is allowed, in NumPy's linear algebra too."""

import os
import threading
import time

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import sfda_numba
from sfda_numba._core import workers as _workers
from sfda_numba._core.blas import serial_blas
from sfda_numba._core.workers import worker_count
from tests.processes import python


@pytest.fixture
def sixteen_cores(monkeypatch):
    """Of which joblib finds that the affinity and the quota allow eight."""
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(_workers, "cpu_count", lambda: 8)
    monkeypatch.setattr(_workers, "_limits", _workers._limits.__wrapped__)
    for name in "OMP_NUM_THREADS", "NUMBA_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)


@pytest.mark.usefixtures("sixteen_cores")
@pytest.mark.parametrize(
    ("variables", "allowed"),
    [
        ({}, 8),
        ({"OMP_NUM_THREADS": "1"}, 1),
        ({"OMP_NUM_THREADS": "12"}, 8),
        ({"OMP_NUM_THREADS": " 4,2"}, 4),
        ({"OMP_NUM_THREADS": "5", "NUMBA_NUM_THREADS": "3"}, 3),
        *[({"OMP_NUM_THREADS": unreadable}, 8) for unreadable in ("", "0", "-1", "all")],
    ],
)
def test_the_default_is_the_least_limit(monkeypatch, variables, allowed):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    counts = [worker_count(workers) for workers in (-1, -2, -16, 12)]
    assert counts == [allowed, max(allowed - 1, 1), 1, 12]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity")
def test_a_new_affinity_counts_at_once_in_a_child_and_soon_in_the_parent():
    program = """
        import os, time
        from sfda_numba._core.workers import worker_count
        worker_count(-1)
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        if os.fork() == 0:
            os._exit(worker_count(-1))
        time.sleep(1)
        print(os.waitstatus_to_exitcode(os.wait()[1]), worker_count(-1))
    """
    assert python("-c", program) == "1 1\n"


def test_where_joblib_has_no_processes():
    program = "from sfda_numba._core.workers import worker_count; print(worker_count(-1))"
    assert python("-c", program, JOBLIB_MULTIPROCESSING="0") == f"{worker_count(-1)}\n"


def test_in_a_joblib_worker():
    program = """
        import joblib
        from sfda_numba._core.workers import worker_count
        with joblib.parallel_config("loky", inner_max_num_threads=1):
            print(joblib.Parallel(2)([joblib.delayed(worker_count)(-1)]))
    """
    assert python("-c", program) == "[1]\n"


def blas_threads():
    return {x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"}


def test_overlapping_limits_leave_blas_as_it_was():
    has_entered, may_leave = threading.Event(), threading.Event()

    @serial_blas()
    def outlast():
        has_entered.set()
        may_leave.wait()

    before, thread = blas_threads(), threading.Thread(target=outlast)
    with serial_blas():
        thread.start()
        has_entered.wait()
    may_leave.set()
    thread.join()
    assert blas_threads() == before


def low_rank(rng):
    q, k = rng.standard_normal((2, 20_000, 1)) * rng.standard_normal(64) / 8
    sfda_numba.attention(q, k, k[:, :1], method="halfspace", workers=1)


def whitening(rng):
    x = rng.standard_normal((20_000, 32))
    sfda_numba.kernel_log_density_vjp(x[:2], x, covariance=np.eye(32) + 1, workers=1)[1](1)


def loss(rng):
    a, x = rng.standard_normal((20_000, 64)), rng.standard_normal((64, 8)) / 8
    sfda_numba.attention_loss_gradient(a, a[:4, :8], a[:4], x, x, a[:, :8], workers=1)


def reference(rng):
    q = rng.standard_normal((1, 50, 2, 64)) + 1j
    sfda_numba.sfda_vjp(q, q, q, None, 0.5, normalize=True, backend="reference")[1](1)


def seconds_in_other_threads():
    return time.process_time() - time.thread_time()


@pytest.mark.parametrize("call", [low_rank, whitening, loss, reference])
def test_blas_uses_no_other_thread(call):
    """Its threads spin for about a tenth of a second after any use, so one use shows."""
    call(np.random.default_rng(0))  # Numba loads SciPy's BLAS, which starts its threads
    with threadpool_limits(2, "blas"):
        for _ in range(100):  # until they sleep
            start = seconds_in_other_threads()
            time.sleep(0.1)
            if seconds_in_other_threads() - start < 1e-3:
                break
        call(np.random.default_rng(0))
        time.sleep(0.1)
        assert seconds_in_other_threads() - start < 0.005
        assert blas_threads() == {2}
