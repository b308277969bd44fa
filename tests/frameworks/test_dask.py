"""`sfda_numba.dask` against the NumPy functions, on Dask's schedulers within one process."""

import itertools
import pickle
import tracemalloc

import dask
import dask.array as da
import ml_dtypes
import numpy as np
import pytest
from dask.core import get_dependencies
from dask.utils import key_split

import sfda_numba
from sfda_numba.dask import attention, sfda
from tests.delta.cases import assert_close, assert_identical, each_control, problem
from tests.frameworks.cases import CALLS, as_tuple
from tests.softmax.cases import arrays, assert_within, oracle, score_rounding


def computed(results):
    """The values, once every block is seen to have the shape and dtype that its array promises."""
    results = as_tuple(results)
    blocks = [x.to_delayed(optimize_graph=False).ravel().tolist() for x in results]
    values, blocks = dask.compute(results, blocks, scheduler="sync", optimize_graph=False)
    for x, found in zip(results, blocks, strict=True):
        assert [(b.shape, b.dtype) for b in found] == [
            (shape, x.dtype) for shape in itertools.product(*x.chunks)
        ]
    return values


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def scattered(arguments, seed):
    """Most arrays as Dask's, read-only, with each axis cut at random and some chunks empty."""
    rng = np.random.default_rng(seed)

    def chunks(size):
        cuts = np.sort(rng.integers(size + 1, size=rng.integers(3)))
        return tuple(np.diff([0, *cuts, size]).tolist())

    def scatter(x):
        if not isinstance(x, np.ndarray) or rng.random() < 0.25:
            return x
        return da.from_array(x, tuple(map(chunks, x.shape))).map_blocks(read_only, meta=x)

    return {name: scatter(x) for name, x in arguments.items()}


def along_time(arguments, size):
    names = {"q", "k", "v"} & arguments.keys()
    return arguments | {name: da.from_array(arguments[name], (-1, size, -1, -1)) for name in names}


def assert_sfda_matches(arguments, lazy):
    results, expected = computed(sfda(**lazy)), sfda_numba.sfda(**arguments, backend="reference")
    assert [x.dtype for x in results] == [x.dtype for x in expected]
    assert_close(results, expected)


def assert_attention_matches(arguments, lazy):
    results = computed(attention(**lazy))
    expected = as_tuple(sfda_numba.attention(**arguments, backend="reference"))
    largest = np.nanmax(abs(arguments["v"]), initial=0)
    for got, want, size in zip(results, expected, (largest, 1), strict=False):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-8 * size, strict=True)
    assert len(results) == len(expected)


def steps(x, step):
    return [key for key in x.dask if key_split(key) == step]


@pytest.mark.parametrize(
    "case", [name for name in CALLS if CALLS[name][0] in ("sfda", "attention")]
)
def test_calls_shared_with_the_other_frameworks(case):
    name, arguments = CALLS[case]
    matches = assert_sfda_matches if name == "sfda" else assert_attention_matches
    for seed in range(3):
        matches(arguments, scattered(arguments, seed))


