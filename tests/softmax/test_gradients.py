"""The softmax gradients against PyTorch's autograd, and on large inputs against the reference."""

import tracemalloc

import numpy as np
import pytest

import sfda_numba
from sfda_numba import attention_loss_gradient, attention_vjp
from tests import autograd
from tests.autograd import assert_gradients, cotangents_for
from tests.softmax.cases import (
    DISTRIBUTIONS,
    arrays,
    cloud,
    each_backend,
    each_compiled,
    every_host_way,
    every_way,
    score_rounding,
)

each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])
each_gaussian = pytest.mark.parametrize("name", ["kernel_regression", "kernel_log_density"])

# The promise is 100 eps, or 1e-3 and 1e-6, but these inputs do far better, and must go on doing so.
USUAL, BY_GRIDS, BY_PAIRS = (1e-4, 1e-7), (2e-5, 2e-8), (5e-6, 2e-12)


def check(name, arguments, oracle="autograd", floor=0.0, within=USUAL, **way):
    """Within a tolerance for each precision, of each gradient's largest entry."""
    vjp = getattr(sfda_numba, f"{name}_vjp")
    if name == "attention":
        way["return_lse"] = True
    if name == "kernel_log_density":
        arguments = {key: x for key, x in arguments.items() if key != "values"}
    results, pullback = vjp(**arguments, **way)
    cotangents = cotangents_for(results if name == "attention" else [results])
    if oracle == "autograd":
        expected = autograd.gradients(getattr(autograd, name), arguments, cotangents)
    else:
        precise = {key: x.astype(float) if np.ndim(x) > 1 else x for key, x in arguments.items()}
        expected = vjp(**precise, **{**way, "backend": "cpu", **oracle})[1](*cotangents)
    gradients = pullback(*cotangents)
    is_single = next(iter(arguments.values())).dtype == np.float32
    tolerance = within[0] if is_single else within[1]
    if name == "attention" and oracle != "autograd":
        tolerance += score_rounding(arguments["q"], arguments["k"], arguments.get("scale", 1)).max()
    assert_gradients(gradients, expected, tolerance, floor)
    return gradients


def tensors(*positional, **keywords):
    q, k, v = arrays(*positional, **keywords)
    return {"q": q, "k": k, "v": v / abs(v).max(axis=0)}


def points(*positional, **keywords):
    return dict(
        zip(("queries", "points", "values"), tensors(*positional, **keywords).values(), strict=True)
    )


@every_way
@each_dtype
@pytest.mark.parametrize("d", [1, 3, 6, 40])
@pytest.mark.parametrize("causal", [False, "upper_left", "lower_right"])
@pytest.mark.parametrize(("n", "m"), [(70, 130), (130, 70)])
def test_every_option(way, dtype, d, causal, n, m):
    rng = np.random.default_rng(0)
    options = {"bias": rng.normal(0, 2, m), "mask": np.arange(m) % 7 > 0, "causal": causal}
    check(
        "attention",
        {**tensors("normal", n, m, d, dtype), **options, "scale": -0.7},
        within=BY_PAIRS,
        **way,
    )


@every_way
@pytest.mark.parametrize(
    ("q", "k", "v"), [((2, 3), (2, 1), (2, 1)), ((3,), (2, 1), ()), ((), (), (2, 3))]
)
@pytest.mark.parametrize("bias", [(), (1, 3)])
def test_batches(way, q, k, v, bias):
    rng = np.random.default_rng(0)
    shapes = {"q": (*q, 9, 2), "k": (*k, 11, 2), "v": (*v, 11, 5), "bias": (*bias, 11)}
    check(
        "attention",
        {name: rng.standard_normal(shape) for name, shape in shapes.items()},
        within=BY_PAIRS,
        **way,
    )


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("d", [1, 2, 3])
@each_compiled
def test_attention_through_moments(distribution, d, plan, backend, fit):
    for number, scale in enumerate([1e-3, 1, 30, 1e3, 1e6]):
        for dtype in fit.some(["float32", "float64"], 2, number):
            arguments = {**tensors(distribution, fit(7000), fit(7000), d, dtype), "scale": scale}
            floor = 1.0 if scale > 100 else 0.0
            method = "prefix" if d == 1 and dtype == "float32" else "halfspace"
            exact = {"method": "dense", "eps": 1e-12}
            within = BY_GRIDS if distribution == "normal" else USUAL
            check("attention", arguments, exact, floor, within, method=method, backend=backend)
    assert plan.queries("moments") > 4 * fit(7000)


