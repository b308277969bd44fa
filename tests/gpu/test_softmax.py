"""What is particular to softmax sums on the GPU. Their results are tested in tests/softmax."""

import itertools

import cupy
import numpy as np
import pytest

import sfda_numba
from sfda_numba import attention, attention_vjp, kernel_regression, merge_attention
from sfda_numba._gpu.softmax import costs
from tests.autograd import assert_gradients
from tests.gpu.inspection import kernel_names, reports
from tests.softmax.cases import (
    arrays,
    assert_within,
    gaussian_oracle,
    oracle,
    score_rounding,
    telling_rows,
)

simulated, hardware = pytest.mark.simulated, pytest.mark.hardware


@pytest.fixture
def eager(monkeypatch):
    """Costs under which a thousand points are worth a tree, grids and causal blocks."""
    small = {"grids": 1e-6, "small_cell": 1e-5, "tree": 0, "small_gaussian": 0, "triangle": 128}
    changed = costs.COSTS._replace(term=1e-11, pairs_per_visit=10, grid_bytes=(2**18,) * 4, **small)
    monkeypatch.setattr(costs, "COSTS", changed)
    monkeypatch.setattr(costs, "LEVEL_SECONDS", 0)


def on_device(*given):
    return [cupy.asarray(x) for x in given]


def names(gpu):
    return [launch.name for launch in gpu.launches]


@simulated
@pytest.mark.parametrize(("method", "d"), [("halfspace", 2), ("prefix", 1), ("dense", 2)])
@pytest.mark.parametrize("causal", [False, True])
def test_a_batch_shares_its_launches(gpu, eager, method, d, causal, monkeypatch):
    monkeypatch.setattr(costs, "COSTS", costs.COSTS._replace(tree=1))  # no search for a low rank
    q, k, v = on_device(*arrays("normal", 500, 500, d, np.float32))
    counts = []
    for batch in 1, 6:
        gpu.reset()
        attention(cupy.stack([q] * batch), k, v, scale=3, causal=causal, method=method)
        counts.append((len(gpu.launches), len(gpu.waits)))
    assert counts[0] == counts[1]
    assert ("spread" in names(gpu)) == (method != "dense")


@simulated
def test_the_prefix_method_sorts_shared_keys_in_batches(gpu, monkeypatch):
    monkeypatch.setattr(costs, "BATCH_BYTES", 2**20)
    q, k, v = arrays("normal", 128, 4000, 1, np.float32)
    given = on_device(q.reshape(32, 4, 1), k, v)
    gpu.reset()
    output, lse = attention(*given, scale=1, method="prefix", return_lse=True)
    assert gpu.peak_bytes - gpu.used_bytes < 2 * costs.BATCH_BYTES
    assert_within((output.get().reshape(128, -1), lse.get().ravel()), oracle(q, k, v, 1), v, 1e-5)


@simulated
def test_launches_and_waits_follow_the_depth_and_not_the_cells(gpu, eager, plan):
    q, k, v = arrays("sphere", 8000, 8000, 2, np.float32)
    output, lse = attention(*on_device(q, k, v), scale=1e5, return_lse=True)
    assert max(plan.levels) >= 32
    assert names(gpu).count("bound") == len(plan.levels)
    assert names(gpu).count("spread") <= 3 * len(plan.levels)
    assert names(gpu).count("accumulate") <= 2 * len(plan.levels)
    assert len(gpu.waits) <= len(plan.levels) + 8
    rows = telling_rows(q)
    assert_within((output.get()[rows], lse.get()[rows]), oracle(q[rows], k, v, 1e5), v, 1e-5)


@simulated
@pytest.mark.parametrize("case", ["halfspace", "prefix", "low rank", "gaussian"])
def test_only_summaries_cross_to_the_host(gpu, eager, case):
    """Eight times the points, in both passes, bring no more than twice the bytes."""
    traffic = []
    for n in 1500, 12_000:
        q, k, v = arrays("cube", n, n, 1, np.float32)
        if case == "low rank":
            q, k = q * np.ones(12, np.float32), k * np.ones(12, np.float32)
        q, k, v = on_device(q, k, v)
        gpu.reset()
        if case == "gaussian":
            _, pullback = sfda_numba.kernel_regression_vjp(k, k, v, 0.1, leave_one_out=True)
        else:
            _, pullback = attention_vjp(q, k, v, method="auto" if case == "low rank" else case)
        assert all(type(x) is cupy.ndarray for x in pullback(v).values())
        assert ("from_convolution" if case == "gaussian" else "from_moments") in names(gpu)
        traffic.append(gpu.bytes_to_host + gpu.bytes_to_device)
    assert traffic[1] < 2 * traffic[0]