class TestSfda:
    @each_control
    @pytest.mark.parametrize("dtype", ["float32", "float64"])
    def test_any_chunks(self, controls, dtype):
        arguments = problem(40, B=2, HV=4, dtype=dtype, controls=controls)
        assert_sfda_matches(arguments, scattered(arguments, len(str(controls) + dtype)))

    @pytest.mark.parametrize("key_heads", [1, 2, 3, 6])
    @pytest.mark.parametrize("heads", [(6,), (1, 5), (4, 2), (1,) * 6])
    def test_value_heads_cut_within_their_groups(self, key_heads, heads):
        arguments = problem(H=key_heads, HV=6)
        lazy = arguments | {"v": da.from_array(arguments["v"], (1, 12, heads, -1))}
        assert_sfda_matches(arguments, lazy)

    @pytest.mark.parametrize("seed", range(6))
    def test_broadcast_gates(self, seed):
        arguments, rng = problem(B=2, controls=("phase", "erase")), np.random.default_rng(seed)
        arguments["log_decay"] = arguments["log_decay"][..., 0]
        for name in "log_decay", "beta", "phase":
            x = arguments[name]
            arguments[name] = x[tuple(slice(rng.choice([1, None])) for _ in x.shape)]
        assert_sfda_matches(arguments, scattered(arguments, seed))

    def test_lists_scalars_and_a_lazy_scalar(self):
        arguments = {"q": [[1, 0], [1, 0], [1, 1]], "k": np.eye(3, 2), "v": [[5], [7], [9]]}
        arguments |= {"log_decay": None, "beta": 0.5, "scale": 2}
        assert_sfda_matches(arguments, arguments)
        lazy = {"k": da.from_array(arguments["k"], 1), "beta": da.ones(2).sum() / 4}
        assert_sfda_matches(arguments, arguments | lazy)

    @pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ">f4", np.int8])
    def test_converted_dtypes(self, dtype):
        arguments = problem() | {"normalize": True}
        arguments |= {name: (4 * arguments[name]).astype(dtype) for name in "qkv"}
        assert_sfda_matches(arguments, along_time(arguments, 7))

    def test_a_complex_state_beside_real_tensors(self):
        arguments = problem(N=2) | {"cu_seqlens": [0, 14, 20]}
        arguments["initial_state"] = arguments["initial_state"] * 1j
        assert_sfda_matches(arguments, along_time(arguments, 7))

    @pytest.mark.parametrize("size", [1, 5, 7, 20])
    @pytest.mark.parametrize(
        "bounds", [[0, 20], [0, 0, 5, 5, 5, 20, 20], [0, 1, 2, 3, 18, 19, 20], [0, 10, 11, 20]]
    )
    def test_packed_sequences_across_chunks(self, bounds, size):
        arguments = problem(N=len(bounds) - 1) | {"cu_seqlens": np.array(bounds)}
        assert_sfda_matches(arguments, along_time(arguments, size))
        del arguments["initial_state"]
        assert_sfda_matches(arguments, scattered(arguments, size))

    @pytest.mark.parametrize("bounds", [None, [0, 0, 7, 20]])
    def test_one_head_without_its_axes(self, bounds):
        arguments = problem(H=1, N=3, controls=("phase", "permutation"))
        states = arguments.pop("initial_state")[:, 0]
        arguments = {name: x[0, :, 0] for name, x in arguments.items()}
        arguments |= {"initial_state": states if bounds else states[0], "cu_seqlens": bounds}
        for seed in range(3):
            assert_sfda_matches(arguments, scattered(arguments, seed))

    @pytest.mark.parametrize(
        "sizes", [{"T": 0}, {"B": 0}, {"dv": 0}, {"d": 0}, {"T": 0, "N": 0}, {"T": 0, "N": 2}]
    )
    def test_empty_inputs(self, sizes):
        arguments = problem(**sizes)
        if "N" in sizes:
            arguments["cu_seqlens"] = [0] * (sizes["N"] + 1)
        assert_sfda_matches(arguments, scattered(arguments, 1))

    def test_chunks_of_the_results(self):
        q, v = (
            da.ones((4, 10, 2, 6), chunks=(2, 5, 2, 3)),
            da.ones((4, 10, 4, 3), chunks=(4, 4, 2, 1)),
        )
        output, state = sfda(q, q, v, None, np.ones((4, 10, 4)))
        assert output.chunks == ((2, 2), (4, 1, 3, 2), (2, 2), (3,))
        assert state.chunks == ((2, 2), (2, 2), (6,), (3,))

    def test_batch_and_heads_need_no_summaries(self):
        arguments = problem(B=2)
        lazy = arguments | {"v": da.from_array(arguments["v"], (1, -1, 1, -1))}
        results = sfda(**lazy)
        assert (len(steps(results[0], "sfda-run")), steps(results[0], "sfda-summary")) == (4, [])
        assert_identical(computed(results), sfda_numba.sfda(**arguments))

    def test_a_long_chain_in_single_precision_does_not_drift(self):
        # Every chunk is the same, so roundings of its summary would all lean one way.
        ones = np.ones((1, 4000, 1, 1), np.float32)
        arguments = {"q": ones, "k": ones, "v": ones, "log_decay": -1.1e-8 * ones, "beta": 0}
        arguments |= {"phase": np.full(ones.shape, 2 * np.pi / 97), "initial_state": ones[:, :1]}
        assert_sfda_matches(arguments, along_time(arguments, 2))

    @pytest.mark.parametrize("dtype", ["float32", "float64"])
    @pytest.mark.parametrize("beta", [1, 2])
    @pytest.mark.parametrize("size", [1, 4, 32])
    def test_identical_keys_and_no_decay(self, dtype, beta, size):
        arguments = problem(64, 4, dtype=dtype, decay=0) | {"beta": beta}
        arguments["k"][:] = 0.5
        assert_sfda_matches(arguments, along_time(arguments, size))

    def test_resets(self):
        arguments = problem(40)
        arguments["log_decay"][:, [0, 9, 10, 25], :, ::2] = -np.inf
        assert_sfda_matches(arguments, along_time(arguments, 5))

    @pytest.mark.parametrize("name", ["q", "k", "v", "log_decay", "beta"])
    @pytest.mark.parametrize("size", [4, 9])
    def test_nan_reaches_only_later_tokens_of_its_head_and_sequence(self, name, size):
        arguments = problem(40, N=3) | {"cu_seqlens": [0, 6, 30, 40]}
        clean = computed(sfda(**along_time(arguments, size)))
        arguments[name][0, 10, 1] = np.nan
        results = computed(sfda(**along_time(arguments, size)))
        for got, before, single in zip(results, clean, sfda_numba.sfda(**arguments), strict=True):
            np.testing.assert_array_equal(got, np.where(np.isnan(single), np.nan, before))
        assert np.isnan(results[0][0, 10, 1]).all()

    def test_bad_values_raise_when_computed(self):
        arguments = problem(controls=("permutation",))
        arguments["permutation"][0, 17, 1] = 0
        output, _ = sfda(**along_time(arguments, 5))
        with pytest.raises(ValueError, match=r"(?s)permutation is .* token 2, .* token 15"):
            output.compute()
        output, _ = sfda(**along_time(arguments, 5), check_values=False)
        assert np.isnan(output.compute()[0, 17:, 1]).all()

    @pytest.mark.parametrize("dtype", ["float32", "float64"])
    @pytest.mark.parametrize("size", [10, 400])
    def test_overflow_raises_even_if_only_the_state_is_computed(self, dtype, size):
        arguments = problem(800, dtype=dtype)
        arguments["k"] *= 10
        _, state = sfda(**along_time(arguments, size))
        with pytest.raises(OverflowError, match=r"beta·\|k\|² ≤ 2.*normalize=True"):
            state.compute()


