"""`causal_conv1d` and `gated_rms_norm` against PyTorch's own operators in double precision."""

from itertools import pairwise

import pytest
import torch
from torch.nn import functional

import sfda_numba.torch as ours
from sfda_numba.torch import causal_conv1d, gated_rms_norm

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")

ACTIVATIONS = {None: lambda z: z, "silu": functional.silu, "sigmoid": torch.sigmoid}
# Relative to the largest entry. Half precision is rounded once.
TOLERANCES = {
    torch.bfloat16: 2.0**-8,
    torch.float16: 2.0**-11,
    torch.float32: 2e-6,
    torch.float64: 1e-13,
}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@pytest.fixture(params=["cpu", "reference", "native"])
def way(request, monkeypatch):
    """The keywords for each implementation. The native one is that of a GPU."""
    if request.param == "native":
        monkeypatch.setattr(ours._layer_parts, "_is_on_host", lambda _: False)
        return {}
    return {"backend": request.param}


def exact_convolution(x, weight, bias, initial_state, activation=None, cu_seqlens=None):
    sequences = x if cu_seqlens is None else [x[0, a:b] for a, b in pairwise(cu_seqlens.tolist())]
    outputs, states = [], []
    for tokens, state in zip(sequences, initial_state, strict=True):
        inputs = torch.cat([state, tokens])
        padded = functional.pad(inputs.T, (0, 1))  # conv1d refuses to give an empty output
        outputs.append(functional.conv1d(padded, weight[:, None], bias, groups=len(bias)).T[:-1])
        states.append(inputs[len(tokens) :])
    return ACTIVATIONS[activation](torch.cat(outputs).view(x.shape)), torch.stack(states)


def exact_norm(x, gate, weight, activation="silu", eps=1e-6):
    return functional.rms_norm(x, x.shape[-1:], weight, eps) * ACTIVATIONS[activation](gate)


def normal(dtype=torch.float32, **shapes):
    torch.manual_seed(0)
    return {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}


def convolution_inputs(dtype=torch.float32, B=2, T=37, C=45, width=4, N=None):
    return normal(
        dtype, x=(B, T, C), weight=(C, width), bias=C, initial_state=(N or B, width - 1, C)
    )


def norm_inputs(dtype=torch.float32, shape=(3, 41, 19)):
    return normal(dtype, x=shape, gate=shape, weight=shape[-1])


def both_passes(function, tensors, **options):
    """The results, and the gradients for cotangents that every dtype holds exactly."""
    leaves = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    results = function(**leaves, **options)
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(1)
    cotangents = [torch.randint(-4, 5, x.shape, generator=generator).to(x) for x in results]
    return *results, *torch.autograd.grad(results, [*leaves.values()], cotangents)


def assert_is_right(function, exact, tensors, way, **options):
    found = both_passes(function, tensors, **options, **way)
    expected = both_passes(exact, {name: x.double() for name, x in tensors.items()}, **options)
    assert found[0].dtype == tensors["x"].dtype
    assert found[0].is_contiguous()
    for got, want in zip(found, expected, strict=True):
        atol = TOLERANCES[tensors["x"].dtype] * want.abs().max().item() if want.numel() else 0
        torch.testing.assert_close(got.double(), want, rtol=0, atol=atol)


@each_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_both_passes(way, dtype, activation):
    inputs = convolution_inputs(dtype)
    assert_is_right(causal_conv1d, exact_convolution, inputs, way, activation=activation)
    assert_is_right(gated_rms_norm, exact_norm, norm_inputs(dtype), way, activation=activation)


@pytest.mark.parametrize("width", [1, 2, 4, 9, 20])
@pytest.mark.parametrize(("T", "C"), [(0, 3), (1, 1), (2, 600), (33, 64)])
def test_sizes_of_a_convolution(way, width, T, C):
    inputs = convolution_inputs(torch.float64, T=T, C=C, width=width)
    assert_is_right(causal_conv1d, exact_convolution, inputs, way, activation="silu")


@pytest.mark.parametrize("shape", [(5,), (0, 4), (9000, 33), (3, 2500)])
def test_sizes_of_a_norm(way, shape):
    assert_is_right(gated_rms_norm, exact_norm, norm_inputs(torch.float64, shape), way, eps=0.1)


