import contextlib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import sfda_numba
import sfda_numba.torch as ours
from asv_benchmarks.benchmarks.measure import peak_memory
from sfda_numba._cpu.runtime import replay
from sfda_numba.torch import SFDALayer
from tests.delta.cases import problem
from tests.frameworks.cases import as_tuple, each_call, split

# PyTorch's compiler imports parts of PyTorch that it has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
each_control = pytest.mark.parametrize("control", ["phase", "rotation", "none"])


def as_function(name, arguments):
    variables, others = split(arguments, torch.tensor)

    def function(*tensors):
        return as_tuple(getattr(ours, name)(**dict(zip(variables, tensors, strict=True)), **others))

    return function, [x.requires_grad_() for x in variables.values()]


def gradients(function, tensors):
    loss = sum((x * x).real.sum() for x in function(*tensors))
    return torch.autograd.grad(loss, tensors)


@each_call
def test_results_and_gradcheck(name, arguments):
    function, tensors = as_function(name, arguments)
    expected = as_tuple(getattr(sfda_numba, name)(**arguments))
    for got, want in zip(function(*tensors), expected, strict=True):
        np.testing.assert_array_equal(got.detach().numpy(), want, strict=True)
    assert torch.autograd.gradcheck(function, tensors, fast_mode=arguments.get("scale") == 2)


@each_call
def test_only_needed_gradients_are_found(name, arguments, asked_for):
    function, tensors = as_function(name, arguments)
    expected = gradients(function, tensors)[1]
    only = [x.detach().requires_grad_(number == 1) for number, x in enumerate(tensors)]
    sum((x * x).real.sum() for x in function(*only)).backward()
    torch.testing.assert_close(only[1].grad, expected)
    assert list(map(len, asked_for)) == [len(tensors), 1]


@each_call
def test_opcheck(name, arguments, monkeypatch):
    calls, call = [], torch.library.CustomOpDef.__call__
    with monkeypatch.context() as patch:
        patch.setattr(torch.library.CustomOpDef, "__call__", lambda *x: calls.append(x) or call(*x))
        patch.setattr(ours._operators, "is_unobserved", lambda _: False)
        gradients(*as_function(name, arguments))
    (forward, *inputs), (backward, *kept) = calls
    assert set(torch.library.opcheck(forward, tuple(inputs)).values()) == {"SUCCESS"}
    detached = torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, tuple(kept))
    assert set(torch.library.opcheck(backward, detached).values()) == {"SUCCESS"}


@each_call
def test_compiles_as_one_graph(name, arguments):
    function, tensors = as_function(name, arguments)
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(gradients(compiled, tensors), gradients(function, tensors))


@each_call
def test_function_transforms(name, arguments):
    function, (first, *others) = as_function(name, arguments)
    batch = torch.stack([first, first / 2]).detach()

    def loss(x):
        return sum((y * y).real.sum() for y in function(x, *others))

    expected = torch.stack(
        [gradients(function, [x.clone().requires_grad_(), *others])[0] for x in batch]
    )
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(batch), expected)
    torch.testing.assert_close(
        torch.func.grad(lambda x: torch.vmap(loss)(x).sum())(batch), expected
    )


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_an_eager_call_skips_the_dispatcher(mode, monkeypatch):
    monkeypatch.delattr(torch.library.CustomOpDef, "__call__")
    x = torch.nn.Parameter(torch.ones(3, 2))
    with mode():
        output = ours.attention(x, x, x)
    if output.requires_grad:
        output.sum().backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda function, x: make_fx(function)(x),
        lambda function, x: make_fx(function, pre_dispatch=True)(x),
        lambda function, x: torch.jit.trace(function, x, check_trace=False),
    ],
    ids=["make_fx", "pre_dispatch", "jit"],
)
def test_a_tracer_records_the_call_and_not_its_result(trace):
    def function(x):
        return ours.attention(x, x, x)

    x, y = torch.randn(2, 3, 2)
    assert torch.equal(trace(function, x)(y), function(y))


def test_batched_cotangents_after_an_eager_call():
    x = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    output = ours.attention(x, x, x)

    def pull(cotangent):
        return torch.autograd.grad(output, x, cotangent, retain_graph=True)[0]

    cotangents = torch.randn(4, 3, 2, dtype=torch.float64)
    assert torch.equal(torch.vmap(pull)(cotangents), torch.stack([*map(pull, cotangents)]))


def test_vmap_over_nothing_is_refused_by_name():
    with pytest.raises(ValueError, match="batch of size 0"):
        torch.vmap(ours.attention)(*torch.ones(3, 0, 5, 2))


def test_a_layer_exported_without_gradients_still_has_them():
    layer, x = SFDALayer(8, 2, control="none"), [torch.randn(1, 150, 8, requires_grad=True)]
    with torch.no_grad():
        exported = torch.export.export(layer, (x[0].detach(),)).module()
    torch.testing.assert_close(gradients(exported, x), gradients(layer, x))


