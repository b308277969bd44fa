"""Calls are safe from many threads and after a fork, can be stopped, and leave no trace."""

import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sfda_numba import sfda
from sfda_numba._cpu import threads
from tests.delta.cases import assert_identical, problem
from tests.processes import python

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")

SETUP = """
    import os, signal, threading, time
    import numpy as np
    from sfda_numba import sfda
    x = np.full((1, 512, 4, 64), 0.1, np.float32)
    expected = sfda(x, x, x, None, 0.5, workers=2)[0]
    def is_right():
        return np.array_equal(sfda(x, x, x, None, 0.5, workers=2)[0], expected)
"""


def test_concurrent_calls():
    problems = [problem(300, 32, 32, H=4, seed=seed) for seed in range(8)]
    expected = [sfda(**arguments, workers=1) for arguments in problems]
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda arguments: sfda(**arguments, workers=3), problems * 10)
        for got, want in zip(results, expected * 10, strict=True):
            assert_identical(got, want)


@posix
def test_after_fork():
    program = """
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(0 if is_right() else 1)
    print(os.waitpid(child, 0)[1], is_right())
    """
    assert python("-c", SETUP + program) == "0 True\n"


def test_from_a_thread_that_outlives_the_main_one():
    program = """
    threading.Thread(target=lambda: (threading.main_thread().join(), print(is_right()))).start()
    """
    assert python("-c", SETUP + program) == "True\n"


@posix
@pytest.mark.parametrize("workers", [1, 2])
def test_ctrl_c_stops_the_work_and_spares_the_state(workers):
    # Left alone, this call would run for many minutes.
    program = f"""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.alarm(60)
    k = np.broadcast_to(np.float32(0.001), (10**8, 8192))
    state = np.ones((8192, 2), np.float32)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        sfda(k, k, k[:, :2], None, 1, initial_state=state, overwrite_state=True, workers={workers})
    except KeyboardInterrupt:
        print((state == 1).all(), is_right())
    """
    assert python("-c", SETUP + program) == "True True\n"


@posix
@pytest.mark.parametrize("workers", [1, 2])
def test_ctrl_c_at_any_moment_of_softmax_attention(workers):
    program = f"""
    from sfda_numba import attention
    q, k, v = np.random.default_rng(0).standard_normal((3, 10**5, 2), np.float32)
    options = dict(scale=100, method="halfspace", workers={workers})
    expected = attention(q, k, v, **options)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for delay in np.linspace(0.001, 0.05, 60):
        try:
            signal.setitimer(signal.ITIMER_REAL, delay, 1)
            while True:
                attention(q, k, v, **options)
        except KeyboardInterrupt:
            signal.setitimer(signal.ITIMER_REAL, 0)
    print((attention(q, k, v, **options) == expected).all())
    """
    assert python("-c", SETUP + program) == "True\n"


def test_an_error_on_a_helper_reaches_the_caller():
    def work(_):
        raise MemoryError("no room")

    with pytest.raises(MemoryError, match="no room"):
        threads.run(work, 2, seconds=10, total=1, progress=False)


def test_idle_threads_hold_no_arrays():
    arguments = problem(300, 32, 32, H=4)
    output = weakref.ref(sfda(**arguments, workers=2)[0])
    assert output() is None


def test_denormals_still_work_afterwards():
    sfda(**problem(), workers=1)
    assert np.float32(1e-38) / np.float32(100) > 0


def test_no_threading_layer_is_started():
    program = """
    import numba
    try:
        numba.threading_layer()
    except ValueError:
        print("none")
    """
    assert python("-c", SETUP + program) == "none\n"


@pytest.mark.parametrize("progress", [False, True])
def test_progress_bar(capsys, progress):
    x = np.broadcast_to(np.float32(0.01), (1, 20000, 4, 128))
    sfda(x, x, x, None, 1, progress=progress)
    assert ("100%" in capsys.readouterr().err) == progress