@pytest.mark.parametrize("causal", ["upper_left", "lower_right"])
@each_compiled
def test_causal_attention_through_moments(causal, plan, backend, fit):
    arguments = tensors("normal", fit(18_000), fit(21_000), 2, "float32")
    arguments |= {"scale": 2, "causal": causal}
    check("attention", arguments, {"method": "dense"}, within=BY_GRIDS, backend=backend)
    assert plan.queries("moments") > fit(36_000)


def test_unit_vectors_through_convolutions(plan):
    arguments = tensors("sphere", 60_000, 60_000, 3, "float32") | {"scale": -50}
    check("attention", arguments, {"method": "halfspace", "eps": 1e-6}, within=BY_GRIDS)
    assert plan.queries("convolution") > 2.5 * 60_000


@pytest.mark.parametrize("low", ["q", "k"])
@each_compiled
def test_low_rank(low, plan, backend, fit):
    arguments = tensors("normal", fit(20_000), fit(20_000), 20, "float32")
    arguments[low] = arguments[low][:, :2] @ cloud("normal", 2, 20, "float32")
    check("attention", arguments, {"method": "dense"}, within=BY_GRIDS, backend=backend)
    assert plan.queries("moments") > fit(30_000)


@every_way
@pytest.mark.parametrize("scale", [0, 1e2, 1e4, 1e6])
def test_large_scales_in_single_precision(way, scale):
    """At the largest, no two keys are close enough to share a query, and `q` has no gradient."""
    arguments = {**tensors("normal", 30, 40, 2, "float32"), "scale": scale}
    gradients = attention_vjp(**arguments, **way)[1](np.ones((30, 3)))
    expected = autograd.gradients(autograd.attention, arguments, [np.ones((30, 3))])
    assert_gradients(gradients, expected, USUAL[0], floor=1e-3)


@every_way
@pytest.mark.parametrize("other", [0, 1])
def test_tied_keys_at_a_score_of_a_billion(way, other):
    q, k, v = map(np.float32, ([[1, 0]], [[1, other], [1, 0], [0, 1]], [[1], [-0.3], [7]]))
    check("attention", {"q": q, "k": k, "v": v, "scale": 1e9}, floor=1, **way)


@every_way
@pytest.mark.parametrize(("dtype", "offset"), [("float32", 1e4), ("float64", 1e8)])
@pytest.mark.parametrize("name", ["k", "v"])
def test_offset_attention(way, dtype, offset, name):
    """An offset on the keys or on the values changes no gradient that comes from the output."""
    arguments = tensors("lattice", 200, 300, 2, dtype)
    arguments["v"] = np.rint(8 * arguments["v"])
    cotangents = cotangents_for([np.empty((200, 3), dtype)])
    expected = autograd.gradients(autograd.attention, arguments, cotangents)
    arguments[name] += offset
    gradients = attention_vjp(**arguments, **way)[1](*cotangents)
    assert_gradients(gradients, expected, USUAL[dtype == "float64"])


@every_way
@pytest.mark.parametrize("size", [1e-30, 1e-8, 1e20])
@pytest.mark.parametrize("name", ["v", "cotangent"])
def test_gradients_scale_with_values_and_cotangents(way, size, name):
    arguments = {**tensors("normal", 50, 60, 2, "float32"), "cotangent": np.ones((50, 3), "f")}
    arguments[name] *= size
    cotangent = arguments.pop("cotangent")
    expected = autograd.gradients(autograd.attention, arguments, [cotangent])
    assert_gradients(attention_vjp(**arguments, **way)[1](cotangent), expected, BY_GRIDS[0])


