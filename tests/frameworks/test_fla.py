"""The drop-ins against FLA's own signatures and references, and inside `transformers`."""

import ast
import importlib.util
import inspect
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.nn.functional import normalize, softplus

import sfda_numba.torch as ours
from asv_benchmarks.benchmarks.delta_peers import fla_naive
from asv_benchmarks.benchmarks.models import MODELS, small_model

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")

NAMES = {
    "chunk_kda": "kda/chunk.py",
    "fused_recurrent_kda": "kda/fused_recurrent.py",
    "chunk_gated_delta_rule": "gated_delta_rule/chunk.py",
    "fused_recurrent_gated_delta_rule": "gated_delta_rule/fused_recurrent.py",
}
each_function = pytest.mark.parametrize("name", NAMES)


def inputs(name, batch=2):
    torch.manual_seed(0)
    q, k = torch.randn(batch, 70, 2, 8), torch.randn(batch, 70, 2, 8)
    g = torch.randn(batch, 70, 4, 8) if "kda" in name else torch.randn(batch, 70, 4)
    return q, k, torch.randn(batch, 70, 4, 6), g, torch.randn(batch, 70, 4)


def naive(q, k, v, g, beta, **keywords):
    q, k = (x.repeat_interleave(2, dim=2) for x in (q, k))
    g = g if g.ndim == 4 else g[..., None].expand(k.shape)
    return fla_naive("kda").naive_recurrent_kda(
        q, k, v, g, beta, output_final_state=True, **keywords
    )


def definition(name):
    (root,) = importlib.util.find_spec("fla").submodule_search_locations
    source = ast.parse(Path(root, "ops", NAMES[name]).read_text())
    (found,) = (node for node in source.body if getattr(node, "name", None) == name)
    return found


@each_function
def test_signatures(name):
    theirs = definition(name).args
    function = getattr(ours, name)
    assert [*inspect.signature(function).parameters] == [x.arg for x in theirs.args] + ["kwargs"]
    assert function.__defaults__ == tuple(map(ast.literal_eval, theirs.defaults))


@each_function
def test_activated_inputs(name):
    q, k, v, g, beta = inputs(name)
    k, g, beta = normalize(k, dim=3), -softplus(g), beta.sigmoid()
    function = getattr(ours, name)
    output, state = function(q, k, v, g=g, beta=beta, chunk_size=32, use_cache=True)
    assert state is None
    torch.testing.assert_close(output, naive(q, k, v, g, beta)[0])
    halves = (x.bfloat16() for x in (q, k, v))
    output, state = function(*halves, g=g, beta=beta, output_final_state=True)
    assert (output.dtype, state.dtype) == (torch.bfloat16, torch.float32)