class TestAttention:
    @pytest.mark.parametrize("causal", [False, "upper_left", "lower_right"])
    @pytest.mark.parametrize(("n", "m"), [(9, 9), (5, 14), (14, 5), (1, 6), (0, 4), (4, 0)])
    def test_any_chunks(self, causal, n, m):
        for seed in range(3):
            rng = np.random.default_rng(seed)
            shapes = {"q": (2, 1, n, 3), "k": (3, m, 3), "v": (m, 2), "bias": (2, 1, m)}
            arguments = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
            arguments |= {"mask": rng.random(m) < 0.7, "causal": causal, "return_lse": True}
            assert_attention_matches(arguments, scattered(arguments, seed))

    @pytest.mark.parametrize("method", ["prefix", "halfspace", "dense"])
    def test_columns_by_each_method(self, method):
        q, k, v = (x[:, 0] for x in arrays())
        arguments = {"q": q, "k": k, "v": v, "scale": -30, "method": method}
        assert_attention_matches(arguments, arguments | {"k": da.from_array(k, 150)})

    def test_prefix_needs_rank_one_only_within_each_block(self):
        q, k, v = arrays(n=20, m=20)
        k[:10, 0] = k[10:, 1] = 0
        lazy = {"q": q, "k": da.from_array(k, (10, -1)), "v": v, "method": "prefix"}
        assert_attention_matches({"q": q, "k": k, "v": v}, lazy)
        output = attention(**lazy | {"k": da.from_array(k, (15, -1))})
        with pytest.raises(ValueError, match="don't have rank one"):
            output.compute()

    @pytest.mark.parametrize("scale", [0, 1, 1e3, 1e6])
    @pytest.mark.parametrize(
        ("dtype", "eps"), [("f4", 1e-2), ("f4", 1e-5), ("f4", 4.3e-7), ("f4", 3e-7), ("f8", 1e-12)]
    )
    @pytest.mark.parametrize("method", ["halfspace", "dense"])
    def test_the_guarantee_survives_merging(self, method, dtype, eps, scale):
        q, k, v = arrays("clusters", 100, 400, dtype=dtype)
        lazy = da.from_array(k, (23, -1))
        results = computed(
            attention(q, lazy, v, scale=scale, eps=eps, method=method, return_lse=True)
        )
        assert results[0].dtype == dtype
        assert_within(results, oracle(q, k, v, scale), v, eps, score_rounding(q, k, scale))

    def test_at_the_floor_the_result_is_rounded_once(self):
        q, k, v = arrays(dtype=np.float32)
        (output,) = computed(attention(q, da.from_array(k, (23, -1)), v, eps=3e-7, method="dense"))
        exact = oracle(q, k, v, 2**-0.5)[0]
        assert (abs(output - exact) <= 2.0**-24 * abs(exact) + 1e-9 * abs(v).max(axis=0)).all()

    @pytest.mark.parametrize("is_lazy", [False, True])
    @pytest.mark.parametrize("kept", [slice(0), slice(4, 6), slice(3, None)])
    def test_nan_queries_and_rows_with_no_key(self, kept, is_lazy):
        q, k, v = arrays(n=12, m=8)
        mask = np.zeros(8, bool)
        mask[kept] = True
        q[[0, 5, 11], 0], k[~mask], v[~mask] = [np.nan, np.inf, np.nan], np.nan, np.nan
        arguments = {"q": q, "k": k, "v": v, "mask": mask}
        arguments |= {"causal": "lower_right", "return_lse": True}
        lazy = {
            name: da.from_array(arguments[name], 2) for name in ["q", "k", "mask"][: 2 + is_lazy]
        }
        assert_attention_matches(arguments, arguments | lazy)

    def test_best_keys_that_tie_across_blocks_average(self):
        k, v = np.float32([[1, 1, 0, 1, 0, 0], [1, 2, 9, 6, 9, 9]])
        (output,) = computed(attention(k[:1], da.from_array(k, 2), v, scale=1e9 * da.ones(())))
        assert abs(output - 3) <= 1e-5 * 9

    def test_hidden_blocks_are_skipped(self):
        x = da.ones((40, 2), chunks=(10, 2))
        assert len(steps(attention(x, x, x), "attention-part")) == 16
        assert len(steps(attention(x, x, x, causal=True), "attention-part")) == 10
        assert len(steps(attention(x[:20], x, x, causal="upper_left"), "attention-part")) == 3
        assert len(steps(attention(x[:20], x, x, causal="lower_right"), "attention-part")) == 7
        assert len(steps(attention(x, x, x, mask=np.arange(40) < 11), "attention-part")) == 8

    def test_trees_that_skip_different_blocks_share_no_names(self):
        x, mask = da.arange(40.0, chunks=2), np.arange(40) > 10
        results = [attention([0], x, x, mask=m) for m in (mask, da.from_array(mask, 2))]
        assert not set(steps(results[0], "attention-merge")) & set(results[1].dask)
        np.testing.assert_allclose(computed(tuple(results)), 25, rtol=1e-8)

    def test_the_merge_is_a_tree(self):
        x = da.ones(100, chunks=1)
        graph = dict(attention([1.0], x, x).dask)
        assert max(len(get_dependencies(graph, key)) for key in graph) == 4

    def test_chunks_of_the_results(self):
        q, k = da.ones((1, 10, 4), chunks=(1, 6, 2)), da.ones((4, 9, 4), chunks=3)
        output, lse = attention(q, k, k, return_lse=True)
        assert (output.chunks, lse.chunks) == (((3, 1), (6, 4), (4,)), ((3, 1), (6, 4)))

    def test_a_bad_key_raises_when_computed(self):
        q, k, v = arrays(n=3, m=20)
        k[17] = np.inf
        output = attention(q, da.from_array(k, (5, -1)), v)
        with pytest.raises(ValueError, match=r"(?s)k isn't finite at key \[2\].* key \[15\]"):
            output.compute()
        output = attention(q, da.from_array(k, (5, -1)), v, check_values=False)
        assert np.isnan(output.compute()).all()