@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 5, 0)])
def test_nothing_to_do(shape):
    x = torch.ones(shape)
    y, state, *_ = both_passes(causal_conv1d, {"x": x, "weight": torch.ones(shape[2], 4)})
    assert (y.shape, state.shape) == (shape, (shape[0], 3, shape[2]))
    assert both_passes(gated_rms_norm, {"x": x, "gate": x})[0].shape == shape


def test_packed_sequences(way):
    inputs, bounds = convolution_inputs(B=1, N=5), torch.tensor([0, 0, 1, 3, 37, 37])
    assert_is_right(causal_conv1d, exact_convolution, inputs, way, cu_seqlens=bounds)


def test_defaults(way):
    x, weight, bias, state = convolution_inputs().values()
    torch.testing.assert_close(
        causal_conv1d(x, weight, **way), exact_convolution(x, weight, 0 * bias, 0 * state)
    )
    torch.testing.assert_close(gated_rms_norm(x, x, **way), exact_norm(x, x, None))


def test_any_layout_and_mixed_dtypes():
    for function, exact, tensors in (
        (causal_conv1d, exact_convolution, convolution_inputs()),
        (gated_rms_norm, exact_norm, norm_inputs()),
    ):
        strided = {name: torch.stack([x, x], -1)[..., 0] for name, x in tensors.items()}
        strided["x"] = tensors["x"].mT.contiguous().mT
        strided["weight"] = tensors["weight"][:1].expand_as(tensors["weight"]).double()
        assert_is_right(function, exact, strided, {})
        assert_is_right(function, exact, tensors | {"x": tensors["x"].bfloat16()}, {})


@each_dtype
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_state_carried_in_place(way, dtype, mode):
    x, weight, bias, state = convolution_inputs(dtype).values()
    expected = causal_conv1d(x, weight, bias, initial_state=state, **way)
    with mode():
        steps = [
            causal_conv1d(part, weight, bias, initial_state=state, overwrite_state=True, **way)
            for part in x.tensor_split([1, 2, 20], 1)
        ]
    assert all(final is state for _, final in steps)
    found = torch.cat([y for y, _ in steps], 1), state
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_results_do_not_depend_on_workers():
    for function, tensors in (
        (causal_conv1d, convolution_inputs(T=300, C=700)),
        (gated_rms_norm, norm_inputs(shape=(4000, 100))),
    ):
        one, many = (both_passes(function, tensors, activation="silu", workers=n) for n in (1, 5))
        torch.testing.assert_close(one, many, rtol=0, atol=0)


def test_extreme_values():
    z = torch.tensor([-1e38, -200, -80, 0, 80, 200, 1e38])
    for name in "silu", "sigmoid":
        found = causal_conv1d(z[None, None], torch.ones(7, 1), activation=name)[0][0, 0]
        torch.testing.assert_close(found, ACTIVATIONS[name](z), rtol=1e-6, atol=0)
    huge = torch.full((4,), 1e30)
    torch.testing.assert_close(gated_rms_norm(huge, z[4].expand(4)), z[4].expand(4))


def test_nan_reaches_only_the_results_that_read_it():
    x, weight, *_ = convolution_inputs().values()
    x[1, 5, 7] = torch.nan
    found = causal_conv1d(x, weight)[0].isnan().nonzero().tolist()
    assert found == [[1, t, 7] for t in range(5, 9)]
    assert gated_rms_norm(x, x).isnan().any(-1).nonzero().tolist() == [[1, 5]]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_overflow(backend):
    x = torch.full((1, 3, 2), 40_000, dtype=torch.float16)
    for function, *arguments in (
        (causal_conv1d, x, torch.ones(2, 2)),
        (gated_rms_norm, x, x, x[0, 0]),
    ):
        with pytest.raises(OverflowError, match="float16"):
            function(*arguments, backend=backend)
        assert function(*arguments, backend=backend, check_values=False)[0].isinf().any()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: torch.compile(f, fullgraph=True, dynamic=True, backend="aot_eager"),
        lambda f: lambda x, **rest: torch.vmap(lambda x: f(x, **rest))(x[None])[0],
    ],
    ids=["compiled", "vmap"],
)
@pytest.mark.parametrize("way", ["cpu", "native"], indirect=True)
def test_compiled_or_transformed(wrap, way):
    torch.compiler.reset()

    def layer(x, weight, bias, initial_state):
        y, state = causal_conv1d(x, weight, bias, activation="silu", initial_state=initial_state)
        return gated_rms_norm(y, x, bias) + state[:, :1]

    tensors = convolution_inputs(torch.bfloat16)
    torch.testing.assert_close(both_passes(wrap(layer), tensors), both_passes(layer, tensors))


