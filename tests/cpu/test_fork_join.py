"""Nested fork and join."""

import threading
import time

import pytest

from sfda_numba._cpu.runtime.fork_join import ForkJoinPool, pieces


def leaves_of(pool, depth, leaf):
    if depth == 0:
        return [leaf()]
    left, right = pool.map(lambda _: leaves_of(pool, depth - 1, leaf), range(2))
    return left + right


@pytest.mark.parametrize("workers", [1, 3])
def test_no_more_than_the_workers_run_at_once(workers):
    running = set()

    def leaf():
        running.add(threading.get_ident())
        time.sleep(0.002)
        count = len(running)
        running.remove(threading.get_ident())
        return count

    counts = leaves_of(ForkJoinPool(workers), 6, leaf)
    assert len(counts) == 64
    assert min(workers, 2) <= max(counts) <= workers


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_failure_stops_every_thread_and_is_the_one_raised(error):
    calls = iter(range(2**12))

    def leaf():
        if next(calls) == 20:
            raise error
        time.sleep(0.001)

    with pytest.raises(error):
        leaves_of(ForkJoinPool(4), 12, leaf)
    assert next(calls) < 2**11


def test_pieces_are_even_and_cover_the_range():
    assert pieces(10, 4) == [slice(0, 3), slice(3, 6), slice(6, 10)]
    assert pieces(0, 4) == []


def test_nesting_takes_no_more_threads_than_the_workers():
    def leaf():
        time.sleep(0.001)
        return threading.get_ident()

    assert len(set(leaves_of(ForkJoinPool(8), 8, leaf))) <= 8


def test_a_thread_that_waits_takes_other_work():
    """The caller's item ends at once, and the worker's needs two threads."""
    pool = ForkJoinPool(2)
    started, both = threading.Barrier(2, timeout=60), threading.Barrier(2, timeout=60)

    def item(number):
        started.wait()
        return sorted(pool.map(lambda _: both.wait(), range(2 * number)))

    assert pool.map(item, range(2)) == [[], [0, 1]]


@pytest.mark.parametrize("count", [1, 3])
def test_limited_calls_share_the_same_few_threads(count):
    def leaf(_):
        time.sleep(0.001)
        return threading.get_ident()

    pool = ForkJoinPool(8)
    found = pool.map(lambda _: pool.map(leaf, range(count), threads=2), range(40))
    assert len({thread for threads in found for thread in threads}) <= 2