@every_way
def test_masked_keys_and_bad_queries(way):
    arguments, mask = tensors("normal", 40, 50), np.arange(50) > 2
    rows = np.arange(40) != 5
    clean = {"q": arguments["q"][rows], "k": arguments["k"][mask], "v": arguments["v"][mask]}
    expected = attention_vjp(**clean, **way)[1](1)
    arguments["k"][0], arguments["v"][1], arguments["k"][2] = np.nan, np.inf, 1e300
    arguments["q"][5] = np.nan
    output, pullback = attention_vjp(**arguments, mask=mask, **way)
    q, k, v = pullback(output * 0 + 1).values()
    assert_gradients({"q": q[rows], "k": k[mask], "v": v[mask]}, expected, 1e-6)
    assert np.isnan(q[5]).all()
    assert not k[~mask].any()
    assert not v[~mask].any()


@every_way
def test_no_keys_and_bad_cotangents(way):
    arguments = tensors("normal", 4, 5)
    for changes in {"mask": np.zeros(5, bool)}, {"k": np.empty((0, 2)), "v": np.empty((0, 3))}:
        _, pullback = attention_vjp(**arguments | changes, return_lse=True, **way)
        assert not any(x.any() for x in pullback(1, 1).values())
    cotangent = np.ones((4, 3))
    cotangent[2, 0] = np.inf
    q, k, v = attention_vjp(**arguments, **way)[1](cotangent).values()
    assert np.isnan(q).all(axis=1).tolist() == [False, False, True, False]
    assert np.isnan(k).all()
    assert np.isnan(v).all()


@every_way
def test_a_padding_bias_of_the_least_float(way):
    bias = np.where(np.arange(30) < 4, np.finfo("f").min, 0)
    arguments = tensors("normal", 30, 30, 2, "float32")
    cotangent = np.float32(bias == 0)[:, None].repeat(3, axis=1)
    padded, masked = (
        attention_vjp(**arguments, **keys, causal=True, **way)[1](cotangent)
        for keys in ({"bias": bias}, {"mask": bias == 0})
    )
    assert_gradients(padded, masked, BY_PAIRS[0])


@each_gaussian
@each_backend
@each_dtype
@pytest.mark.parametrize("kernel", ["scalar", "axes", "covariance"])
@pytest.mark.parametrize("weighting", ["none", "weights", "log_weights"])
@pytest.mark.parametrize("leave_one_out", [False, True])
def test_every_gaussian_option(name, backend, dtype, kernel, weighting, leave_one_out):
    rng = np.random.default_rng(0)
    arguments = {**points("normal", 90, 90, 2, dtype), "leave_one_out": leave_one_out}
    arguments |= {
        "scalar": {"bandwidth": np.array(0.4)},
        "axes": {"bandwidth": np.array([0.3, 0.8])},
        "covariance": {"covariance": np.array([[0.3, -0.2], [-0.2, 0.5]])},
    }[kernel]
    arguments |= {
        "none": {},
        "weights": {"weights": rng.uniform(-1, 5, 90).clip(0)},
        "log_weights": {"log_weights": rng.normal(50, 8, 90)},
    }[weighting]
    check(name, arguments, within=(USUAL[0], 1e-11), backend=backend)


@each_gaussian
@pytest.mark.parametrize("leave_one_out", [False, True])
@pytest.mark.parametrize(
    ("distribution", "d", "bandwidth"),
    [
        ("cube", 1, 0.002),
        ("cube", 2, 0.1),
        ("normal", 2, 0.3),
        ("heavy tails", 1, 1),
        ("clusters", 3, 2.0),
    ],
)
@each_compiled
def test_gaussians_through_grids(
    name, leave_one_out, distribution, d, bandwidth, plan, backend, fit
):
    arguments = points(distribution, fit(7000), fit(7000), d, "float32")
    arguments |= {"bandwidth": bandwidth * fit.spacing(d), "weights": np.linspace(1, 2, fit(7000))}
    way = {"leave_one_out": leave_one_out, "backend": backend}
    check(name, arguments, {"backend": "reference"}, within=BY_GRIDS, **way)
    assert plan.queries("moments", "convolution") > fit(14_000)