GOOD = {"sfda": problem(), "attention": dict(zip("qkv", arrays(n=3, m=5), strict=True))}
FUNCTIONS = {"sfda": sfda, "attention": attention}
each_function = pytest.mark.parametrize("name", FUNCTIONS)


def unreadable(x):
    def fail():
        raise AssertionError("an array was computed")

    return da.from_delayed(dask.delayed(fail)(), x.shape, x.dtype)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("sfda", {"q": np.ones((20, 2, 6))}),
        ("sfda", {"q": None}),
        ("sfda", {"v": np.ones((1, 20, 3, 5))}),
        ("sfda", {"beta": np.ones((1, 19, 2))}),
        ("sfda", {"permutation": np.ones((1, 20, 2, 6))}),
        ("sfda", {"initial_state": np.ones((2, 2, 6, 5))}),
        ("sfda", {"cu_seqlens": [0, 19]}),
        ("sfda", {"method": "fast"}),
        ("sfda", {"workers": 0}),
        ("sfda", {"scale": np.inf}),
        ("attention", {"k": np.ones((5, 3))}),
        ("attention", {"v": np.ones((5, 3), complex)}),
        ("attention", {"causal": True}),
        ("attention", {"mask": np.ones((3, 5), bool)}),
        ("attention", {"mask": np.ones(5)}),
        ("attention", {"bias": np.ones(4)}),
        ("attention", {"bias": np.ones(5, bool)}),
        ("attention", {"eps": 1e-13}),
        ("attention", {"scale": np.nan}),
        ("attention", {"method": "fast"}),
        ("attention", {"backend": "tpu"}),
        ("attention", {"return_lse": "yes"}),
    ],
)
def test_bad_arguments_raise_at_once_with_the_usual_message(name, change):
    arguments = GOOD[name] | change
    with pytest.raises((TypeError, ValueError)) as usual:
        getattr(sfda_numba, name)(**arguments)
    lazy = {key: unreadable(x) for key, x in arguments.items() if isinstance(x, np.ndarray)}
    with pytest.raises(usual.type) as error:
        FUNCTIONS[name](**arguments | lazy)
    assert str(error.value) == str(usual.value)


