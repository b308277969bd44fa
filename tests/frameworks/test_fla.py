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
from asv_benchmarks.benchmarks.models import MODELS, plugged_in, small_model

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
