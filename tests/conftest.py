import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# PyTorch's threads would spin on the cores that the other test processes need.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# Seeded, and with no deadline because a first call compiles.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

#: Everything here needs a GPU, marked or not, and may import CuPy.
_GPU_TESTS = Path(__file__).parent / "gpu"
#: For each choice of --gpu, the marker of the tests that it can't run.
_UNFIT = {"simulated": "hardware", "real": "simulated"}


def pytest_addoption(parser):
    parser.addoption("--gpu", choices=list(_UNFIT), help="run only the tests that need a GPU")


def pytest_configure(config):
    if config.getoption("--gpu") == "simulated":
        from tests.gpu import simulator

        simulator.install()


def pytest_ignore_collect(collection_path, config):
    ignored = _GPU_TESTS / "simulator" if config.getoption("--gpu") else _GPU_TESTS
    return collection_path.is_relative_to(ignored) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    choice, kept, dropped = config.getoption("--gpu"), [], []
    for item in items:
        markers = {marker.name for marker in item.iter_markers()}
        if markers & set(_UNFIT.values()) or item.path.is_relative_to(_GPU_TESTS):
            item.add_marker("gpu")
        needs_gpu = item.get_closest_marker("gpu") is not None
        is_kept = needs_gpu and _UNFIT[choice] not in markers if choice else not needs_gpu
        (kept if is_kept else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


@pytest.fixture(autouse=True)
def _no_replays_of_other_tests():
    from sfda_numba._cpu.runtime import replay

    replay.forget_plans()


@pytest.fixture
def plan():
    """The plans that the test's softmax calls take."""
    from sfda_numba.softmax._planning.report import recording  # after the simulator is installed

    with recording() as plan:
        yield plan


@pytest.fixture
def gpu():
    """The simulator's settings and counters, the latter at zero. For tests marked `simulated`."""
    from tests.gpu.simulator import gpu

    gpu.reset()
    return gpu


@pytest.fixture
def torch_cuda(request):
    """PyTorch, with tensors that can be put on the GPU."""
    torch = pytest.importorskip("torch")
    if request.config.getoption("--gpu") == "simulated":
        from tests.gpu.simulator.tensors import simulated_cuda

        with simulated_cuda():
            yield torch
    elif torch.cuda.is_available():
        yield torch
    else:
        pytest.skip("this build of PyTorch has no CUDA")
