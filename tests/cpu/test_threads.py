"""Calls are safe from many threads and after a fork, can be stopped, and leave no trace."""

import os
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sfda_numba import sfda
from sfda_numba._cpu.runtime import threads
from sfda_numba._cpu.runtime.jit import kernel
from sfda_numba._cpu.runtime.machine import pause
from sfda_numba._cpu.runtime.worker_pool import acquire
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


@posix
def test_ctrl_c_at_any_moment_of_forking_and_joining():
    program = """
    import random, signal, faulthandler
    from sfda_numba._cpu.runtime.fork_join import ForkJoinPool
    faulthandler.dump_traceback_later(120, exit=True)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    random.seed(0)
    ForkJoinPool(2).map(abs, range(4))  # compiles
    for _ in range(1000):
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 5e-4))
            for _ in range(1000):
                ForkJoinPool(2).map(abs, range(4))
        except KeyboardInterrupt:
            pass
    print(ForkJoinPool(2).map(abs, [-1, -2]))
    """
    assert python("-c", program) == "[1, 2]\n"


@posix
@pytest.mark.parametrize(
    "call",
    ["sfda(k, k, k[..., :2], None, 1, workers=8)", "descend(ForkJoinPool(8), 20)"],
    ids=["run", "pool"],
)
def test_bursts_of_ctrl_c_leave_no_threads(call):
    program = f"""
    import faulthandler, gc
    from sfda_numba._cpu.runtime.worker_pool import idle
    from sfda_numba._cpu.runtime.fork_join import ForkJoinPool
    faulthandler.dump_traceback_later(120, exit=True)
    k = np.broadcast_to(np.float32(0.001), (8, 10**5, 1, 512))

    def descend(pool, depth):
        pool.map(lambda _: descend(pool, depth - 1), range(2)) if depth else time.sleep(0.002)

    def interrupt(*_):
        if burst:
            burst.pop()
            raise KeyboardInterrupt

    # Python discards an exception in a finaliser, and collecting the ended threads runs many.
    gc.disable()
    signal.signal(signal.SIGALRM, interrupt)
    rng = np.random.default_rng(0)
    for _ in range(100):
        burst = [1, 2, 3]
        try:
            try:
                try:
                    signal.setitimer(signal.ITIMER_REAL, *10 ** rng.uniform(-4.5, -2, 2))
                    {call}
                finally:
                    time.sleep(60 * bool(burst))
            finally:
                time.sleep(60 * bool(burst))
        except KeyboardInterrupt:
            burst = []
        signal.setitimer(signal.ITIMER_REAL, 0)
    gc.collect()
    while threading.active_count() > 1 + len(idle):
        time.sleep(0.01)
    print(len(idle) <= 8, is_right())
    """
    assert python("-c", SETUP + program) == "True True\n"


def test_a_worker_that_is_dropped_ends():
    thread = acquire().thread
    thread.join(60)
    assert not thread.is_alive()


@kernel()
def count_visits(visits, visitors, delay, work, context):
    if threads.hand_over(context.mailbox):
        return
    job = threads.claim(context)
    while job < visits.shape[0]:
        for _ in range(delay):
            pause()
        visits[job] += 1
        visitors[job] = context.thread
        if job == 1000:
            threads.flag_error(context)
        job = threads.claim(context)


def visit(jobs, workers, seconds, delay):
    visits, visitors = np.zeros((2, jobs), int)
    load = threads.Load(jobs, seconds, 0)
    succeeded = threads.run(count_visits, (visits, visitors, delay), (int,), load, workers, False)
    assert (visits == 1).all()
    assert succeeded == (jobs <= 1000)
    return set(visitors)


@pytest.mark.parametrize("seconds", [1e-3, 1])
def test_each_job_is_done_once_whenever_the_workers_come(seconds):
    """They may be asleep, polling or about to stop, and may outlast the caller's polling."""
    rng = np.random.default_rng(0)
    for jobs, delay in [(2, 0), (5, 30), (3, 10_000), (1001, 0)] * 300:
        visit(jobs, rng.integers(2, 6), seconds, delay)
        deadline = time.perf_counter() + rng.choice([0, 3e-4]) * rng.random()
        while time.perf_counter() < deadline:
            pass


def test_workers_take_part():
    assert any(visit(40, 2, 1e-2, 50_000) == {0, 1} for _ in range(20))


def test_idle_workers_sleep():
    program = """
    time.sleep(0.2)
    start = time.process_time()
    time.sleep(0.5)
    print(time.process_time() - start < 0.1)
    """
    assert python("-c", SETUP + program, OPENBLAS_NUM_THREADS="1") == "True\n"


def test_a_workers_failed_bounds_check_reaches_the_caller():
    program = """
    import numpy as np
    from sfda_numba._cpu.runtime import threads
    from tests.cpu.test_threads import count_visits
    for seconds in 0.01, 1:
        arguments, load = (np.zeros(9, int), np.zeros(0, int), 10**6), threads.Load(9, seconds, 0)
        try:
            threads.run(count_visits, arguments, (int,), load, 2, False)
        except IndexError as error:
            print(error)
    """
    assert python("-c", program, NUMBA_BOUNDSCHECK="1") == "out of bounds\n" * 2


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
    x = np.broadcast_to(np.float32(0.01), (1, 80_000, 4, 128))
    sfda(x, x, x, None, 1, progress=progress)
    assert ("100%" in capsys.readouterr().err) == progress
