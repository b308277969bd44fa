"""Agreement with implementations that share nothing with ours."""

import importlib.util

import numpy as np
import pytest
import torch

from asv_benchmarks.benchmarks.delta_peers import fla_naive, onnxruntime_kda, realify
from sfda_numba import sfda
from tests.delta.cases import assert_close, every_way, problem

needs_fla = pytest.mark.skipif(not importlib.util.find_spec("fla"), reason="needs fla-core")


@pytest.fixture(scope="module")
def onnx_vectors():
    """The attributes, inputs and outputs of ONNX's own tests for the delta rules."""
    pytest.importorskip("onnx.backend.test.case.node.linear_attention")  # registers the cases
    from onnx import helper
    from onnx.backend.test.case import node

    vectors = []
    for case in node._NodeTestCases:
        graph = case.model.graph
        if graph.node[0].op_type == "LinearAttention":
            attributes = {a.name: helper.get_attribute_value(a) for a in graph.node[0].attribute}
            inputs, outputs = case.data_sets[0]
            if b"delta" in attributes.get("update_rule", b"gated_delta"):
                names = [x.name for x in graph.input]
                vectors.append((attributes, dict(zip(names, inputs, strict=True)), outputs))
    return vectors


def from_onnx(attributes, inputs):
    """Arguments for `sfda`. ONNX may share a state among query heads; here each has a copy."""
    query_heads, key_heads = attributes["q_num_heads"], attributes["kv_num_heads"]
    heads = attributes.get("v_num_heads", key_heads)
    group = max(query_heads // heads, 1)

    def split(name, count, copies=group):
        x = inputs[name]
        return x.reshape(*x.shape[:2], count, x.shape[2] // count).repeat(copies, axis=2)

    past, betas = inputs.get("past_state"), inputs["beta"].shape[2]
    return group, {
        "q": split("query", query_heads, 1),
        "k": split("key", key_heads),
        "v": split("value", heads),
        "log_decay": split("decay", heads) if "decay" in inputs else None,
        "beta": split("beta", betas, group if betas > 1 else 1)[..., 0],
        "scale": attributes.get("scale") or None,
        "initial_state": None if past is None else past.repeat(group, axis=1),
    }


@every_way
def test_onnx_vectors(onnx_vectors, way):
    assert len(onnx_vectors) >= 10
    for attributes, inputs, (output, state, *_) in onnx_vectors:
        group, arguments = from_onnx(attributes, inputs)
        ours = sfda(**arguments, **way)
        expected = output.reshape(ours[0].shape), state.repeat(group, axis=1)
        if output.dtype == np.float16:  # theirs are rounded to half precision
            for got, want in zip(ours, expected, strict=True):
                np.testing.assert_allclose(got, want, rtol=2**-10, atol=1e-6)
        else:
            assert_close(ours, expected)


def through_torch(function, *arrays, initial_state):
    tensors = (torch.from_numpy(x) for x in arrays)
    state = torch.from_numpy(initial_state)
    return [x.numpy() for x in function(*tensors, initial_state=state, output_final_state=True)]


@needs_fla
@every_way
@pytest.mark.parametrize("name", ["naive_recurrent_kda", "naive_chunk_kda"])
def test_fla_kimi_delta_attention(way, name):
    *arrays, state = problem(128, 32, 48, B=2, H=2, HV=4).values()
    expected = through_torch(getattr(fla_naive("kda"), name), *arrays, initial_state=state)
    assert_close(sfda(*arrays, initial_state=state, **way), expected)


@needs_fla
@every_way
def test_fla_gated_deltanet_2(way):
    q, k, v, log_decay, _, state = problem(100, 32, 48, B=2).values()
    rng = np.random.default_rng(1)
    erase_gate, write_gate = (rng.random(x.shape, np.float32) for x in (k, v))
    peer = fla_naive("gdn2").naive_recurrent_gdn2
    expected = through_torch(peer, q, k, v, log_decay, erase_gate, write_gate, initial_state=state)
    ours = sfda(
        q, k, write_gate * v, log_decay, 1, erase=erase_gate * k, initial_state=state, **way
    )
    assert_close(ours, expected)


@every_way
def test_the_complex_case_through_onnxruntime(way):
    pytest.importorskip("onnxruntime", "1.32")
    q, *rest, _, phase = problem(200, 16, 24, B=2, dtype="complex64", controls=("phase",)).values()
    real, imaginary = (
        onnxruntime_kda(*realify(query, *rest, phase), scale=0.25)()[0][:, 1::2]
        for query in (q, -1j * q)
    )
    assert_close(sfda(q, *rest, phase=phase, **way)[:1], [real + 1j * imaginary])