@pytest.mark.parametrize("name", ["attention", "kernel_regression", "kernel_log_density"])
@pytest.mark.parametrize(("d", "kernel"), [(1, ()), (3, ()), (3, (3,)), (2, (2, 2))])
@each_compiled
def test_each_gradient_alone(name, d, kernel, backend, fit):
    if name == "attention":
        arguments = tensors("normal", fit(5000), fit(5000), d, "float32")
        arguments |= {"bias": np.linspace(0, 1, fit(5000)), "scale": 0.5 if kernel else 4}
    else:
        arguments = points("normal", fit(2500), fit(2500), d, "float32")
        arguments["log_weights"] = np.linspace(0, 1, fit(2500))
        if len(kernel) == 2:
            arguments["covariance"] = np.array([[0.3, -0.2], [-0.2, 0.5]])
        else:
            arguments["bandwidth"] = np.linspace(0.4, 0.7, d) if kernel else np.array(0.3)
        arguments["leave_one_out"] = True
    if name == "kernel_log_density":
        del arguments["values"]
    vjp = getattr(sfda_numba, f"{name}_vjp")
    result, pullback = vjp(**arguments, backend=backend)
    exact = {"method": "dense", "eps": 1e-12} if name == "attention" else {"backend": "reference"}
    precise = {key: x.astype(float) if np.ndim(x) > 1 else x for key, x in arguments.items()}
    cotangents = cotangents_for([result])
    for key, expected in vjp(**precise, **exact)[1](*cotangents).items():
        # The kernel's gradient has a term of either sign for each query, and those may cancel.
        floor = len(result) ** 0.5 if key in ("bandwidth", "covariance") else 0
        assert_gradients(pullback(*cotangents, wrt=key), {key: expected}, BY_GRIDS[0], floor)


def test_isolated_points_leave_the_rest_to_the_convolution(plan):
    x = cloud("normal", 10_000, 2, "float32")
    x[:3] = [[6, 0], [0, -6], [5, 5]]
    _, pullback = sfda_numba.kernel_log_density_vjp(x, x, 0.25, leave_one_out=True)
    exact = sfda_numba.kernel_log_density_vjp(x, x, 0.25, leave_one_out=True, backend="reference")
    expected = exact[1](-1)
    for wrt, sums in (["bandwidth"], 1), (list(expected), 2):
        plan.cells.clear()
        found = pullback(-1, wrt=wrt)
        assert_gradients(found, {key: expected[key] for key in wrt}, BY_GRIDS[0])
        assert 0.9 * sums * len(x) < plan.queries("convolution") <= sums * len(x)


def test_rows_in_blocks_give_the_same_gradients(monkeypatch):
    arguments = {key: np.stack([x, x / 2]) for key, x in tensors("normal", 300, 400).items()}
    monkeypatch.setattr("sfda_numba.softmax._backward.blocks._ENTRIES", 256)
    check("attention", arguments | {"causal": "lower_right"}, within=BY_PAIRS, method="halfspace")


@each_gaussian
@each_backend
@pytest.mark.parametrize(("dtype", "offset"), [("float32", 1e4), ("float64", 1e8)])
def test_offset_coordinates(name, backend, dtype, offset):
    arguments = {**points("normal", 100, 120, 2, dtype), "bandwidth": np.array(0.5)}
    arguments["queries"] += offset
    arguments["points"] += offset
    check(name, arguments, backend=backend)


@each_gaussian
@each_backend
@each_dtype
@pytest.mark.parametrize("gap", [1e3, 1e4, 1e6, 1.7e9])
@pytest.mark.parametrize("kernel", ["bandwidth", "covariance"])
def test_clusters_far_apart(name, backend, dtype, gap, kernel):
    arguments = points("normal", 100, 120, 2, dtype)
    arguments["queries"][::2, 0] += gap
    arguments["points"][::2, 0] += gap
    arguments[kernel] = np.array([0.5, 0.7]) if kernel == "bandwidth" else np.diag([0.25, 0.5])
    check(name, arguments, backend=backend)