def test_the_default_compiler_with_lengths_that_vary():
    torch.manual_seed(0)
    layer = SFDALayer(16, 2, control="rotation")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for length in 200, 300:
        x = [torch.randn(2, length, 16, requires_grad=True)]
        torch.testing.assert_close(
            gradients(compiled, x), gradients(layer, x), rtol=1e-3, atol=1e-3
        )


@each_call
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(name, arguments, dtype):
    function, tensors = as_function(name, arguments)
    halves = [
        (x.cfloat() if x.is_complex() else x.to(dtype)).detach().requires_grad_() for x in tensors
    ]
    singles = [(x if x.is_complex() else x.float()).detach().requires_grad_() for x in halves]
    output, expected = function(*halves)[0], function(*singles)[0]
    is_rounded = not expected.is_complex() and name != "kernel_log_density"
    assert torch.equal(output, expected.to(dtype) if is_rounded else expected)
    got, want = (
        torch.autograd.grad(y.real.sum(), x) for y, x in [(output, halves), (expected, singles)]
    )
    assert all(torch.equal(x, y.to(z.dtype)) for x, y, z in zip(got, want, halves, strict=True))


def test_lazy_conjugates_and_an_overwritten_state():
    tensors = {name: torch.tensor(x) for name, x in problem(dtype="complex64").items()}
    tensors["v"].requires_grad_()
    expected = ours.sfda(**tensors)
    changes = {
        "q": tensors["q"].conj_physical().conj(),
        "initial_state": tensors["initial_state"].clone(),
    }
    results = ours.sfda(**tensors | changes, overwrite_state=True)
    assert results[1] is changes["initial_state"]
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    got, want = (torch.autograd.grad(x[1].abs().sum(), tensors["v"]) for x in (results, expected))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_a_tensor_for_a_number():
    x = torch.randn(3, 2, requires_grad=True)
    scale = torch.tensor(2, dtype=torch.bfloat16)
    assert torch.equal(ours.attention(x, x, x, scale=scale), ours.attention(x, x, x, scale=2))