def test_a_compiled_step_overwrites_its_state():
    x, weight, _, state = convolution_inputs(T=1).values()
    expected = causal_conv1d(x, weight, initial_state=state)
    step = torch.compile(causal_conv1d, fullgraph=True, backend="aot_eager")
    y, _ = step(x, weight, initial_state=state, overwrite_state=True)
    torch.testing.assert_close((y, state), expected)


def test_the_profiler_names_the_operators():
    x, weight, *_ = convolution_inputs().values()
    with torch.profiler.profile(acc_events=True) as profile:
        y = gated_rms_norm(causal_conv1d(x.requires_grad_(), weight)[0], x)[:, :, None]
        ours.sfda(y, y, y, None, 0.5, normalize=True)[0].sum().backward()
    names = {event.name.removeprefix("sfda_numba::") for event in profile.events()}
    for name in "causal_conv1d", "gated_rms_norm", "sfda":
        assert {name, f"{name}_backward"} <= names


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.ones(5, 45)}, ValueError, r"x has shape \(5, 45\); expected \(B, T, C\)"),
        ({"x": torch.ones(2, 5, 45).int()}, TypeError, "x has dtype int32"),
        ({"x": [[[1.0]]]}, TypeError, "x is a list"),
        ({"weight": torch.ones(45, 1, 4)}, ValueError, r"expected \(45, width\)"),
        ({"weight": torch.ones(45, 0)}, ValueError, "a width of at least 1"),
        ({"weight": torch.ones(45, 4, device="meta")}, ValueError, "weight is on meta"),
        ({"bias": torch.ones(1)}, ValueError, r"bias has shape \(1,\); expected \(45,\)"),
        ({"initial_state": torch.ones(2, 45, 3)}, ValueError, r"expected \(2, 3, 45\)"),
        ({"activation": "gelu"}, ValueError, "activation is 'gelu'"),
        ({"backend": "cuda"}, ValueError, "x is on the host"),
        ({"workers": 0}, ValueError, "workers is 0"),
        ({"cu_seqlens": [0, 37]}, ValueError, "expected B = 1"),
        ({"x": torch.ones(1, 5, 45), "cu_seqlens": [0, 6, 5]}, ValueError, "running totals"),
        ({"x": torch.ones(1, 5, 45), "cu_seqlens": [0, 2, 6]}, ValueError, "running totals"),
        ({"initial_state": None, "overwrite_state": True}, TypeError, "isn't a tensor"),
        ({"x": torch.ones(2, 1, 45).half(), "overwrite_state": True}, TypeError, "float16"),
    ],
)
def test_bad_convolutions(changes, error, message):
    with pytest.raises(error, match=message):
        causal_conv1d(**convolution_inputs() | changes)


def test_a_state_that_overlaps_the_input():
    x, weight, *_ = convolution_inputs().values()
    with pytest.raises(ValueError, match="initial_state shares memory with x"):
        causal_conv1d(x, weight, initial_state=x[:, :3], overwrite_state=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gate": torch.ones(19)}, r"gate has shape \(19,\); expected \(3, 41, 19\)"),
        ({"weight": torch.ones(41)}, r"expected \(19,\)"),
        ({"x": torch.ones(())}, r"expected \(..., d\)"),
        ({"eps": -1}, "eps is -1"),
        ({"x": torch.zeros(3, 41, 19), "eps": 0}, "expected a positive eps"),
    ],
)
def test_bad_norms(changes, message):
    with pytest.raises(ValueError, match=message):
        gated_rms_norm(**norm_inputs() | changes)