@each_function
def test_refusals(name):
    function, arguments = FUNCTIONS[name], GOOD[name]
    q = da.from_array(arguments["q"])
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        function(**arguments | {"q": q[da.ones(len(q), dtype=bool)]})
    with pytest.raises(TypeError, match="q is a Delayed"):
        function(**arguments | {"q": dask.delayed(arguments["q"])})
    with pytest.raises(TypeError, match="dtype object"):
        function(**arguments | {"q": q.astype(object)})
    with pytest.raises(ValueError, match="ProgressBar"):
        function(**arguments, progress=True)


def test_overwrite_state_is_refused():
    with pytest.raises(ValueError, match="overwrite_state is True"):
        sfda(**GOOD["sfda"], overwrite_state=True)


@each_function
def test_names_follow_the_arguments(name):
    def keys(**changes):
        output = as_tuple(FUNCTIONS[name](**scattered(GOOD[name], 0) | changes))[0]
        return {key for key in pickle.loads(pickle.dumps(output)).dask if key[0].startswith(name)}

    assert keys() == keys() != set()
    own = {"normalize": True} if name == "sfda" else {"causal": "upper_left"}
    for change in {"scale": 2}, {"v": 2 * GOOD[name]["v"]}, {"check_values": False}, own:
        assert not keys() & keys(**change)


def test_a_graph_costs_no_memory_for_each_token():
    x = da.ones((10**10, 8), chunks=(10**9, 8))
    tracemalloc.start()
    try:
        output = attention(x, x, x, bias=x[:, 0], mask=x[:, 0] > 0, causal=True)
        shapes = output.shape, sfda(x, x, x, -x, x[:, 0])[0].shape
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert shapes == (x.shape, x.shape)
    assert peak < 2e7


def test_joining_a_last_axis_keeps_blocks_within_the_limit():
    x = da.ones((1024, 16), chunks=(-1, 1))
    with dask.config.set({"array.chunk-size": "16KiB"}):
        assert attention(x, x, x).chunksize == sfda(x, x, x, None, 1)[0].chunksize == (128, 16)
