"""PyTorch's operators, the drop-ins and the layer on CUDA tensors, against the same on the CPU."""

import pytest

import sfda_numba.torch as ours
from tests.frameworks.cases import as_tuple, each_call, split
from tests.frameworks.test_fla import (
    activated,
    assert_padding_is_passed_over,
    each_function,
    inputs,
)

_OPTIONS = {
    "use_qk_l2norm_in_kernel": True,
    "use_gate_in_kernel": True,
    "use_beta_sigmoid_in_kernel": True,
    "output_final_state": True,
}


def _both_passes(torch, function, variables, others):
    variables = {name: x.detach().requires_grad_() for name, x in variables.items()}
    results = as_tuple(function(**variables, **others))
    loss = sum(x.abs().float().square().sum() for x in results)
    return [*results, *torch.autograd.grad(loss, [*variables.values()])]


@each_call
def test_results_and_gradients(torch_cuda, name, arguments):
    torch, function = torch_cuda, getattr(ours, name)
    expected = _both_passes(torch, function, *split(arguments, torch.tensor))
    found = _both_passes(torch, function, *split(arguments, lambda x: torch.tensor(x).cuda()))
    assert all(x.is_cuda for x in found)
    torch.testing.assert_close([x.cpu() for x in found], expected, rtol=1e-6, atol=1e-6)


def test_tensors_on_the_host_are_copied_if_asked(torch_cuda):
    q, k, v, g, beta = inputs("kda")
    variables = {"q": q, "k": k, "v": v, "log_decay": -g.abs(), "beta": beta.sigmoid()}
    found, expected = (
        _both_passes(torch_cuda, ours.sfda, variables, {"normalize": True, "backend": backend})
        for backend in ("cuda", "cpu")
    )
    torch_cuda.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def _drop_in(torch, name, dtype, device):
    q, k, v, g, beta = inputs(name, batch=1)
    variables = {"q": q.to(dtype), "k": k.to(dtype), "v": v.to(dtype), "g": g, "beta": beta}
    variables |= {"initial_state": torch.randn(2, 4, 8, 6), "A_log": torch.randn(4)}
    bounds = torch.tensor([0, 30, 70], dtype=torch.int32).to(device)
    variables = {name: x.to(device) for name, x in variables.items()}
    return getattr(ours, name), variables, _OPTIONS | {"cu_seqlens": bounds}


@each_function
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_drop_ins(torch_cuda, name, dtype):
    found, expected = (
        _both_passes(torch_cuda, *_drop_in(torch_cuda, name, getattr(torch_cuda, dtype), device))
        for device in ("cuda", "cpu")
    )
    for got, want in zip(found, expected, strict=True):
        assert (got.is_cuda, got.dtype) == (True, want.dtype)
        error = (got.cpu().float() - want.float()).norm() / want.float().norm()
        assert error <= (1e-5 if dtype == "float32" else 0.02)


@pytest.mark.parametrize(("rows", "values", "cotangent"), [(10, 8, 8000), (1e-3, 1e-3, 1e-3)])
def test_normalised_gradients_stay_in_the_range_of_float16(torch_cuda, rows, values, cotangent):
    torch = torch_cuda
    torch.manual_seed(0)
    *given, pull = (
        (size * torch.randn(1, 40, 1, 128)).half() for size in (rows, rows, values, cotangent)
    )

    def gradients(convert):
        q, k, v = (convert(x).requires_grad_() for x in given)
        output, _ = ours.sfda(q, k, v, None, 0.5, normalize=True)
        return torch.autograd.grad(output, (q, k), convert(pull))

    for got, want in zip(
        gradients(lambda x: x.cuda()), gradients(torch.Tensor.double), strict=True
    ):
        assert (got.cpu() - want).norm() <= 0.008 * want.norm()


@pytest.mark.simulated
@each_function
def test_drop_ins_never_wait(torch_cuda, gpu, name):
    call = _drop_in(torch_cuda, name, torch_cuda.bfloat16, "cuda")
    gpu.reset()
    _both_passes(torch_cuda, *call)
    assert (gpu.waits, gpu.bytes_to_host, gpu.bytes_to_device) == ([], 0, 0)


@pytest.mark.simulated
@pytest.mark.parametrize("beta", [0.5, 1])
def test_a_scalar_beta_never_waits(torch_cuda, gpu, beta):
    q, k, v = torch_cuda.randn(3, 1, 20, 2, 6, device="cuda")
    others = {"log_decay": None, "beta": beta, "normalize": True, "check_values": False}
    gpu.reset()
    _both_passes(torch_cuda, ours.sfda, {"q": q, "k": k, "v": v}, others)
    assert gpu.waits == []


@pytest.mark.simulated
@pytest.mark.parametrize("control", ["phase", "none"])
def test_the_layer(torch_cuda, gpu, control):
    layer, x = ours.SFDALayer(16, 2, control=control), torch_cuda.randn(2, 20, 16)
    moved = ours.SFDALayer(16, 2, control=control, device="cuda")
    moved.load_state_dict(layer.state_dict())
    for mask in None, torch_cuda.rand(2, 20) < 0.7:
        expected = layer(x, attention_mask=mask)
        gpu.reset()
        found = moved(x.cuda(), attention_mask=mask)
        assert gpu.waits == []
        torch_cuda.testing.assert_close([y.cpu() for y in found], expected, rtol=1e-4, atol=1e-4)
    for bounds in [0, 5, 12], [0, 30, 50], [0, -9, 20]:
        output, _ = moved(x[:1].cuda(), cu_seqlens=torch_cuda.tensor(bounds).cuda())
        assert output.isnan().any()