@simulated
def test_causal_work_is_subquadratic(gpu, eager):
    work = []
    for n in 2000, 8000:
        gpu.reset()
        attention(*on_device(*arrays("cube", n, n, 1, np.float32)), causal=True)
        work.append(sum(launch.instructions for launch in gpu.launches))
    assert work[1] < 7 * work[0]


@simulated
def test_merging_need_not_wait(gpu):
    output, lse = attention(*on_device(*arrays(dtype=np.float32)), return_lse=True)
    gpu.reset()
    merge_attention([output] * 3, [lse] * 3, check_values=False)
    assert not gpu.waits


@simulated
@pytest.mark.parametrize("method", ["dense", "halfspace"])
def test_no_array_of_pairs(gpu, method):
    given = on_device(*arrays(n=3000, m=3000, dtype=np.float32))
    gpu.reset()
    attention(*given, method=method)
    assert gpu.peak_bytes - gpu.used_bytes < 3000 * 3000


@simulated
def test_entries_that_share_keys_share_their_copy(gpu):
    q, k, v = on_device(*arrays(n=40, m=5000, dtype=np.float32))
    gpu.reset()
    attention(q[:, None], k, v)
    assert gpu.peak_bytes - gpu.used_bytes < 40 * (k.nbytes + v.nbytes) / 2


def test_a_level_that_outgrows_its_memory_is_taken_in_parts(eager, plan, monkeypatch):
    q, k, v = arrays("normal", 2000, 2000, 2, np.float32)
    options = {"scale": 30, "method": "halfspace", "return_lse": True, "backend": "cuda"}
    attention(q, k, v, **options)
    whole = plan.levels.copy()
    monkeypatch.setattr(costs, "BATCH_BYTES", 2**17)
    assert_within(attention(q, k, v, **options), oracle(q, k, v, 30), v, 1e-5)
    assert len(plan.levels) > 2 * len(whole)


@pytest.mark.parametrize("causal", [False, "lower_right"])
@pytest.mark.parametrize(("method", "d"), [("halfspace", 2), ("prefix", 1), ("auto", 12)])
def test_unlike_entries_in_one_batch(eager, plan, method, d, causal):
    """Their scales and masks differ, and one has no key. In a wide head, one has a low rank."""
    q, k, v = arrays("normal", 4 * 700, 4 * 800, d, np.float32)
    q, k, v = (x.reshape(4, -1, x.shape[1]) for x in (q, k, v))
    q *= np.float32([1, 0.3, 30, 1])[:, None, None]
    k[1, :, 1:] = 0
    mask = np.arange(800) % 10 < np.array([[10], [7], [2], [0]])
    options = {"mask": mask, "causal": causal, "return_lse": True}
    results, pullback = attention_vjp(q, k, v, method=method, backend="cuda", **options)
    assert plan.levels
    expected, exact = attention_vjp(q.astype(float), k, v, backend="reference", **options)
    for entry in range(4):
        assert_within([x[entry] for x in results], [x[entry] for x in expected], v[entry], 1e-5)
    assert_gradients(pullback(1, 1), exact(1, 1), 1e-3)