def test_errors():
    x = torch.ones(3, 2, requires_grad=True)
    with pytest.raises(ValueError, match="Was a decay passed"):
        ours.sfda(x, x, x, x, 0.1)
    with pytest.raises(TypeError, match="'is_causal'"):
        ours.attention(x, x, x, is_causal=True)
    with pytest.raises(ValueError, match="causal is 'left'"):
        ours.attention(x, x, x, causal="left")
    (first,) = torch.autograd.grad(ours.attention(x, x, x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        first.sum().backward()
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(lambda y: ours.attention(y, x, x), (x,), (x,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        ours.attention(forward_ad.make_dual(x.detach(), x.detach()), x.detach(), x.detach())
    with pytest.raises(TypeError, match="scale requires a gradient"):
        ours.attention(x, x, x, scale=x[0, 0])
    with pytest.raises(TypeError, match="bias has dtype bool"):
        ours.attention(x, x, x, bias=[True] * 3)


@each_control
def test_the_layer_learns_to_recall_the_previous_token(control):
    torch.manual_seed(0)
    embed, layer, read = (
        torch.nn.Embedding(4, 32),
        SFDALayer(32, 2, control=control),
        torch.nn.Linear(32, 4),
    )
    parameters = [*embed.parameters(), *layer.parameters(), *read.parameters()]
    optimizer = torch.optim.Adam(parameters, 1e-2)
    for _ in range(150):
        symbols = torch.randint(4, (16, 12))
        logits = read(layer(embed(symbols))[0])[:, 1:]
        loss = torch.nn.functional.cross_entropy(logits.mT, symbols[:, :-1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert all(x.grad.any() for x in parameters)
    assert (logits.argmax(2) == symbols[:, :-1]).float().mean() > 0.9


@each_control
def test_the_layer_decodes_packs_and_runs_in_half_precision(control):
    torch.manual_seed(0)
    layer, x = SFDALayer(24, 3, value_dim=5, control=control), torch.randn(2, 7, 24)
    whole, final = layer(x)
    state = None
    for t in range(7):
        output, state = layer(x[:, t : t + 1], state)
    torch.testing.assert_close((output, state), (whole[:, -1:], final))
    packed, states = layer(x.reshape(1, 14, 24), cu_seqlens=torch.tensor([0, 7, 14]))
    torch.testing.assert_close((packed.reshape(x.shape), states), (whole, final))
    with torch.autocast("cpu"):
        torch.testing.assert_close(layer(x)[0], whole.bfloat16(), rtol=0, atol=0.05)
    torch.testing.assert_close(
        layer.bfloat16()(x.bfloat16())[0], whole.bfloat16(), rtol=0, atol=0.05
    )


@each_control
@pytest.mark.parametrize("order", [list, reversed])
def test_a_layer_that_is_built_on_meta(control, order):
    torch.manual_seed(0)
    with torch.device("meta"):
        layer = SFDALayer(64, 4, control=control)
    for module in order([*layer.to_empty(device="cpu").modules()]):
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    memories = 1 / torch.nn.functional.softplus(layer.decay.bias)
    assert 4 <= memories.min() < 10
    assert 400 < memories.max() <= 1001


@each_control
def test_stored_layers_still_load(control):
    stored = torch.load(Path(__file__).with_name("stored_layers.pt"))[control]
    layer = SFDALayer(16, 2, control=control)
    assert list(layer.state_dict()) == [*stored["state_dict"], "convolution.weight"]
    layer.load_state_dict(stored["state_dict"])
    torch.testing.assert_close(layer(stored["x"], stored["state"])[0], stored["y"])


@each_control
@pytest.mark.parametrize("strict", [False, True])
def test_one_exported_layer_serves_every_length(control, strict):
    torch.manual_seed(0)
    layer, shapes = SFDALayer(8, 2, control=control), [{0: Dim("B"), 1: Dim("T")}]
    program = torch.export.export(
        layer, (torch.randn(2, 150, 8),), dynamic_shapes=shapes, strict=strict
    )
    for shape in (1, 1), (3, 40), (1, 200):
        x = [torch.randn(*shape, 8, requires_grad=True)]
        torch.testing.assert_close(gradients(program.module(), x), gradients(layer, x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("sign", [1, -1])
def test_an_output_that_overflows_half_precision(dtype, sign):
    largest, eps = torch.finfo(dtype).max, torch.finfo(dtype).eps
    k = torch.ones(1, 1, 2, 1, dtype=dtype)
    v = torch.tensor([torch.nan, sign * largest], dtype=dtype).view(k.shape)

    def run(scale, function=ours.sfda, **options):
        return function(k, k, v, None, 1, scale=scale, **options)[0][0, 0, 1].item()

    assert run(1 + eps / 5) == sign * largest
    assert run(1 + eps / 3, check_values=False) == sign * torch.inf
    torch.compiler.reset()
    for function in ours.sfda, torch.compile(ours.sfda, fullgraph=True, backend="aot_eager"):
        with pytest.raises(OverflowError, match=f"overflows {torch.finfo(dtype).dtype}"):
            run(1 + eps / 3, function)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_an_overwritten_state_may_not_overlap(mode):
    k, both = torch.eye(4), torch.arange(32.0).view(4, 8)

    @mode()
    def run(state):
        return ours.sfda(k, k, both[:, :4], None, 0.5, initial_state=state, overwrite_state=True)

    for state in both[:, 3:7], torch.from_numpy(both.numpy()[:, 3:7]):
        with pytest.raises(ValueError, match="initial_state shares memory with v"):
            run(state)
    with pytest.raises(ValueError, match="initial_state overlaps itself"):
        run(torch.ones(7).unfold(0, 4, 1))
    expected = run(both[:, 4:].clone())
    torch.testing.assert_close(run(both[:, 4:]), expected)


@pytest.mark.parametrize(
    "wrap", [lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"), torch.vmap]
)
def test_overlap_in_a_compiled_or_transformed_call(wrap):
    torch.compiler.reset()
    k = torch.eye(4)

    def step(v, state):
        return ours.sfda(k, k, v, None, 0.5, initial_state=state, overwrite_state=True)

    def run(v, state):
        if wrap is torch.vmap:
            return tuple(x[0] for x in wrap(step)(v[None], state[None]))
        return wrap(step)(v, state)

    with pytest.raises(ValueError, match="initial_state overlaps itself"):
        run(k, torch.ones(7).unfold(0, 4, 1))
    # There, every argument is read before the state is written.
    both = torch.arange(32.0).view(4, 8)
    expected = step(both[:, :4].clone(), both[:, 3:7].clone())
    torch.testing.assert_close(run(both[:, :4], both[:, 3:7]), expected)
    torch.testing.assert_close(both[:, 3:7], expected[1])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_step_of_decoding_makes_no_copy_of_the_state(mode, dtype):
    with mode():
        x, state = torch.randn(2, 1, 4, 128).to(dtype), torch.randn(2, 4, 128, 128)

        def step(**options):
            return ours.sfda(x, x, x, None, 0.5, normalize=True, initial_state=state, **options)

        expected = step()
        torch.testing.assert_close((step(overwrite_state=True)[0], state), expected, rtol=0, atol=0)
        replay.forget_plans()
        for _ in range(2):  # the second call, which is as usual, and the fourth, which is a replay
            assert peak_memory(lambda: step(overwrite_state=True)) < state.nbytes / 8


@pytest.mark.parametrize("overflows", [False, True])
def test_autograd_notices_an_overwritten_state(overflows):
    x, state = torch.eye(2) * (1e30 if overflows else 1), torch.ones(2, 2)
    loss = (state * torch.ones((), requires_grad=True)).sum()
    with pytest.raises(OverflowError) if overflows else contextlib.nullcontext():
        ours.sfda(x, x, x, None, 0.5, initial_state=state, overwrite_state=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