@pytest.mark.simulated
def test_half_precision_is_written_directly(torch_cuda, gpu):
    q, k, v = torch_cuda.randn(3, 1, 400, 2, 32, device="cuda").bfloat16()
    gpu.reset()
    before = gpu.used_bytes
    output, _ = ours.sfda(q, k, v, None, 0.5, normalize=True, check_values=False)
    assert output.dtype == q.dtype
    assert gpu.peak_bytes - before < 1.5 * output.nbytes


def test_tensors_in_two_places(torch_cuda):
    x = torch_cuda.ones(4, 2)
    with pytest.raises(ValueError, match="v is on the host, but q is a PyTorch array on GPU 0"):
        ours.sfda(x.cuda(), x.cuda(), x, None, 0.5)


def test_operators_that_wait_are_kept_out_of_graphs(torch_cuda, monkeypatch):
    torch, called, call = torch_cuda, [], torch_cuda.library.CustomOpDef.__call__
    monkeypatch.setattr(ours._operators, "is_unobserved", lambda _: False)
    monkeypatch.setattr(
        torch.library.CustomOpDef, "__call__", lambda *x: called.append(x[0]) or call(*x)
    )
    variables = dict.fromkeys("qkv", torch.randn(1, 20, 2, 6, device="cuda"))

    def are_unsafe(function, **others):
        called.clear()
        _both_passes(torch, function, variables, others)
        return [torch.Tag.cudagraph_unsafe in x._opoverload.tags for x in called]

    delta = {"log_decay": None, "beta": 0.5, "normalize": True}
    assert are_unsafe(ours.sfda, **delta, check_values=False) == [False, False]
    assert are_unsafe(ours.sfda, **delta) == [True, True]
    assert are_unsafe(ours.sfda, **delta, check_values=False, cu_seqlens=[0, 20]) == [True, True]
    assert are_unsafe(ours.attention) == [True, True]


@pytest.mark.hardware
@pytest.mark.parametrize("check_values", [False, True])
def test_compilation_to_cuda_graphs(torch_cuda, check_values):
    def call(q, k, v):
        return 2 * ours.sfda(q + 1, k, v, None, 0.5, normalize=True, check_values=check_values)[0]

    compiled = torch_cuda.compile(call, mode="reduce-overhead")
    for tensors in torch_cuda.randn(4, 3, 1, 20, 2, 6, device="cuda"):
        torch_cuda.testing.assert_close(compiled(*tensors), call(*tensors))


@pytest.mark.hardware
def test_compilation_and_capture(torch_cuda):
    torch = torch_cuda
    layer, x = ours.SFDALayer(64, 2).cuda(), torch.randn(2, 50, 64, device="cuda")
    torch.testing.assert_close(torch.compile(layer, backend="aot_eager")(x), layer(x))

    function, variables, others = _drop_in(torch, "chunk_kda", torch.bfloat16, "cuda")
    expected, graph = function(**variables, **others), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function(**variables, **others)
    graph.replay()
    torch.testing.assert_close(results, expected)


@pytest.mark.parametrize("name", ["chunk_kda", "chunk_gated_delta_rule"])
@pytest.mark.parametrize("where", ["cuda", "cpu"])
def test_bounds_that_end_before_the_last_token(torch_cuda, name, where):
    # The later calls with a length are replayed.
    for bounds, length in [
        *(([0, 3, 6], 8), ([0, 1, 2], 8), ([0, 0, 0], 8)),
        *(([0, 20, 37], 70), ([0, 18], 70)),
    ]:
        assert_padding_is_passed_over(
            name, bounds, length, lambda x: x.cuda(), lambda x: x.to(where)
        )


def test_only_the_drop_ins_allow_padding(torch_cuda):
    given = [x[:, :8].cuda() for x in activated("kda").values()]
    short, long = (torch_cuda.tensor([0, 3, end], device="cuda") for end in (6, 9))
    assert ours.sfda(*given, cu_seqlens=short, check_values=False)[0].isnan().all()
    assert ours.chunk_kda(*given, cu_seqlens=long)[0].isnan().all()


def test_an_output_that_overflows_float16(torch_cuda):
    x = torch_cuda.full((1, 1), 41.0, device="cuda").half()  # its cube is 68,921
    with pytest.raises(OverflowError, match="float16"):
        ours.sfda(x, x, x, None, 1)
    assert ours.sfda(x, x, x, None, 1, check_values=False)[0].isinf().all()


def test_the_rest_of_a_delta_layer(torch_cuda):
    def run(device):
        torch_cuda.manual_seed(0)
        x, weight = (torch_cuda.randn(n).to(device).requires_grad_() for n in [(1, 9, 6), (6, 4)])
        y, state = ours.causal_conv1d(x, weight, cu_seqlens=torch_cuda.tensor([0, 2, 9]))
        y = ours.gated_rms_norm(y, x)
        assert y.device.type == state.device.type == device
        return [z.cpu() for z in (y, state, *torch_cuda.autograd.grad(y.sum(), (x, weight)))]

    torch_cuda.testing.assert_close(run("cuda"), run("cpu"))