@pytest.mark.parametrize(("d", "dv"), [(3, 130), (70, 70)])
def test_more_columns_than_one_job_holds(d, dv):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal(x, np.float32) for x in [(40, d), (50, d), (50, dv)])
    (output, pullback), (want, exact) = (
        attention_vjp(q, k, v, backend=backend) for backend in ("cuda", "reference")
    )
    assert (abs(output - want) <= 1e-5 * abs(v).max(axis=0)).all()
    assert_gradients(pullback(want), exact(want), 1e-3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_tensors_of_half_precision(torch_cuda, dtype):
    tensors = [torch_cuda.tensor(x).to(getattr(torch_cuda, dtype)) for x in arrays()]
    q, k, v = (x.float().numpy() for x in tensors)
    results = attention(*(x.cuda() for x in tensors), scale=1, return_lse=True)
    assert [(x.is_cuda, x.element_size()) for x in results] == [(True, 4), (True, 8)]
    assert_within([x.cpu().numpy() for x in results], oracle(q, k, v, 1), v, 1e-5)


def test_device_arrays_of_any_layout_are_left_as_they_are():
    q, k, v = arrays()
    given = on_device(np.asfortranarray(q), k.repeat(2, axis=0), v)
    before = [x.get() for x in given]
    fitted = kernel_regression(given[0], given[1][::-2], given[2][::-1], cupy.asarray([0.3, 0.5]))
    expected = gaussian_oracle(q, k, v, [0.3, 0.5])[0]
    assert (abs(fitted.get() - expected) <= 1e-8 * abs(v).max(axis=0)).all()
    for x, copy in zip(given, before, strict=True):
        np.testing.assert_array_equal(x.get(), copy)


def test_merging_takes_any_iterable():
    q, k, v = arrays()
    halves = [attention(*on_device(q, k[s], v[s]), return_lse=True) for s in np.s_[::2, 1::2]]
    outputs, lses = zip(*halves, strict=True)
    expected = oracle(q, k, v, 2**-0.5)
    for collect in tuple, cupy.stack, iter, lambda x: dict(enumerate(x)).values():
        results = merge_attention(collect(outputs), lses=collect(lses))
        assert_within([x.get() for x in results], expected, v, 1e-8)
    on_host = ((x.get() for x in parts) for parts in (outputs, lses))
    assert_within(merge_attention(*on_host), expected, v, 1e-8)


def test_a_progress_bar_changes_nothing(eager):
    q, k, v = arrays()
    for call in attention, lambda *given, **how: kernel_regression(*given, 0.3, **how):
        quiet, shown = (call(q, k, v, backend="cuda", progress=x) for x in (False, True))
        np.testing.assert_allclose(shown, quiet, atol=1e-10)


@simulated
def test_every_kernel_stays_in_registers(gpu, eager):
    q, k, v = arrays("normal", 300, 300, 2, np.float32)
    for eps, size in itertools.product([1e-5, 1e-6], [0.2, 30]):
        attention_vjp(q, k, v, scale=size, eps=eps, method="dense", backend="cuda")[1](1)
        far = {"eps": 10 * eps, "leave_one_out": True, "backend": "cuda"}
        sfda_numba.kernel_regression_vjp(k, k, v, 1 / size, **far)[1](1)
    attention(q, k, v, scale=0.2, method="halfspace", backend="cuda")
    attention_vjp(q[:30], k[:30], v[:30], scale=0.2, method="halfspace", backend="cuda")[1](1)
    launches = {launch.ptx: launch for launch in gpu.launches}.values()

    assert {launch.name for launch in launches} == kernel_names("softmax") | {"copy"}
    for launch in launches:
        for capability, report in reports(launch).items():
            assert report.stack_bytes == report.spill_bytes == 0, (launch.name, capability)


@simulated
def test_single_pairs_use_float64_only_for_the_sums_over_tiles(gpu):
    attention(*arrays(dtype=np.float32), scale=0.2, method="halfspace", backend="cuda")
    for report in reports(gpu.launches[names(gpu).index("accumulate")]).values():
        assert report.float64 == report.count("F2F") + report.count("DADD") == 2 * 4
        assert report.count("MUFU.EX2") == 32
        assert report.count("FFMA") >= 8 * 32


@hardware
@pytest.mark.parametrize("distribution", ["normal", "sphere", "cube"])
@pytest.mark.parametrize("d", [1, 2, 3])
@pytest.mark.parametrize("causal", [False, True])
def test_a_million_points_under_the_true_costs(distribution, d, causal, plan):
    q, k, v = arrays(distribution, 10**6, 10**6, d, np.float32)
    rows = telling_rows(q, 8)
    bias = np.where(np.arange(len(k)) <= rows[:, None], 0, -np.inf) if causal else 0
    for scale in 1, 100, 10_000:
        results = attention(q, k, v, scale=scale, causal=causal, return_lse=True, backend="cuda")
        expected, rounding = oracle(q[rows], k, v, scale, bias), score_rounding(q[rows], k, scale)
        assert_within([x[rows] for x in results], expected, v, 1e-5, rounding)
    assert plan.levels