@each_compiled
@pytest.mark.parametrize(("gap", "unit"), [(1e8, 1), (1.7e9, 1), (20, 1e22), (20, 1e-28)])
@pytest.mark.parametrize("eps", [1e-3, 3e-3])
def test_a_loose_eps_on_wide_data(backend, gap, unit, eps):
    queries, keys, values = points("normal", 60, 80, 2, "float64").values()
    queries[::2, 0] += gap
    keys[::2, 0] += gap * (unit == 1)
    arguments = queries * unit, keys * unit, values, 0.5 * unit
    got, want = (
        sfda_numba.kernel_regression_vjp(*arguments, eps=eps, backend=way)[1](1)
        for way in (backend, "reference")
    )
    assert_gradients(got, want, 100 * eps)


@pytest.mark.parametrize("offset", [300, 1e4, 1e5])
@pytest.mark.parametrize("name", ["attention", "kernel_regression"])
@each_compiled
def test_offset_values(name, offset, backend):
    q, k, v = (cloud("normal", n, 2, "float32", seed=n) for n in (300, 400, 400))
    if name == "attention":
        check(name, {"q": q, "k": k + 10, "v": v[::-1] + offset}, backend=backend)
    else:
        check(
            name,
            {"queries": q, "points": k, "values": v[::-1] + offset, "bandwidth": np.array(0.4)},
            backend=backend,
        )


@every_way
@pytest.mark.parametrize(
    ("bias", "expected"),
    [
        ([np.finfo("f").min] * 3 + [0], [11 / 6, 5 / 6, 1 / 3, 1]),
        ([0, np.log(3), 1e30, -np.inf], [1.25, 0.75, 2, 0]),
        ([-np.inf, 1e15, -1e308, 1e15], [0, 2.5, 0, 0.5]),
    ],
)
def test_a_huge_causal_bias(way, bias, expected):
    zeros = np.zeros(4, "f")
    _, pullback = attention_vjp(zeros, zeros, zeros + 1, bias=bias, causal=True, **way)
    np.testing.assert_allclose(pullback(1)["v"], expected, atol=1e-5)


@each_gaussian
@each_backend
def test_queries_far_from_all_points(name, backend):
    arguments = {**points("normal", 50, 60, 2, "float32"), "bandwidth": np.array(0.1)}
    arguments["queries"] *= 30
    check(name, arguments, floor=1e-3, backend=backend)  # a regression is flat out there


def test_results_do_not_depend_on_the_workers():
    arguments = tensors("normal", 30_000, 30_000, 2, "float32")
    one, three = (attention_vjp(**arguments, scale=20, workers=w)[1](1) for w in (1, 3))
    for name in one:
        np.testing.assert_array_equal(one[name], three[name])


@every_host_way
def test_no_array_of_all_pairs(way):
    attention_vjp(**tensors(), **way)[1](1)
    _, pullback = attention_vjp(**tensors("normal", 6000, 6000), **way)
    tracemalloc.start()
    pullback(1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 6000 * 6000


@each_backend
def test_the_loss_gradient(backend):
    _, gradient = attention_loss_gradient(
        [1, 2], [-1, 1], [1, 3], 0.4, 1, [0.2, -0.1], backend=backend
    )
    assert gradient == pytest.approx(4.9557469642, abs=1e-10)

    rng = np.random.default_rng(0)
    shapes = (30, 2), (40, 3), (40, 4), (2, 3), (4, 5), (30, 5)
    A1, A2, A3, X, Y, E, direction = (rng.standard_normal(x) for x in (*shapes, (2, 3)))

    def loss(X):
        weights = np.exp(A1 @ X @ A2.T)
        return ((weights / weights.sum(axis=1, keepdims=True) @ A3 @ Y - E) ** 2).sum() / 2

    value, gradient = attention_loss_gradient(A1, A2, A3, X, Y, E, backend=backend)
    assert value == pytest.approx(loss(X), rel=1e-9)
    assert (gradient * direction).sum() == pytest.approx(loss(X + 1e-20j * direction).imag * 1e20)
    with pytest.raises(ValueError, match=r"X has shape \(3, 2\); expected \(2, 3\)"):
        attention_loss_gradient(A1, A2, A3, X.T, Y, E)
