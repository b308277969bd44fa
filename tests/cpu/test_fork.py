"""A child works, whatever another thread was doing when it was forked."""

import os

import pytest

from tests.processes import python

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork")

SETUP = """
    import os, signal, sys, threading, time
    import numpy as np
    from sfda_numba import merge_attention, sfda

    def fork_after(event, check):
        event.wait()
        if (child := os.fork()) == 0:
            signal.alarm(120)
            os._exit(0 if check() else 1)
        print(os.waitpid(child, 0)[1], check())

    is_inside = threading.Event()
"""


def test_during_compilation(tmp_path):
    program = """
    from numba.core import event

    class Listener(event.Listener):
        def on_start(self, _):
            is_inside.set()

        def on_end(self, _):
            pass

    def is_right():
        return merge_attention([[[1.0]], [[3.0]]], [[0.0], [0.0]])[0].item() == 2

    event.register("numba:run_pass", Listener())
    threading.Thread(target=is_right).start()
    fork_after(is_inside, is_right)
    """
    assert python("-c", SETUP + program, NUMBA_CACHE_DIR=str(tmp_path)) == "0 True\n"


def test_during_the_import_of_the_progress_bar():
    program = """
    class SlowFinder:
        def find_spec(self, name, *_):
            if name == "tqdm.std":
                is_inside.set()
                time.sleep(0.2)

    def is_right():
        return sfda([[1]], [[1]], [[2]], None, 1, backend="reference", progress=True)[0] == 2

    sys.meta_path.insert(0, SlowFinder())
    threading.Thread(target=is_right).start()
    fork_after(is_inside, lambda: is_right().item())
    """
    assert python("-c", SETUP + program) == "0 True\n"


def test_during_an_import_that_frees_llvm_objects():
    """The garbage collector may do that in any import, and needs a lock that a fork also takes."""
    program = """
    import faulthandler, llvmlite.binding
    from sfda_numba._core.forks import importing

    def slow_import():
        module = llvmlite.binding.parse_assembly("")
        with importing:
            is_inside.set()
            time.sleep(0.2)
            del module

    faulthandler.dump_traceback_later(20, exit=True)
    threading.Thread(target=slow_import).start()
    fork_after(is_inside, lambda: True)
    """
    assert python("-c", SETUP + program) == "0 True\n"


def test_during_any_import_in_a_gaussian_call():
    """Repeated points need `np.unique`, and those that round need SciPy's tree."""
    program = """
    from sfda_numba import kernel_log_density

    class SlowFinder:
        def find_spec(self, name, *_):
            if name in ("numpy.ma.core", "scipy.spatial._kdtree"):
                is_inside.set()
                time.sleep(0.2)

    def is_right():
        return np.isfinite(kernel_log_density(x, x, **width, backend="reference")).all()

    sys.meta_path.insert(0, SlowFinder())
    for x, width in [
        (np.repeat([[0.0, 1], [1, 3]], 100, 0), {"covariance": np.eye(2) + 1}),
        (np.array([0, 1, 2, 10**17 + 1, 3 * 10**17 + 1]), {"bandwidth": 0.3}),
    ]:
        is_inside.clear()
        thread = threading.Thread(target=lambda: (is_right(), is_inside.set()))
        thread.start()
        fork_after(is_inside, is_right)
        thread.join()
    print("scipy.spatial" in sys.modules)
    """
    assert python("-c", SETUP + program) == "0 True\n0 True\nTrue\n"


def test_while_blas_is_limited():
    program = """
    from threadpoolctl import threadpool_info
    from sfda_numba._core.blas import serial_blas

    @serial_blas()
    def hold():
        is_inside.set()
        threading.Event().wait()

    before = threadpool_info()
    threading.Thread(target=hold, daemon=True).start()
    fork_after(is_inside, lambda: threadpool_info() == before)
    """
    assert python("-c", SETUP + program).startswith("0 ")  # the parent's limit is still in force