@each_function
@pytest.mark.parametrize("lower_bound", [None, -5.0])
@pytest.mark.parametrize("compiled", [False, True])
def test_fused_activations_and_a_transposed_state(name, lower_bound, compiled):
    q, k, v, g, beta = inputs(name)
    a_log, dt_bias, initial = torch.randn(4), torch.randn(g[0, 0].numel()), torch.randn(2, 4, 6, 8)
    leaves = [x.requires_grad_() for x in (q, k, v, g, beta, a_log, dt_bias, initial)]
    flags = "use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"
    options = dict.fromkeys(
        [*flags, "allow_neg_eigval", "state_v_first", "output_final_state"], True
    )
    options |= {"A_log": a_log, "dt_bias": dt_bias, "initial_state": initial, "scale": 0.3}
    rate, shifted = a_log.exp().view(4, *[1] * (g.ndim - 3)), g + dt_bias.view(g.shape[2:])
    log_decay = -rate * softplus(shifted)
    if lower_bound and "kda" in name:
        options["lower_bound"], log_decay = lower_bound, lower_bound * (rate * shifted).sigmoid()

    function = getattr(ours, name)
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    output, state = function(q, k, v, g=g, beta=beta, **options)
    units = (x / (x.square().sum(3, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    expected = naive(*units, v, log_decay, 2 * beta.sigmoid(), scale=0.3, initial_state=initial.mT)
    torch.testing.assert_close((output, state.mT), expected)
    got, want = (
        torch.autograd.grad(x.square().sum() + y.sum(), leaves)
        for x, y in [(output, state), expected]
    )
    for x, y in zip(got, want, strict=True):
        assert (x - y).abs().max() <= 1e-4 * y.abs().max()


def test_packed_sequences_and_both_gates():
    q, k, v, gk, g = inputs("kda", batch=1)
    k, gk, g = normalize(k, dim=3), -softplus(gk), -softplus(g)
    output, _ = ours.fused_recurrent_gated_delta_rule(
        q, k, v, g, gk, cu_seqlens=torch.tensor([0, 9, 70])
    )
    tail = (x[:, 9:] for x in (q, k, v, gk + g[..., None], torch.ones_like(g)))
    torch.testing.assert_close(output[:, 9:], naive(*tail)[0])


@each_function
@pytest.mark.parametrize(
    "keyword",
    ["gv", "cp_context", "return_intermediate_states", "use_graph", "head_first", "seq_idx"],
)
def test_unsupported_keywords(name, keyword):
    q, k, v, g, beta = inputs(name)
    with pytest.raises(NotImplementedError, match=keyword):
        getattr(ours, name)(q, k, v, g=g, beta=beta, **{keyword: True})


@each_function
def test_every_keyword_that_fla_reads_or_transformers_passes_is_known(name):
    from transformers.utils import TransformersKwargs

    source = ast.unparse(definition(name))
    read = re.findall(r"kwargs(?:\.get\(|\.pop\(|\[)'(\w+)'", source)
    read += re.findall(r"'(\w+)' in kwargs", source)
    assert read
    assert {*read, *TransformersKwargs.__annotations__} <= ours._fla._KNOWN


@pytest.mark.parametrize("keyword", ["use_qk_l2norm", "gk", "lower_bound"])
def test_a_keyword_that_fla_passes_over_warns(keyword):
    name = "chunk_gated_delta_rule"
    q, k, v, g, beta = inputs(name)
    given = q, normalize(k, dim=3), v, g, beta.sigmoid()
    options = {"use_gate_in_kernel": True, "A_log": torch.zeros(4)}
    with pytest.warns(UserWarning, match=f"'{keyword}' has no effect") as caught:
        output, _ = getattr(ours, name)(*given, **options, **{keyword: -torch.ones(2, 70, 4, 8)})
    assert caught[0].filename == __file__
    assert torch.equal(output, getattr(ours, name)(*given, **options)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_gate_in_kernel": True, "A_log": torch.ones(4)}, "but g is None"),
        ({"state_v_first": True, "transpose_state_layout": False}, "are both given"),
    ],
)
def test_options_that_fla_refuses(options, message):
    with pytest.raises(ValueError, match=message):
        ours.fused_recurrent_gated_delta_rule(*inputs("gated")[:3], **options)


def plugged_in(name):
    """The drop-ins where transformers would put FLA's functions."""
    functions = {
        "qwen3_next": {
            "torch_chunk_gated_delta_rule": ours.chunk_gated_delta_rule,
            "torch_recurrent_gated_delta_rule": ours.fused_recurrent_gated_delta_rule,
        },
        "kimi_linear": {
            "chunk_kimi_delta_attention": ours.chunk_kda,
            "recurrent_kimi_delta_attention": ours.fused_recurrent_kda,
        },
    }
    return mock.patch.multiple(f"transformers.models.{name}.modeling_{name}", **functions[name])


@pytest.mark.parametrize("name", MODELS)
def test_in_a_transformers_model(name):
    model, ids = small_model(name, heads=2, d=16), torch.randint(256, (2, 81))

    def run():
        result = model(ids, labels=ids, use_cache=False)
        gradients = torch.autograd.grad(result.loss, [*model.parameters()])
        with torch.no_grad():
            cache = model(ids[:, :-1], use_cache=True).cache
            return result.logits, model(ids[:, -1:], cache=cache).logits, *gradients

    expected = run()
    with plugged_in(name), mock.patch.object(ours._fla, "sfda", wraps=ours.sfda) as spy:
        results = run()
    assert spy.call_count == 9
    for got, want in zip(results, expected, strict=True):
        assert (got - want).abs().max() <= 1e-4 * want.abs().max()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dropped", [(), ("cu_seq_lens_k", "max_length_q", "max_length_k")])
def test_a_packed_batch_in_a_transformers_model_is_refused(name, dropped):
    from transformers import DataCollatorWithFlattening

    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5, 6, 7]}])
    batch = {key: x for key, x in batch.items() if key not in dropped}
    with plugged_in(name), pytest.raises((ValueError, NotImplementedError), match="cu_seq"):
        small_model(name, heads=2, d=16)(**batch, use_cache=False)


def activated(name, batch=1):
    q, k, v, g, beta = inputs(name, batch)
    return {"q": q, "k": normalize(k, dim=3), "v": v, "g": -softplus(g), "beta": beta.sigmoid()}


@each_function
def test_the_packing_keywords_of_transformers(name):
    function, given = getattr(ours, name), activated(name)
    one, two = torch.tensor([0, 70]), torch.tensor([0, 9, 70])
    with pytest.raises(ValueError, match="convolution has mixed"):
        function(**given, cu_seqlens=two, cu_seq_lens_k=two)
    for bounds, seq_idx in (one, None), (two, (torch.arange(70) >= 9).int()[None]):
        output, _ = function(**given, cu_seqlens=bounds, cu_seq_lens_k=bounds, seq_idx=seq_idx)
        assert torch.equal(output, function(**given, cu_seqlens=bounds)[0])


@each_function
def test_keywords_that_would_change_the_result_are_refused(name):
    function, given, bounds = getattr(ours, name), activated(name), torch.tensor([0, 9, 70])
    for keyword in "cu_seqlens_cpu", "cu_seq_lens_q", "cu_seq_lens_k":
        with pytest.raises(NotImplementedError, match=f"{keyword} is given.*pass cu_seqlens"):
            function(**given, **{keyword: bounds})
    with pytest.raises(NotImplementedError, match="is_causal is False"):
        function(**given, is_causal=False)
    output, _ = function(**given, cu_seqlens=bounds, cu_seqlens_cpu=bounds)
    assert torch.equal(output, function(**given, cu_seqlens=bounds)[0])
    assert torch.equal(function(**given, is_causal=True)[0], function(**given)[0])


def assert_padding_is_passed_over(name, bounds, length, move=torch.clone, move_bounds=torch.clone):
    """The results and gradients are those without the padding, and then zeros."""
    end, whole = bounds[-1], activated(name)
    initial = torch.randn(len(bounds) - 1, 4, 8, 6)

    def run(length):
        given = {key: x[:, :length].clone() for key, x in whole.items()}
        for x in given.values():
            x[:, end:] = torch.nan
        given = {
            key: move(x).requires_grad_() for key, x in (given | {"initial_state": initial}).items()
        }
        results = getattr(ours, name)(
            **given, cu_seqlens=move_bounds(torch.tensor(bounds)), output_final_state=True
        )
        cotangents = [torch.ones_like(x) for x in results]
        *by_token, d_initial = torch.autograd.grad(results, [*given.values()], cotangents)
        return [x.cpu() for x in (results[0], *by_token)], [results[1].cpu(), d_initial.cpu()]

    (found, states), (expected, expected_states) = run(length), run(end)
    torch.testing.assert_close(([x[:, :end] for x in found], states), (expected, expected_states))
    assert all(x.shape[1] == length and not x[:, end:].any() for x in found)


@each_function
@pytest.mark.parametrize(
    ("bounds", "length"), [([0, 3, 6], 8), ([0, 40], 70), ([0, 0, 33, 66], 70), ([0, 0], 8)]
)
def test_bounds_that_end_before_the_last_token(name, bounds, length):
    assert_padding_is_passed_over(name, bounds, length)


def test_bounds_that_end_after_it():
    with pytest.raises(ValueError, match="cu_seqlens runs from 0 to 71"):
        ours.chunk_kda(**activated("kda"), cu_seqlens=torch.tensor([0, 71]))


@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_a_rate_that_overflows(lower_bound):
    given, a_log = activated("kda"), torch.tensor([0.0, 50, 90, 200])
    g = torch.randn(1, 70, 4, 8)
    if lower_bound is None:  # decays that are neither 0 nor 1
        g[:, ::2] -= a_log[:, None]

    def run(dtype, is_fused):
        leaves = gate, log_rate = [x.to(dtype, copy=True).requires_grad_() for x in (g, a_log)]
        options = {"use_gate_in_kernel": True, "A_log": log_rate, "lower_bound": lower_bound}
        if not is_fused:
            rate, options = log_rate.exp()[:, None], {}
            gate = lower_bound * (rate * gate).sigmoid() if lower_bound else -rate * softplus(gate)
        output, _ = ours.chunk_kda(**given | {"g": gate}, **options)
        return output, *torch.autograd.grad(output.sum(), leaves)

    found = run(torch.float32, True)
    for got, want in zip(found, run(torch.float64, False), strict=True):
        assert (got - want).abs().max() <= 1e-4 * want.abs().max()
    assert not found[1][:, 1::2, 1:].any()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda function: function,
        lambda function: torch.compile(function, fullgraph=True, backend="aot_eager"),
        lambda function: lambda v: torch.vmap(function)(v[None])[0],
    ],
    ids=["eager", "compiled", "vmap"],
)
def test_an_output_that_overflows_the_dtype_of_v(wrap):
    k = torch.ones(1, 1, 1, 1)
    function = wrap(lambda v: ours.chunk_kda(2 * k, k, v, -k, k[0])[0])
    assert function(30_000 * k.half()).item() == 60_000
    with pytest.raises(OverflowError, match="overflows float16"):
        function(40_000 * k.half())


@each_function
@pytest.mark.parametrize("is_packed", [False, True])
def test_one_exported_program_serves_every_length(name, is_packed):
    class Model(torch.nn.Module):
        def forward(self, given, bounds):
            return getattr(ours, name)(**given, cu_seqlens=bounds)[0]

    def arguments(length):
        given = {key: x[:, :length].clone().requires_grad_() for key, x in activated(name).items()}
        return given, torch.tensor([0, 1, length]) if is_packed else None

    shapes = {key: {1: torch.export.Dim("T")} for key in activated(name)}, None
    exported = torch.export.export(Model(), arguments(50), dynamic_shapes=shapes).module()
    for given in map(arguments, [1, 20, 70]):
        found, expected = (
            (y, *torch.autograd.grad(y.sum(), [*given[0].values()]))
            for y in (exported(*given), Model()(*given))
        )
        torch.testing.assert_close(found, expected)
